"""From two folders to the shapes, sizes and settings of a translator."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from cyca.config.load import Table
from cyca.config.profiles import Profile
from cyca.data.dataset import Dataset, survey
from cyca.data.layout import Sample
from cyca.errors import CycaError, UsageError
from cyca.io.images import read_image
from cyca.io.levels import AnyRange, as_stated, bands_of
from cyca.models.backbones import SMALL_SIDE
from cyca.models.base import make_preprocessing
from cyca.models.generators import GeneratorShape
from cyca.models.small import Size
from cyca.models.trunks import WIDTH

LIGHT_SHORT_SIDE, REDRAW_SHORT_SIDE = 400, 300  # about where those generators look at a frame
PAPER_WIDTH = 64
MOST_LIGHT_BANDS = 16  # its colour matrix grows with their square, so more get the small ResNet
# A generator that is narrower than the papers' has to learn in far fewer steps.
NARROW = {"learning_rate": 6e-4, "critic_rate": 6e-4, "critic_width": 32, "average_decay": 0.98}
NARROW |= {"batch_size": 4, "crop": 128, "steps": 600}
SMALL_IMAGES = {"batch_size": 32, "steps": 2000}


@dataclass(frozen=True)
class GeneratorDefaults:
    """Where a recipe's settings differ from CycleGAN's."""

    always: Table = field(default_factory=dict)
    small: Table = field(default_factory=dict)  # for small images
    by_family: dict[str, Table] = field(default_factory=dict)
    for_photos: str | None = None  # the generator, if not the papers'
    for_classes: str | None = None  # in its place, where each pixel's class is known
    with_classes: Table = field(default_factory=dict)

    def table(self, shape: GeneratorShape, is_small: bool, profile: Profile, has_classes: bool = False) -> Table:
        table = self.always | (NARROW if shape.width < PAPER_WIDTH else {}) | (self.with_classes if has_classes else {})
        table |= SMALL_IMAGES | self.small if is_small else {"semantic_images": profile.semantic_photos}
        steps = profile.translator_steps * table["steps"] if "steps" in table else profile.paper_generator_steps
        return table | self.by_family.get(shape.family, {}) | {"steps": steps}


@dataclass(frozen=True)
class Domain:
    samples: Sequence[Sample]
    size: Size
    channels: int
    levels: AnyRange | None

    @staticmethod
    def of(samples: Sequence[Sample], stated: AnyRange | None) -> Domain:
        size, levels = survey(samples)
        return Domain(
            samples,
            size,
            bands_of(levels) or (3 if any(map(_has_colour, samples[:: len(samples) // 16 + 1])) else 1),
            levels and as_stated(stated, levels),
        )

    @property
    def is_small(self) -> bool:
        return max(self.size) <= SMALL_SIDE

    @property
    def shrink(self) -> int:
        return min(max(round(min(self.size) / LIGHT_SHORT_SIDE), 1), 4)

    def read(self, size: Size) -> Dataset:
        neutral = make_preprocessing(self.channels, size=(8, 8), mean=[0], std=[1], input_range=self.levels)
        return Dataset(self.samples, None, lambda pixels: neutral.to_unit(pixels, size), self.levels)


def _has_colour(sample: Sample) -> bool:
    try:
        return read_image(sample.path).pixels.shape[2] == 3
    except CycaError:  # reported when the whole set is read
        return False


def generator_shapes(arch: str, domains: Sequence[Domain]) -> list[GeneratorShape]:
    small = any(domain.is_small for domain in domains)
    match = re.fullmatch(r"light|redraw|resnet(?:_?(\d{1,2})(?:blocks)?)?", arch.strip().lower())
    if not match or int(match[1] or 0) > 64:
        raise UsageError(
            f"--arch: there is no generator {arch!r}. Choose light, redraw, resnet (a small one), resnet6 or resnet9."
        )
    sizes: dict[str, Any] = (
        {"width": PAPER_WIDTH, "depth": int(match[1])} if match[1] else {"width": 16, "depth": 2 if small else 4}
    )
    if match[0] == "redraw":
        return [_redraw_shape(*domains)]
    shapes = []
    for domain, other in domains, domains[::-1]:
        if match[0] == "light" and max(domain.channels, other.channels) <= MOST_LIGHT_BANDS:
            sizes = {"family": "light", "width": 16, "depth": 3, "norm": "none", "shrink": domain.shrink}
        shapes.append(
            GeneratorShape.model_validate(sizes | {"in_channels": domain.channels, "out_channels": other.channels})
        )
    return shapes


def _redraw_shape(source: Domain, target: Domain) -> GeneratorShape:
    if min(*source.size, *target.size) <= SMALL_SIDE:
        raise UsageError(f"--arch redraw is for photos of over {SMALL_SIDE} pixels a side. For these, choose resnet.")
    if bands := {source.channels, target.channels} - {1, 3}:
        raise UsageError(f"--arch redraw is for grey and colour. For {bands.pop()} bands, choose light or resnet.")
    shrink = min(max(round(min(source.size) / REDRAW_SHORT_SIDE), 1), 16)
    fields = {"family": "redraw", "width": WIDTH, "depth": 1, "norm": "none", "shrink": shrink}
    return GeneratorShape.model_validate(fields | {"out_channels": target.channels})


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
