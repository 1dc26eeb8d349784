"""What the formats of boxes share."""

import os
import re
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cyca.data.boxes.warps import Warp
from cyca.data.layout import Layout, Sample, folder_of, stem_of

SLACK = 2  # pixels beyond an image, which rounding and counting from 1 explain
type Files = list[tuple[Sample, bytes]]  # each with the file that it is made from, and its own relative path


class Thing(NamedTuple):
    name: str
    box: Sequence[float]  # left, top, right, bottom
    polygons: Sequence[np.ndarray] = ()  # each [N, 2]


@dataclass
class Annotation:
    """Of one image."""

    file: Sample
    things: list[Thing]
    size: tuple[int, int] | None = None  # the height and width that it states
    is_relative: bool = False  # whether it counts in widths and heights, and not in pixels
    raw: Any = None

    def scale(self, size: tuple[int, int]) -> np.ndarray:
        return np.array(size[::-1] if self.is_relative else (1, 1))

    def faults(self, size: tuple[int, int]) -> Iterator[str]:
        """Against its image's own size."""
        if self.size not in (None, size):
            turned = " Its boxes may have been drawn before its EXIF rotation." * (self.size == size[::-1])
            yield "it is {3}x{2}, and {4} says {1}x{0}.{5} Mend one.".format(*self.size, *size, self.file.path, turned)
            return
        for thing in self.things:
            low, high = np.reshape(thing.box, (2, 2)) * self.scale(size)
            if not (low < high).all():
                yield f"a box of {thing.name} in {self.file.path} has no area. Mend or remove it."
            elif (low < -SLACK).any() or (high > np.add(size[::-1], SLACK)).any():
                yield f"a box of {thing.name} in {self.file.path} leaves the image. Mend or clip it."


class Output(NamedTuple):
    """An image that a command writes."""

    source: Sample
    relative: str
    warp: Callable[[], Warp] | None = None  # made when it is needed, since it is as large as the image
    copy: int | None = None  # where `augment` made it


class BoxSet(ABC):
    name: str
    has_keypoints = False

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.images: dict[str, Annotation] = {}  # by path
        self.problems: list[tuple[str, str]] = []  # files that cannot be read
        self.absent: list[tuple[str, str]] = []  # files that name images which are not there
        self._by_stem: dict[str, list[Sample]] = defaultdict(list)
        for sample in layout.distinct:
            self._by_stem[stem_of(sample.relative)].append(sample)
        self.read()

    @abstractmethod
    def read(self) -> None: ...

    @abstractmethod
    def files_for(self, outputs: Sequence[Output]) -> Files:
        """Those that describe the outputs, where a copy of the source's would not."""

    @property
    def classes(self) -> Counter[str]:
        return Counter(thing.name for one in self.images.values() for thing in one.things)

    def sidecars(self, suffix: str) -> list[Sample]:
        return [sample for sample in self.layout.sidecars if sample.relative.lower().endswith(suffix)]

    def image_named(self, name: str, file: Sample) -> Sample | None:
        """Of namesakes, the one whose path has most in common with the name and with the annotation's own."""
        name = name.replace("\\", "/")
        words = _words(f"{name} {file.relative}")

        def likeness(sample: Sample) -> tuple[bool, bool, int]:
            same = os.path.basename(sample.relative).lower() == os.path.basename(name).lower()
            own = _words(folder_of(sample.relative))
            return same, f"/{sample.relative}".endswith(f"/{name}"), len(own & words) - len(own - words)

        return max(self._by_stem.get(stem_of(name), ()), key=likeness, default=None)


def _words(path: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", path.lower()))


def renamed(old: str, relative: str) -> str:
    """A path as an annotation has it, with an output's file name."""
    return re.sub(r"[^/\\]*$", lambda _: os.path.basename(relative), old, count=1)
