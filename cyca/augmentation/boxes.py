"""The boxes of the samples that `augment` writes."""

import functools
import itertools
from collections.abc import Collection, Sequence

from cyca.augmentation.sampling import Sampler
from cyca.data.boxes.base import BoxSet, Files, Output
from cyca.data.boxes.warps import Warp
from cyca.data.labels import copy_name
from cyca.data.layout import Layout, Sample
from cyca.data.transforms import GEOMETRY, IN_PLACE
from cyca.engine.loop import seed_of
from cyca.io import scans
from cyca.io.images import checked_size, read_file


def transforms_for(boxes: Sequence[BoxSet], layout: Layout) -> list[str] | None:
    """Where boxes are the labels. A cutout could hide an object, and a mirror would swap left and right keypoints."""
    if not layout.drawn_classes:
        return None
    barred = {"cutout", *["flip"] * any(one.has_keypoints for one in boxes)}
    return [name for name in (*GEOMETRY, *IN_PLACE) if name not in barred]


def box_files(boxes: Sequence[BoxSet], present: Collection[str], sampler: Sampler, seed: int) -> Files:
    """For the images that are `present` in the output folder."""
    moves = any(name in sampler.transforms for name in GEOMETRY)
    size_of = functools.lru_cache(1)(lambda path: checked_size(read_file(path)))

    def warp(found: BoxSet, sample: Sample, copy: int) -> Warp:
        size = found.images[sample.path].size or size_of(sample.path)
        return sampler.warp(size, seed_of(seed, copy, sample.relative))

    def outputs_of(found: BoxSet, sample: Sample) -> list[Output]:
        names = itertools.takewhile(present.__contains__, (copy_name(sample.relative, n) for n in itertools.count()))
        is_warped = moves and not scans.format_of(sample.path)
        copies = [
            Output(sample, name, functools.partial(warp, found, sample, copy) if is_warped else None, copy)
            for copy, name in enumerate(names)
        ]
        return [Output(sample, sample.relative)] * (sample.relative in present) + copies

    return [
        file
        for found in boxes
        for file in found.files_for([one for sample in found.layout.distinct for one in outputs_of(found, sample)])
    ]


def described_by(boxes: Sequence[BoxSet], layout: Layout, originals: bool, taken: Collection[str]) -> list[Sample]:
    """The files to copy beside the made ones: the originals' own annotations, and YOLO's names of classes."""
    own = [
        one.file for found in boxes for sample in layout.samples if originals and (one := found.images.get(sample.path))
    ]
    names = [
        one
        for one in layout.sidecars
        if boxes and one.relative.lower().endswith((".yaml", ".yml", ".names", "classes.txt"))
    ]
    return [file for file in dict.fromkeys([*own, *names]) if file.relative not in taken]
