"""Which images an inference command works on: --src, --files-from, --include and --exclude."""

import fnmatch
import logging
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from cyca.data.images import is_picture
from cyca.data.layout import Item, Layout, from_paths, pairing_key, recognise
from cyca.errors import CycaError, UsageError
from cyca.files import as_path
from cyca.settings import STANDARD_STREAM, PathLike

log = logging.getLogger(__name__)
_SPLITS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
FilesFrom = PathLike | Iterable[PathLike]


def select(
    src: Path | None,
    files_from: FilesFrom | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    without: Path | None = None,
    option: str = "--src",
    masks: PathLike | None = None,
    splits: Sequence[str] = (),
) -> Layout:
    """Of a tree that holds several splits, the first of `splits` that is there is taken."""
    layout = _selected(src, files_from, include, exclude, without, option)
    return one_split(layout, option, *splits)


def _selected(
    src: Path | None,
    files_from: FilesFrom | None,
    include: Sequence[str],
    exclude: Sequence[str],
    without: Path | None,
    option: str,
) -> Layout:
    if files_from is not None:
        layout = _listed(_read_paths(files_from), src, without)
    elif src is not None:
        layout = recognise(src, option, without)
    else:
        raise UsageError("Name the images with --src or --files-from.")
    if not include and not exclude:
        return layout
    chosen = [item for item in layout.items if (not include or _matches(item, include)) and not _matches(item, exclude)]
    if layout.items and not chosen:
        raise CycaError(
            f"--include and --exclude leave no images. Patterns apply to paths like {layout.items[0].relative}."
        )
    companions = [item for item in layout.companions if not _matches(item, exclude)]
    gone = {item.path for item in layout.companions} - {item.path for item in companions}
    chosen = [replace(item, mask=None) if item.mask in gone else item for item in chosen]
    return _narrowed(replace(layout, companions=companions), chosen)


def _matches(item: Item, patterns: Sequence[str]) -> bool:
    """A pattern may match any run of a path's parts, such as its name or a folder. Letter case does not count."""
    path = f"/{item.relative.lower()}/"
    patterns = [patterns] if isinstance(patterns, str) else patterns
    cleaned = (pattern.lower().removeprefix("./").removeprefix("**/").strip("/") for pattern in patterns)
    return any(fnmatch.fnmatchcase(path, f"*/{pattern}/*") for pattern in cleaned)


def _narrowed(layout: Layout, chosen: list[Item]) -> Layout:
    """Only these images, without the masks and annotations of the others."""

    def stem(item: Item) -> str:
        return pairing_key(item.relative.rpartition("/")[2])

    dropped = {stem(item) for item in layout.items} - {stem(item) for item in chosen}
    return replace(layout, items=chosen, companions=[item for item in layout.companions if stem(item) not in dropped])


def _read_paths(files_from: FilesFrom) -> list[str]:
    if not isinstance(files_from, str | os.PathLike):
        return [os.fspath(path) for path in files_from]
    if files_from == STANDARD_STREAM and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UsageError("--files-from -: torchrun's processes cannot share standard input. Save the list as a file.")
    if files_from != STANDARD_STREAM and not as_path(files_from).exists():
        raise UsageError(f"--files-from: {files_from} does not exist. Name a file of paths, or - for standard input.")
    data = sys.stdin.buffer.read() if files_from == STANDARD_STREAM else as_path(files_from).read_bytes()
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise CycaError(f"--files-from: {files_from} is UTF-16 text. Save it as UTF-8.")
    text = data.decode("utf-8-sig", "surrogateescape")
    if "\0" in text:
        return [path for path in text.split("\0") if path.strip()]
    lines = [line for line in text.replace("\r", "\n").split("\n") if line.strip()]
    return [line if os.path.lexists(line) else line.strip().strip('"') for line in lines]


def _listed(paths: list[str], src: Path | None, without: Path | None) -> Layout:
    """What `find` lists besides images is passed over, as in a folder. A path that does not exist is reported."""
    own = os.path.join(os.path.abspath(without), "") if without is not None else None
    paths = list({os.path.abspath(path): path for path in paths}.values())
    paths = [path for path in paths if own is None or not os.path.abspath(path).startswith(own)]
    paths = [
        path
        for path in paths
        if not os.path.exists(path)
        or (not os.path.basename(path).startswith(".") and not os.path.isdir(path) and is_picture(path))
    ]
    if src is None:
        return from_paths(paths, Path())
    whole = recognise(src, without=without)
    by_path = {os.path.abspath(item.path): item for item in whole.items}
    carried = {os.path.abspath(item.path) for item in whole.companions}
    unknown = [path for path in paths if os.path.abspath(path) not in by_path and os.path.abspath(path) not in carried]
    layout = _narrowed(whole, [by_path[full] for full in map(os.path.abspath, paths) if full in by_path])
    reasons = [
        (path, f"it is not under --src {src}." if os.path.exists(path) else "there is no such file.")
        for path in unknown
    ]
    return replace(layout, unreadable=reasons)


def one_split(layout: Layout, option: str, *preferred: str) -> Layout:
    """Of a tree that holds several splits, as Cityscapes does, the first preferred one that is there."""
    parts = [set(item.relative.lower().split("/")[:-1]) for item in layout.items]
    splits = {
        split: members
        for split, names in _SPLITS.items()
        if (members := [item for item, own in zip(layout.items, parts, strict=True) if not own.isdisjoint(names)])
    }
    chosen = next((split for split in preferred if split in splits), None)
    if chosen is None or len(splits) < 2:
        return layout
    log.info("%s: taking the %s split of %s, %d images.", option, chosen, layout.root, len(splits[chosen]))
    return replace(layout, items=splits[chosen])
