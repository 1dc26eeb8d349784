"""The files that label the samples of `augment`: masks, class lists and tables."""

import os
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from cyca.config.options import MAX_COPIES
from cyca.data.class_lists import find_class_list
from cyca.data.labels import copy_name
from cyca.data.layout import Item, Layout, folder_of
from cyca.data.tables import Table
from cyca.io.journal import OutputFolder


def files_of_images(layout: Layout) -> dict[str, list[Item]]:
    """What is copied with each image's samples: its mask, and any other file that its row in a table names."""
    companions = {item.path: item for item in layout.companions}
    along = defaultdict(list, {item.path: [companions[item.mask]] for item in layout.items if item.mask in companions})
    for path, image in layout.owners.items() if layout.table else ():
        if path in companions and companions[path] not in along[image]:
            along[image].append(companions[path])
    return along


def carried_files(layout: Layout, originals: bool) -> list[Item]:
    along, known = files_of_images(layout), dict[str, Path | None]()
    masks = {folder_of(item.mask): item.mask for item in layout.items if item.mask}
    lists = {str(find_class_list(layout.root, mask, known)) for mask in masks.values()}
    sources = dict.fromkeys(one for item in layout.items for one in (item, *along[item.path])) if originals else {}
    return [*(item for item in layout.companions if lists and os.path.abspath(item.path) in lists), *sources]


def tables_for(whole: Layout, outputs: OutputFolder, planned: Collection[str]) -> list[tuple[Item, bytes]]:
    """Each names the files that are `planned`, and those that earlier runs have left in the folder."""
    earlier = (name for name in outputs.facts() if name not in planned)
    present = {*planned, *earlier}
    present |= {item.relative for item in whole.items if os.path.isfile(outputs.path(item.relative))}

    def written(table: Table, rows: list[tuple[int, str]]) -> bytes:
        lines = [(row, name) for row, name in rows if name in present]
        for copy in range(MAX_COPIES):
            if not (more := [(row, made) for row, name in rows if (made := copy_name(name, copy)) in present]):
                break
            lines += more
        return table.with_paths(lines)

    if table := whole.table:
        rows = [(item.row or 0, item.relative) for item in whole.items]
        return [(Item(str(table.file), table.file.name), written(table, rows))]
    return [
        (file, written(inner, rows))
        for file, inner, places in whole.inner_tables
        if (rows := [(places[item.path], item.relative) for item in whole.items if item.path in places])
    ]
