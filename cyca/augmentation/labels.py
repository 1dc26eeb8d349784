"""The files that label the samples of `augment`: masks, class lists and tables."""

import os
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from cyca.config.options import MAX_COPIES
from cyca.data.class_lists import find_class_list
from cyca.data.labels import copy_name
from cyca.data.layout import Layout, Sample, folder_of
from cyca.data.tables import Table
from cyca.io.journal import OutputFolder


def files_of_images(layout: Layout) -> dict[str, list[Sample]]:
    """What is copied with each image's samples: its mask, and any other file that its row in a table names."""
    sidecars = {sample.path: sample for sample in layout.sidecars}
    along = defaultdict(
        list, {sample.path: [sidecars[sample.mask]] for sample in layout.samples if sample.mask in sidecars}
    )
    for path, image in layout.owners.items() if layout.table else ():
        if path in sidecars and sidecars[path] not in along[image]:
            along[image].append(sidecars[path])
    return along


def carried_files(layout: Layout, originals: bool) -> list[Sample]:
    along, known = files_of_images(layout), dict[str, Path | None]()
    masks = {folder_of(sample.mask): sample.mask for sample in layout.samples if sample.mask}
    lists = {str(find_class_list(layout.root, mask, known)) for mask in masks.values()}
    sources = (
        dict.fromkeys(one for sample in layout.samples for one in (sample, *along[sample.path])) if originals else {}
    )
    return [*(sample for sample in layout.sidecars if lists and os.path.abspath(sample.path) in lists), *sources]


def present_in(whole: Layout, outputs: OutputFolder, planned: Collection[str]) -> set[str]:
    """The files that are `planned`, and those that earlier runs have left in the folder."""
    earlier = (name for name in outputs.facts() if name not in planned)
    present = {*planned, *earlier}
    return present | {sample.relative for sample in whole.samples if os.path.isfile(outputs.path(sample.relative))}


def tables_for(whole: Layout, present: Collection[str]) -> list[tuple[Sample, bytes]]:
    """Each names the files that are `present`."""

    def written(table: Table, rows: list[tuple[int, str]]) -> bytes:
        lines = [(row, name) for row, name in rows if name in present]
        for copy in range(MAX_COPIES):
            if not (more := [(row, made) for row, name in rows if (made := copy_name(name, copy)) in present]):
                break
            lines += more
        return table.with_paths(lines)

    if table := whole.table:
        rows = [(sample.row or 0, sample.relative) for sample in whole.samples]
        return [(Sample(str(table.file), table.file.name), written(table, rows))]
    return [
        (file, written(inner, rows))
        for file, inner, places in whole.inner_tables
        if (rows := [(places[sample.path], sample.relative) for sample in whole.samples if sample.path in places])
    ]
