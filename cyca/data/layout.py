"""The one recogniser of data folders: which files are images, and what labels them."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np

from cyca.data.images import decode, is_picture, read_file, suffix_of
from cyca.data.tables import TABLE_SUFFIXES, Table, read_table
from cyca.errors import CycaError, UsageError

MAX_DEPTH = 64
_IMAGE_FOLDERS = {"images", "image", "imgs", "img", "leftimg8bit", "jpegimages"}
_MASK_FOLDERS = ("masks", "mask", "labels", "label", "gtfine", "gtcoarse", "segmentationclass", "annotations")
_STRAY_FOLDERS = {"__macosx", "@eadir", "$recycle.bin"}
_ROLE = re.compile(r"(_leftimg8bit|_gt(fine|coarse)_\w+|_label(train)?ids|[_-](mask|label|seg|gt))$")
_ANNOTATION_SUFFIXES = {".txt", ".xml", ".json", ".jsonl", ".csv", ".tsv", ".yaml", ".yml"}
_ANNOTATION_WORDS = re.compile(r"annotation|label|classes|metadata|instances|coco")


@dataclass(frozen=True, slots=True)
class Item:
    path: str
    relative: str  # to the root, with forward slashes, and never leaving it
    label: str | None = None
    mask: str | None = None
    row: int | None = None  # in a table


@dataclass
class Layout:
    kind: Literal["images", "classes", "annotated", "table"]
    root: Path
    items: list[Item] = field(default_factory=list)
    companions: list[Item] = field(default_factory=list)  # masks, annotations and whatever else goes with the images
    unreadable: list[tuple[str, str]] = field(default_factory=list)  # folders, each with the reason
    strays: int = 0
    table: Table | None = None


def recognise(src: Path, option: str = "--src", without: Path | None = None) -> Layout:
    """Recognise an image, a list, a CSV or a folder. The folder `without` is not entered."""
    if src.is_dir():
        layout = _with_cityscapes_masks(_Scan(src, without).layout())
    elif not src.exists():
        raise UsageError(f"{option}: {src} does not exist. Name a folder of images.")
    elif src.suffix.lower() in TABLE_SUFFIXES:
        layout = _from_table(read_table(src))
    else:
        layout = Layout("images", src.parent, [Item(str(src), src.name)])
    if not layout.items and not layout.unreadable:
        raise CycaError(f"{option}: no images in {src}. Choose a folder with PNG, JPEG, TIFF, WebP or BMP files.")
    return layout


def from_paths(paths: list[str], root: Path) -> Layout:
    """Listed images. Their root is raised until it holds them all, so that no relative path climbs out of it."""
    # A leading // would survive abspath, and leave a relative path that starts at the root.
    base, *absolute = (re.sub("^//", "/", os.path.abspath(path)) for path in (str(root), *paths))
    if not all(path.startswith(os.path.join(base, "")) for path in absolute):
        root = Path(base := os.path.commonpath([os.path.dirname(path) for path in absolute]))
    start = len(os.path.join(base, ""))
    return Layout(
        "images",
        root,
        [Item(path, full[start:].replace(os.sep, "/")) for path, full in zip(paths, absolute, strict=True)],
    )


def pairing_key(relative: str) -> str:
    """What an image and its annotations have in common: the file's stem, less a tag such as `_mask`."""
    return _ROLE.sub("", os.path.splitext(relative)[0].lower())


def _with_cityscapes_masks(layout: Layout) -> Layout:
    """A folder inside leftImg8bit/, such as one split, has its masks in the tree beside that."""
    if layout.items and not layout.companions and "leftImg8bit" in layout.root.absolute().parts:
        for index, item in enumerate(layout.items):
            path = os.path.abspath(item.path).replace("_leftImg8bit.", "_gtFine_labelIds.")
            mask = "gtFine".join(path.rsplit("leftImg8bit", 1))
            layout.items[index] = replace(item, mask=mask) if os.path.isfile(mask) else item
    return layout


def _from_table(table: Table) -> Layout:
    root = table.root()
    listed = from_paths([os.path.normpath(root / path) for path in table.paths()], root)
    labels = table.labels()
    items = [replace(item, label=labels[row], row=row) for row, item in enumerate(listed.items)]
    return Layout("table", listed.root, items, table=table)


