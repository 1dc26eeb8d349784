"""Recognising a list or table: one that is named in place of a folder, or one that lies in the folder."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from cyca.data.discovery.columns import labels_in, splits_in
from cyca.data.discovery.hints import MASK, OTHER_MAP, split_named
from cyca.data.discovery.looks import Kind, bytes_in, look_at, spread
from cyca.data.discovery.rules import extension_of
from cyca.data.discovery.splits import places_of
from cyca.data.discovery.tree import Tree
from cyca.data.discovery.verdicts import kind_of
from cyca.data.layout import Doubt, Layout, Sample, folder_of, from_paths, stem_of
from cyca.data.tables import Table, read_table
from cyca.errors import CycaError, explain
from cyca.io.images import has_image_suffix

ROWS_TRIED = 20
GLIMPSE = 2**14  # characters, in which a table in a folder must name one of its images
INNER_TABLES, INNER_TABLE_BYTES = 8, 2**26  # bounds on the tables that are tried in a folder, besides metadata files


class _Finder:
    """Finds images under `folder` from cells that leave out their folders or extensions."""

    def __init__(self, rasters: Callable[[], Sequence[Sample]], table: Path) -> None:
        self._rasters, self._table = rasters, table

    @functools.cached_property
    def _by_stem(self) -> dict[str, list[Sample]]:
        stems = defaultdict(list)
        for sample in self._rasters():
            stems[stem_of(sample.relative)].append(sample)
        return stems

    def _candidates(self, cell: str) -> list[Sample]:
        cell = cell.replace("\\", "/").removeprefix("./").lower()
        stem = stem_of(cell) if has_image_suffix(cell) else cell.rpartition("/")[2]
        found = self._by_stem.get(stem, [])
        return [
            sample
            for sample in found
            if f"/{folder_of(sample.relative)}".lower().endswith(f"/{folder_of(cell)}".rstrip("/"))
        ]

    def knows(self, cell: str) -> bool:
        return bool(self._candidates(cell))

    def __call__(self, cell: str, split: str | None) -> Sample | None:
        found, split = self._candidates(cell), split or split_named(self._table.stem)
        tests: list[Callable[[Sample], object]] = [
            lambda sample: Path(sample.path) == self._table.parent / cell,
            lambda sample: split and split in map(split_named, sample.relative.split("/")[:-1]),
            lambda sample: not MASK.search(folder_of(sample.relative)),
            lambda sample: extension_of(sample.relative) == extension_of(cell),
        ]
        for test in tests if len(found) > 1 else ():
            found = list(filter(test, found)) or found
        if len(found) > 1:
            raise CycaError(f"{self._table}: {cell} may be {found[0].path} or {found[1].path}. Write out its path.")
        return found[0] if found else None


def read_listed(file: Path, with_masks: bool) -> Layout:
    finder = _Finder(lambda: Tree(file.parent).rasters, file)
    table = read_table(file, finder.knows)
    split_column, splits = splits_in(table)
    root, paths, in_place = _located(table, finder, splits)
    image_column, mask_column = _roles(table, paths)
    named = [path for column in paths.values() for path in column if path]
    everything = from_paths(named, root)
    files = {sample.path: sample for sample in everything.samples}
    labels, _ = labels_in(table, [split_column, *paths])
    located = {column: [path and files[path].relative for path in found] for column, found in paths.items()}
    images = paths.pop(image_column)
    masks = paths[mask_column] if mask_column is not None and with_masks else [""] * len(images)
    if split_column is None:
        places = places_of([files[path] for path in images if path])
        splits = [places[folder_of(files[path].relative)][0] if path else None for path in images]
    samples = [
        Sample(path, files[path].relative, labels[row], masks[row] or None, row, splits[row])
        for row, path in enumerate(images)
        if path
    ]
    owners = {path: image for found in paths.values() for path, image in zip(found, images, strict=True) if path}
    listed = set(images)
    return Layout(
        "table",
        everything.root,
        samples,
        [files[path] for path in owners if path not in listed],
        table=replace(table, path_column=image_column, base=everything.root, located=located, in_place=in_place),
        owners=owners,
    )


def _located(table: Table, finder: _Finder, splits: list[str | None]) -> tuple[Path, dict[int, list[str]], bool]:
    """The root, the paths in each column of files, and whether they had to be searched for."""
    folder, cells = table.file.parent, {column: table.file_names(column) for column in table.file_columns()}
    sample = spread(cells[table.path_column], ROWS_TRIED)
    # Lists often lie in a folder of their own under the dataset's root.
    places = [folder, Path(os.path.normpath(folder / "..")), folder / "images", folder / table.file.stem, Path()]
    root = max(places, key=lambda place: sum(os.path.isfile(place / path) for path in sample))
    searched = not any(os.path.isfile(root / path) for path in sample) and any(map(finder.knows, sample))

    def locate(cell: str, split: str | None) -> str:
        found = finder(cell, split) if searched and cell else None
        return found.path if found else cell and os.path.normpath(root / cell)

    return root, {column: list(map(locate, found, splits, strict=True)) for column, found in cells.items()}, searched


def _roles(table: Table, paths: dict[int, list[str]]) -> tuple[int, int | None]:
    """The column of the images, and that of their masks."""
    if len(paths) == 1:
        return table.path_column, None
    kinds = {
        column: kind_of([look_at(path) for path in spread(list(filter(None, found)), 3)])
        for column, found in paths.items()
    }
    other = {column for column in paths if OTHER_MAP.search(table.names[column])}
    named = {column for column in paths if MASK.search(table.names[column])}
    images = min(paths, key=lambda column: (column in named | other, kinds[column] <= Kind.SOFT))
    flat = {column for column in paths if kinds[column] < (Kind.PHOTO if column in named else Kind.DRAWING)}
    return images, min(flat - other - {images}, key=lambda column: (column not in named, column), default=None)


def label_by_inner_tables(layout: Layout, others: list[Sample]) -> None:
    """A metadata file's labels always count. Another table's do unless the class folders say much the same."""
    tables = [sample for sample in others if extension_of(sample.relative) in ("csv", "tsv", "jsonl")]
    files = [sample for sample in tables if stem_of(sample.relative) == "metadata"]
    tables = [
        sample for sample in tables if "submission" not in sample.relative and bytes_in(sample.path) < INNER_TABLE_BYTES
    ]
    found: dict[str, Sample] = {}
    inner = []
    for file in files or sorted(tables, key=lambda sample: sample.relative.count("/"))[:INNER_TABLES]:
        try:
            table, samples = _inner(file, layout)
        except (CycaError, OSError) as error:
            layout.doubts += [_unreadable(file, layout, error)] * bool(files)
            continue
        if table and samples and found.keys().isdisjoint(samples):
            found |= samples
            inner.append((file, table, {path: sample.row or 0 for path, sample in samples.items()}))
    if not found or (not files and layout.kind == "classes" and _folders_prevail(layout, found)):
        return
    layout.kind, layout.inner_tables = "table", inner
    layout.samples = [found.get(sample.path) or replace(sample, label=None) for sample in layout.samples]
    layout.sidecars += [file for file, _, _ in inner if file not in layout.sidecars]


def _unreadable(file: Sample, layout: Layout, error: Exception) -> Doubt:
    """It stops only the commands that need its labels."""
    images = frozenset(sample.path for sample in layout.samples)
    return Doubt(explain(error).rstrip("."), "Or leave it out with --exclude", frozenset([file.path]), images, True)


def _inner(file: Sample, layout: Layout) -> tuple[Table | None, dict[str, Sample]]:
    """The images to which a table in the folder gives one label each."""
    prefix = file.relative[: -len(os.path.basename(file.path))]
    finder = _Finder(
        lambda: [sample for sample in layout.samples if sample.relative.startswith(prefix)], Path(file.path)
    )
    with open(file.path, encoding="utf-8-sig", errors="replace") as text:
        if not any(finder.knows(cell.strip()) for cell in re.split(r'[,;\t\n"]', text.read(GLIMPSE))):
            return None, {}
    table = read_table(Path(file.path), finder.knows)
    split_column, splits = splits_in(table)
    labels, vouched = labels_in(table, [split_column, *table.file_columns()])
    samples: dict[str, Sample] = {}
    if vouched or (layout.kind != "classes" and 1 < len(set(labels)) < len(labels)):
        for row, cell in enumerate(table.file_names(table.path_column)):
            if sample := finder(cell, splits[row]):
                labelled = replace(sample, label=labels[row], row=row, split=splits[row] or sample.split)
                if samples.setdefault(sample.path, labelled).label != labelled.label:  # rows of boxes
                    return table, {}
    return replace(table, in_place=True), samples


def _folders_prevail(layout: Layout, found: dict[str, Sample]) -> bool:
    pairs = {(sample.class_folder, sample.label) for sample in found.values()}
    folders, labels = map(set, zip(*pairs, strict=True))
    return 2 * len(found) < len(layout.samples) or bool(folders & labels) or len(pairs) == len(folders) == len(labels)
