"""Which split each image is in, and which folder would name its class."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from cyca.data.discovery.hints import IMAGE, split_named
from cyca.data.layout import Sample, folder_of, stem_of
from cyca.data.tables import read_text
from cyca.errors import CycaError

_NO_CLASS = re.compile(r"unlabel|extra|pred|sample|demo|trainval|^all$|images?$")
_PLAIN = re.compile(r"train(ing)?|val(id|idation)?|test(ing)?")


def places_of(samples: Sequence[Sample], masked: bool = False) -> dict[str, tuple[str | None, str | None]]:
    """The split and the class folder of each folder that holds images."""
    folders = {
        folder: tuple(filter(None, folder.split("/"))) for folder in {folder_of(one.relative) for one in samples}
    }
    children: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for parts in folders.values():
        for depth, part in enumerate(parts):
            children[parts[:depth]].add(part)
    of_splits = {parent for parent, names in children.items() if _are_splits(parent, names, children, masked)}
    holders, in_names = set(folders.values()), {parent: _classes_in(children[parent]) for parent in of_splits}

    def place(parts: tuple[str, ...]) -> tuple[str | None, str | None]:
        marks = [depth for depth, part in enumerate(parts) if parts[:depth] in of_splits and split_named(part)]
        inside = range(marks[-1] + 1, len(parts)) if marks else ()
        depths = [*inside, *range(marks[0] if marks else len(parts))]
        names = (parts[depth] for depth in depths if not is_wrapper(parts[:depth], parts[depth]))
        if not marks:
            return None, next(names, None)
        name = parts[marks[-1]]
        return split_named(name), next(names, None) or in_names[parts[: marks[-1]]].get(name)

    def is_wrapper(parent: tuple[str, ...], name: str) -> bool:
        """As `images` is in images/cat/1.png."""
        return len(children[parent]) == 1 and parent not in holders and bool(IMAGE.search(name))

    return {folder: place(parts) for folder, parts in folders.items()}


def _classes_in(names: Collection[str]) -> dict[str, str]:
    """Where folders are called horse_train, horse_test, zebra_train and zebra_test."""
    rests = {name: re.sub(_PLAIN.pattern, "", name, flags=re.I).strip("_- ") for name in names if split_named(name)}
    classes, splits = set(rests.values()), set(map(split_named, rests))
    whole = len(classes) > 1 and len(rests) == len(classes) * len(splits)
    return rests if whole and not any(re.fullmatch(r"(part|batch|shard)?[\W_\d]*", rest) for rest in classes) else {}


def _are_splits(
    parent: tuple[str, ...], names: Collection[str], children: dict[tuple[str, ...], set[str]], masked: bool
) -> bool:
    """Among other classes, `train` is a vehicle and `test tube` is glassware."""
    named = [name for name in names if split_named(name)]
    others = [name for name in names if name not in named and not _NO_CLASS.search(name.lower())]
    if len(set(map(split_named, named))) < 2:
        return not others and any(_PLAIN.fullmatch(name.lower()) or (name,) == parent[-1:] for name in named)
    nested = all((*parent, name) in children for name in named)
    plain = {name.lower() for name in named if _PLAIN.fullmatch(name.lower())}
    return not others or masked or bool(plain & {"val", "validation"}) or (nested and len(others) < len(named))


def listed_splits(others: Iterable[Sample], masked: bool) -> dict[str, str]:
    """The split of each stem, where files such as Pascal VOC's train.txt and val.txt list them."""
    folders = defaultdict(list)
    for sample in others:
        if sample.relative.lower().endswith(".txt") and _PLAIN.fullmatch(stem_of(sample.relative)):
            folders[folder_of(sample.relative).lower()].append(sample)
    lists = max(folders.items(), key=lambda one: (one[0].endswith("segmentation") == masked, len(one[1])), default=None)
    splits: dict[str, str] = {}
    for sample in lists[1] if lists and len(lists[1]) > 1 else ():
        split = str(split_named(stem_of(sample.relative)))
        with contextlib.suppress(CycaError, OSError):
            for words in filter(None, map(str.split, read_text(Path(sample.path)).splitlines())):
                if splits.setdefault(stem_of(words[0]), split) != split:
                    return {}  # the stems alone do not tell the images apart
    return splits