class _Scan:
    def __init__(self, root: Path, without: Path | None) -> None:
        self.found = Layout("images", root)
        self.without = _identity(without) if without is not None and without.is_dir() else None

    def layout(self) -> Layout:
        found = self.found
        self._visit(str(found.root), "", (_identity(found.root),))
        tops = {item.relative.partition("/")[0] if "/" in item.relative else None for item in found.items}
        if found.kind == "images" and None not in tops and len(tops) > 1:
            found.kind = "classes"
            found.items = [Item(item.path, item.relative, item.relative.partition("/")[0]) for item in found.items]
        return found

    def _list(self, folder: str, prefix: str, above: tuple) -> tuple[list[Item], list[tuple[Item, tuple]]]:
        """A folder's visible files, and its subfolders with their ancestry, which stops loops of links."""
        if len(above) > MAX_DEPTH:
            raise CycaError(f"{folder} is nested over {MAX_DEPTH} folders deep. Move the images higher up.")
        files, folders = [], []
        try:
            with os.scandir(folder) as listing:
                entries = sorted(listing, key=lambda entry: entry.name)
        except OSError as error:
            self.found.unreadable.append((folder, f"the folder cannot be read: {error.strerror}."))
            entries = []
        for entry in entries:
            item = Item(entry.path.removeprefix("./"), prefix + entry.name)
            if entry.name.startswith(".") or entry.name.lower() in _STRAY_FOLDERS:
                continue
            if not os.path.isdir(entry.path) if entry.is_symlink() else not entry.is_dir():
                files.append(item)
            elif (identity := _identity(entry.path)) not in above and identity != self.without:
                folders.append((item, (*above, identity)))
        return files, folders

    def _all_files(self, folder: Item, above: tuple) -> Iterator[Item]:
        files, folders = self._list(folder.path, folder.relative + "/", above)
        yield from files
        for subfolder in folders:
            yield from self._all_files(*subfolder)

    def _visit(self, folder: str, prefix: str, above: tuple) -> None:
        found, first = self.found, len(self.found.items)
        files, folders = self._list(folder, prefix, above)
        pictures: list[Item] = []
        others: list[Item] = []
        for item in files:
            (pictures if is_picture(item.path) else others).append(item)
        holders = [entry for entry in folders if _name(entry[0]) in _IMAGE_FOLDERS and self._first_picture(*entry)]
        has_siblings = len(folders) > len(holders) or (others and not pictures)
        if holders and has_siblings:
            aside = [entry for entry in folders if entry not in holders]
            found.companions += files
        else:
            # A name is not enough here: masks/ may be a class of photos.
            aside = [
                entry for entry in folders if _name(entry[0]) in _MASK_FOLDERS and _is_mask(self._first_picture(*entry))
            ]
            self._add_loose(pictures, others)
        for entry, ancestry in folders:
            if (entry, ancestry) not in aside:
                self._visit(entry.path, entry.relative + "/", ancestry)
        if aside:
            siblings = {entry: list(self._all_files(entry, ancestry)) for entry, ancestry in aside}
            found.kind = "annotated"
            found.companions += [item for members in siblings.values() for item in members]
            self._pair(first, len(prefix), siblings)

    def _first_picture(self, folder: Item, above: tuple) -> Item | None:
        return next((item for item in self._all_files(folder, above) if is_picture(item.path)), None)

    def _add_loose(self, pictures: list[Item], others: list[Item]) -> None:
        """Files in one folder: images, their masks and annotations under the same stem, and strays."""
        stems = {os.path.splitext(item.relative)[0].lower() for item in pictures}
        masks: dict[Item, str] = {}
        for item in pictures:
            key = pairing_key(item.relative)
            if (
                key in stems
                and key != os.path.splitext(item.relative)[0].lower()
                and _is_mask(item if not masks else None)
            ):
                masks[item] = key
        mask_of = {key: item.path for item, key in masks.items()}
        for item in pictures:
            if item not in masks:
                self.found.items.append(replace(item, mask=mask_of.get(pairing_key(item.relative))) if masks else item)
        self.found.companions += masks
        if masks:
            self.found.kind = "annotated"
        for item in others:
            named = pairing_key(item.relative) in stems or _ANNOTATION_WORDS.search(_name(item))
            if named and suffix_of(item.relative) in _ANNOTATION_SUFFIXES:
                self.found.companions.append(item)
            else:
                self.found.strays += 1

    def _pair(self, first: int, start: int, siblings: dict[Item, list[Item]]) -> None:
        def key(item: Item) -> str:
            return pairing_key(item.relative[start:].split("/", 1)[-1])

        masks: dict[str, str] = {}
        for name in _MASK_FOLDERS:
            members = [item for folder, items in siblings.items() if _name(folder) == name for item in items]
            # Cityscapes has several files for each frame, of which the label ids are the mask.
            for item in sorted(members, key=lambda item: "labelids" not in _name(item)):
                if is_picture(item.path) and not re.search(r"_(color|instanceids)\.", _name(item)):
                    masks.setdefault(key(item), item.path)
        items = self.found.items
        items[first:] = [replace(item, mask=item.mask or masks.get(key(item))) for item in items[first:]]


def _is_mask(item: Item | None) -> bool:
    """Masks are stored without loss, in flat areas of a few values. A folder without pictures holds annotations."""
    if item is None:
        return True
    try:
        picture = decode(read_file(item.path), palette_indices=True)
    except CycaError:
        return False
    pixels = picture.pixels
    return (
        picture.lossless and np.mean(pixels[:, 1:] == pixels[:, :-1]) > 0.2 and len(np.unique(pixels[::4, ::4])) <= 64
    )


def _name(item: Item) -> str:
    return item.relative.rpartition("/")[2].lower()


def _identity(path: str | Path) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino
