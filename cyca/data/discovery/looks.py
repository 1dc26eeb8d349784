"""Whether a file looks like a label map, a drawing or a photo, and whether a map traces an image."""

import contextlib
import enum
import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import PIL.Image

from cyca.data.mask_files import LARGEST_ID, solid, values_of
from cyca.errors import CycaError
from cyca.io import scans
from cyca.io.formats.image import as_labels
from cyca.io.images import Image, decode, read_file
from cyca.io.levels import filled

LOOKED_SIDE, THUMBNAIL_SIDE = 256, 64
SLICES = 32
FEW_VALUES = 4  # so few are classes however thin their regions, as vessels are
MOST_VALUES = 256
FLAT = 0.7  # of the pixels equal a neighbour: over this in digits and cartoons, under it in photos
TWO_TONE = 0.85  # of the pixels are near black or white in a mask that JPEG or smoothing has blurred
LEAST_TRACED = 3  # with fewer pairs, centred objects line up by chance
TRACED = 1.2  # an image changes this much more along its own mask's outlines than along another's


class Kind(enum.IntEnum):
    """From the poorest in values to the richest."""

    BLANK = enum.auto()  # or unreadable
    CRISP = enum.auto()
    SOFT = enum.auto()
    DRAWING = enum.auto()
    PHOTO = enum.auto()


@dataclass(frozen=True)
class Look:
    kind: Kind = Kind.BLANK
    size: tuple[int, int] = (0, 0)
    holds_ids: bool = False
    deep_grey: bool = False  # as depth maps are
    is_aperture: bool = False  # a camera's field of view: on in the middle, and off in the corners
    edges: np.ndarray | None = None  # how much each pixel of a thumbnail differs from the next


def look_at(path: str) -> Look:
    try:
        image = _glance(path)
    except CycaError, MemoryError:
        return Look()
    height, width, channels = image.pixels.shape
    rows, columns = np.s_[:: -(-height // LOOKED_SIDE)], np.s_[:: -(-width // LOOKED_SIDE)]
    planes = image.pixels[rows, columns]
    if image.alpha is not None and (planes == planes[0, 0]).all():
        planes = image.alpha[rows, columns]
    values = values_of(planes)
    kind, lit = _kind_of(planes, values), values != values[0, 0]
    shown = planes if image.palette is None else image.palette.take(planes[..., 0], 0, mode="clip")
    grey = PIL.Image.fromarray(shown.mean(2, dtype=np.float32)).resize((THUMBNAIL_SIDE,) * 2, PIL.Image.Resampling.BOX)
    dark = planes.max() <= LARGEST_ID or (channels == 1 and 0 < planes[planes != 255].max(initial=0) <= LARGEST_ID)
    return Look(
        kind,
        (height, width),
        kind is Kind.CRISP and bool(dark) and (image.palette is None or shown.max() <= LARGEST_ID or _voc(shown)),
        channels == 1 and planes.dtype == np.uint16,
        bool(lit.mean() > 0.5 and not lit[[0, -1, -1], [-1, 0, -1]].any() and len(np.unique(values)) == 2),
        np.hypot(*np.gradient(np.asarray(grey))),
    )


def _glance(path: str) -> Image:
    """A volume's highest values across its slices, or the middle of a large raster."""
    if (kind := scans.format_of(path)) is None:
        return decode(read_file(path), palette_indices=True)
    with scans.open_scan(path, kind, as_stored=True) as scan:
        images = (scan.image_of(scan.read(index, scan.middle())) for index in spread(range(scan.count), SLICES))
        pixels = functools.reduce(np.maximum, map(filled, images))
    image = Image(pixels[..., : 3 if scan.bands >= 3 else 1], palette=scan.palette)
    with contextlib.suppress(CycaError):
        if (labels := as_labels(image)).pixels.dtype == np.uint8 or len(np.unique(labels.pixels)) <= MOST_VALUES:
            return labels
    low, high = float(image.pixels.min()), float(image.pixels.max())
    return Image(((image.pixels.astype(float) - low) * (255 / (high - low or 1))).astype(np.uint8))


def _voc(colours: np.ndarray) -> bool:
    """Pascal VOC's palette, which annotation tools use, is made of multiples of 32."""
    return not (colours % 32).any()


def _kind_of(planes: np.ndarray, values: np.ndarray) -> Kind:
    count = len(np.unique(values))
    if count == 1:
        return Kind.BLANK
    inner = values[:-1, :-1]
    flat = inner.size and np.mean((inner == values[1:, :-1]) | (inner == values[:-1, 1:])) > FLAT
    if count <= FEW_VALUES or (flat and count <= min(MOST_VALUES, 2 * len(solid(values, 2)))):
        return Kind.CRISP
    if planes.dtype == np.uint8 and _is_blurred_mask(planes, bool(flat)):
        return Kind.SOFT
    return Kind.DRAWING if flat else Kind.PHOTO


def _is_blurred_mask(planes: np.ndarray, flat: bool) -> bool:
    """Black and white, with greys only along the edges. A scanned page or a night sky has grain all over."""
    black, white = planes < 32, planes > 223
    if not (black.all(2).any() and white.any()) or np.mean(black | white) <= TWO_TONE:
        return False
    clean = flat or bool(np.mean((planes < 3) | (planes > 252)) > 0.5)
    return clean and True not in solid(~(black | white).all(2), 4)


def traces(maps: Sequence[Look], images: Sequence[Look]) -> bool:
    """Whether the maps' outlines follow their images' edges, better than they follow other images'."""
    pairs = [
        (one.edges, other.edges / (other.edges.mean() + 1e-6))
        for one, other in zip(maps, images, strict=True)
        if one.edges is not None and other.edges is not None and one.edges.any()
    ]
    if len(pairs) < LEAST_TRACED:
        return False
    scores = np.array([[np.average(edges, weights=outline) for _, edges in pairs] for outline, _ in pairs])
    own = scores.diagonal()
    # Against other images for each map, and other maps for each image, so that no busy image wins by itself.
    chance = np.maximum(scores.sum(0) - own, scores.sum(1) - own) / (len(pairs) - 1)
    return bool(own.mean() > TRACED * chance.mean() and np.mean(own > chance) >= 0.75)


def spread[Member](members: Sequence[Member], count: int) -> Sequence[Member]:
    return members[:: -(-len(members) // count)] if members else members


def bytes_in(path: str) -> int:
    with contextlib.suppress(OSError):
        return os.path.getsize(path)
    return 0
