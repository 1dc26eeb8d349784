"""Labelled images, and matching their classes to a model's by name."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from cyca.data.layout import Item, Layout, marked
from cyca.data.tables import read_text
from cyca.errors import CycaError
from cyca.io.files import as_path


def labelled_items(layout: Layout, src: Path) -> list[Item]:
    """The images with their classes, for a classifier."""
    for path, reason in layout.unreadable:
        raise CycaError(f"{path}: {reason}")
    items = layout.items
    folders = {item.class_folder for item in items} - {None}
    if layout.kind != "table" and len(folders) > (layout.kind == "annotated"):
        for item in items:
            if item.class_folder is None:
                remedy = "Move it, or leave it out with --exclude."
                raise CycaError(f"--src: {item.path} lies outside the class folders. {remedy}")
        return [replace(item, label=item.class_folder, mask=None) for item in items]
    if (unlabelled := next((item for item in items if item.label is None), None)) is None:
        return items
    if any(item.mask for item in items):
        raise CycaError(
            f"--src: {src} has masks, which are for a segmenter. A classifier needs class folders or a list."
        )
    if layout.kind == "table":
        table = layout.inner_tables[0][0].path if layout.inner_tables else src
        raise CycaError(
            f"{table} has no label for {unlabelled.relative}. Give each image one; in a CSV, head its column 'label'."
        )
    where = f"the {unlabelled.split} split of {src}" if unlabelled.split else src
    raise CycaError(
        f"--src: {where} has no labels. Use class folders, a list or a CSV, or name its masks with --masks."
    )


def copy_name(relative: str, copy: int) -> str:
    """Of a sample from `augment`."""
    return marked(relative, f"aug{copy + 1}_")


def original_of(item: Item) -> str:
    """What an image, its copies from `augment` and their copies all share, under whichever --src they lie."""
    folder, slash, name = item.relative.rpartition("/")
    return folder + slash + re.sub(r"^(aug\d+_)+", "", name)


def natural_order(names: Iterable[str]) -> list[str]:
    """With 2 before 10."""
    return sorted(
        names, key=lambda name: [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
    )


def folded(name: str) -> str:
    """Also evens out how accents are stored, which differs between macOS and the rest."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def class_names(items: Iterable[Item]) -> list[str]:
    """Spellings in a table that differ by letter case alone are one class. Two folders are always two."""
    names: dict[str, str] = {}
    for item in items:
        name = str(item.label)
        names.setdefault(name if item.row is None or len(name) == 1 else folded(name), name)
    return natural_order(set(names.values()))


def class_positions(names: Iterable[str], classes: Sequence[str]) -> dict[str, int]:
    """Where each name that is among a model's classes stands."""
    # Letter case only counts where it tells classes apart, as with the letters A and a.
    spelling = folded if len(set(map(folded, classes))) == len(classes) else str
    known = {spelling(name): index for index, name in enumerate(classes)}
    return {name: known[spelling(name)] for name in names if spelling(name) in known}


def class_indices(items: Sequence[Item], classes: Sequence[str]) -> list[int]:
    known = class_positions({str(item.label) for item in items}, classes)
    for item in items:
        if item.label not in known:
            raise CycaError(
                f"{item.path} is of class {item.label!r}, which the model does not know. Rename the class, or leave "
                f"it out with --exclude. The model's classes are {listed(classes)}."
            )
    return [known[str(item.label)] for item in items]


def listed(names: Sequence[str], most: int = 12) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def read_class_names(given: str | Sequence[str]) -> list[str]:
    """--classes: names with commas between, or a file with one on each line."""
    if isinstance(given, str):
        is_file = len(given) < 250 and as_path(given).is_file()
        given = read_text(as_path(given)).splitlines() if is_file else given.split(",")
    return [name.strip() for name in given if name.strip()]
