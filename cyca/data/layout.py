"""What a dataset is made of: its images, what labels them, and the files that go with them."""

import fnmatch
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from cyca.data.tables import Table


@dataclass(frozen=True, slots=True)
class Sample:
    path: str
    relative: str  # to the root, with forward slashes, and never leaving it
    label: str | None = None
    mask: str | None = None
    row: int | None = None  # in a table
    split: str | None = None
    class_folder: str | None = None  # names its class, unless a table does
    volume: str | None = None  # what the slices of one volume, or the tiles of one raster, share


@dataclass(frozen=True)
class Doubt:
    """Two sets of files that can be read in two ways. It is settled once either is left out."""

    question: str
    remedy: str
    one: frozenset[str]
    other: frozenset[str]
    about_labels: bool = False  # then it is the same to `translate`


@dataclass
class Layout:
    kind: Literal["images", "classes", "annotated", "table"]
    root: Path
    samples: list[Sample] = field(default_factory=list)
    sidecars: list[Sample] = field(default_factory=list)  # masks, annotations and whatever else goes with the images
    unreadable: list[tuple[str, str]] = field(default_factory=list)  # folders, each with the reason
    strays: int = 0
    src: Path = Path()  # as the user named it
    table: Table | None = None  # that was named in place of a folder
    inner_tables: list[tuple[Sample, Table, dict[str, int]]] = field(default_factory=list)  # with each image's row
    owners: dict[str, str] = field(default_factory=dict)  # the image of each mask, depth map and the like
    doubts: list[Doubt] = field(default_factory=list)
    left_out: dict[str, int] = field(default_factory=dict)  # how many files, for each reason
    drawn_classes: tuple[str, ...] = ()  # where its masks are drawn from boxes

    @property
    def distinct(self) -> list[Sample]:
        """A list may name an image twice."""
        return list({sample.path: sample for sample in self.samples}.values())

    @property
    def paths(self) -> list[str]:
        return [sample.path for sample in (*self.samples, *self.sidecars)]


def has_masks(layout: Layout) -> bool:
    return any(sample.mask for sample in layout.samples)


def for_segmenter(layout: Layout) -> list[Sample]:
    """Images without masks are left out where the dataset is meant so. A gap here and there is a fault, and stays."""
    masked = [sample for sample in layout.samples if sample.mask]
    if masked and (2 * len(masked) < len(layout.samples) or "segmentationclass" in str(masked[0].mask).lower()):
        return masked  # Pascal VOC has masks for a part of its images
    folders = {folder_of(sample.relative) for sample in masked}
    return [sample for sample in layout.samples if not masked or folder_of(sample.relative) in folders]


def folder_of(relative: str) -> str:
    return relative.rpartition("/")[0]


def stem_of(relative: str) -> str:
    """The file's name in lower case, without its extension."""
    name = relative.rpartition("/")[2].lower().removesuffix(".gz")
    return name.rpartition(".")[0] or name


def marked(relative: str, mark: str) -> str:
    """The mark goes in front of the name, since its end may be what pairs an image with its mask."""
    folder, slash, name = relative.rpartition("/")
    return folder + slash + mark + name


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
        [Sample(path, full[start:].replace(os.sep, "/")) for path, full in zip(paths, absolute, strict=True)],
    )


def matches(sample: Sample, patterns: Sequence[str]) -> bool:
    """A pattern may match any run of a path's parts, such as its name or a folder. Letter case does not count."""
    path = f"/{sample.relative.lower()}/"
    patterns = [patterns] if isinstance(patterns, str) else patterns
    cleaned = (pattern.lower().removeprefix("./").removeprefix("**/").strip("/") for pattern in patterns)
    return any(fnmatch.fnmatchcase(path, f"*/{pattern}/*") for pattern in cleaned)
