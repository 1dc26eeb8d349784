"""From two folders to the shapes, sizes and settings of a translator."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from cyca.data.dataset import Dataset, survey
from cyca.data.layout import Item
from cyca.errors import CycaError, UsageError
from cyca.io.images import read_picture
from cyca.io.pixels import Range
from cyca.models.base import make_preprocessing
from cyca.models.generators import GeneratorShape
from cyca.models.small import Size
from cyca.workflows.workbench import SMALL_SIDE

LIGHT_SHORT_SIDE = 400  # about where the light generator looks at a frame


@dataclass(frozen=True)
class Domain:
    items: Sequence[Item]
    size: Size
    channels: int
    levels: Range | None

    @staticmethod
    def of(items: Sequence[Item], stated: Range | None) -> Domain:
        size, levels = survey(items)
        return Domain(
            items,
            size,
            3 if any(map(_has_colour, items[:: len(items) // 16 + 1])) else 1,
            levels and (stated or levels),
        )

    @property
    def is_small(self) -> bool:
        return max(self.size) <= SMALL_SIDE

    @property
    def shrink(self) -> int:
        return min(max(round(min(self.size) / LIGHT_SHORT_SIDE), 1), 4)

    def read(self, size: Size) -> Dataset:
        neutral = make_preprocessing(self.channels, size=(8, 8), mean=[0], std=[1], input_range=self.levels)
        return Dataset(self.items, None, lambda pixels: neutral.to_unit(pixels, size), self.levels)


def _has_colour(item: Item) -> bool:
    try:
        return read_picture(item.path).pixels.shape[2] == 3
    except CycaError:  # reported when the whole set is read
        return False


def generator_shapes(
    arch: str | None, recipe: str, domains: Sequence[Domain], device: torch.device
) -> list[GeneratorShape]:
    small = any(domain.is_small for domain in domains)
    usual = "resnet" if small else "light" if recipe == "default" else "resnet9" if device.type == "cuda" else "resnet"
    match = re.fullmatch(r"light|resnet(?:_?(\d{1,2})(?:blocks)?)?", (arch or usual).strip().lower())
    if not match or int(match[1] or 0) > 64:
        raise UsageError(
            f"--arch: there is no generator {arch!r}. Choose light, resnet (a small one), resnet6 or resnet9."
        )
    sizes: dict[str, Any] = (
        {"width": 64, "depth": int(match[1])} if match[1] else {"width": 16, "depth": 2 if small else 4}
    )
    shapes = []
    for domain, other in domains, domains[::-1]:
        if match[0] == "light":
            sizes = {"family": "light", "width": 16, "depth": 3, "norm": "none", "shrink": domain.shrink}
        shapes.append(
            GeneratorShape.model_validate(sizes | {"in_channels": domain.channels, "out_channels": other.channels})
        )
    return shapes


def stored_sizes(
    domains: Sequence[Domain], shapes: Sequence[GeneratorShape], multiple: int, crop: int
) -> list[tuple[Size, Size]]:
    """For each domain, the size at which its images are kept and the size of their crops.

    Small images keep their size. Photos of both domains get the source's short side, so that things match in scale.
    """
    if any(domain.is_small for domain in domains):
        scales = [min(2 * SMALL_SIDE / max(domain.size), 1) for domain in domains]
        wholes = [_rounded(domain.size, scale, multiple) for domain, scale in zip(domains, scales, strict=True)]
        return [(whole, whole) for whole in wholes]
    short = min(domains[0].size) / shapes[0].shrink
    sizes = [_rounded(domain.size, short / min(domain.size), 1) for domain in domains]
    side = max(min(crop, *sizes[0], *sizes[1]) // multiple, 1) * multiple
    return [(size, (side, side)) for size in sizes]


def _rounded(size: Size, scale: float, multiple: int) -> Size:
    height, width = (max(round(side * scale / multiple), -(-16 // multiple)) * multiple for side in size)
    return height, width
