"""Labelled images, and matching their classes to a model's by name."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from cyca.data.layout import Item, Layout
from cyca.data.tables import read_text
from cyca.errors import CycaError
from cyca.files import as_path

_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


def labelled_items(layout: Layout, src: Path) -> list[Item]:
    for path, reason in layout.unreadable:
        raise CycaError(f"{path}: {reason}")
    items = layout.items
    folders = {item.relative.partition("/")[0] for item in items if "/" in item.relative}
    if (layout.kind == "images" and folders) or (layout.kind == "annotated" and len(folders) > 1):
        loose = [item for item in items if "/" not in item.relative]
        if loose:
            raise CycaError(
                f"--src: {loose[0].path} lies outside the class folders. Move it, or leave it out with --exclude."
            )
        items = [Item(item.path, item.relative, item.relative.partition("/")[0]) for item in items]
    unlabelled = [item for item in items if item.label is None]
    if unlabelled and layout.kind == "table":
        raise CycaError(
            f"{src} has no label for {unlabelled[0].relative}. Give each row one; in a CSV, head its column 'label'."
        )
    if unlabelled and any(item.mask for item in items):
        raise CycaError(
            f"--src: {src} has masks, which are for a segmenter. A classifier needs class folders or a list."
        )
    if unlabelled:
        raise CycaError(f"--src: {src} has no labels. Use class folders, images/ beside masks/, a list or a CSV.")
    names = {str(item.label).lower() for item in items}
    if layout.kind != "table" and names <= _SPLITS and all(item.relative.count("/") > 1 for item in items):
        raise CycaError(
            f"--src: {src} holds splits ({', '.join(sorted(names))}), not classes. Name one, such as "
            f"{src / str(items[0].label)}."
        )
    return items


def copy_name(relative: str, copy: int) -> str:
    """For `augment`. The mark goes in front, since the end of a name may be what pairs an image with its mask."""
    folder, slash, name = relative.rpartition("/")
    return f"{folder}{slash}aug{copy + 1}_{name}"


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
