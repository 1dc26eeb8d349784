"""The values in one mask file, however it was saved. A value is an id, or a colour packed above all ids."""

from dataclasses import replace

import numpy as np

from cyca.errors import CycaError
from cyca.io.images import Image, decode

COLOURED = 1 << 24
LARGEST_ID = 40  # an image that ends here is black to the eye, so its values are ids
SHAPE_TOLERANCE = 0.05
LOSSY = "it is saved with loss, which blends its classes. Save masks as PNG."
GREYS = 64, 192  # JPEG's ripples around black and white stay outside these


def decode_mask(data: bytes) -> Image:
    """With the labels in its pixels, in one channel or as a colour."""
    image = decode(data, palette_indices=True)
    pixels, alpha, palette = image.pixels, image.alpha, image.palette
    if alpha is not None and not alpha.all():
        pixels = _with_alpha(pixels, alpha)
    if pixels.dtype == np.uint16:  # SYNTHIA has classes in red, and instances in green
        pixels = pixels[..., :1]
    if image.format == "gif" and palette is not None and not np.ptp(palette[: int(pixels.max()) + 1], axis=1).any():
        pixels, palette = palette[:, 0].take(pixels, mode="clip"), None  # GIF numbers a grey image's levels anew
    return replace(image, pixels=pixels if image.lossless else _restored(pixels), palette=palette)


def _with_alpha(pixels: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    if (pixels == pixels[0, 0]).all():
        return alpha
    values, clear = values_of(pixels), alpha[..., 0] == 0
    if np.isin(np.unique(values[clear]), values[alpha[..., 0] == alpha.max()]).any() and not clear.all():
        raise CycaError("one of its colours is both clear and opaque. Save it without alpha, one colour to a class.")
    return pixels


def _restored(pixels: np.ndarray) -> np.ndarray:
    """Black, white and pure colours survive JPEG. Ids and greys do not."""
    greys = (pixels > GREYS[0]) & (pixels < GREYS[1])
    if 0 < pixels.max() <= GREYS[0] or True in solid(greys.any(2), 5):
        raise CycaError(LOSSY)
    return (pixels > 127).astype(np.uint8) * 255


def values_of(planes: np.ndarray) -> np.ndarray:
    """Drops the last axis, which holds one channel or three."""
    if planes.shape[-1] == 1:
        return planes[..., 0]
    red, green, blue = np.moveaxis(planes.astype(np.int64 if planes.itemsize > 1 else np.int32), -1, 0)
    return COLOURED | red << 16 | green << 8 | blue


def solid(values: np.ndarray, side: int) -> np.ndarray:
    """The values that somewhere fill a square of that side. Blended edges and stray pixels fill none."""
    height, width = values.shape[0] - side + 1, values.shape[1] - side + 1
    if min(height, width) < 1:
        return np.unique(values)
    across = np.logical_and.reduce([values[:, n : n + width] == values[:, :width] for n in range(1, side)])
    down = [across[n : n + height] & (values[n : n + height, :width] == values[:height, :width]) for n in range(side)]
    filled = np.logical_and.reduce(down)
    filled[:, 1:] &= ~filled[:, :-1]  # the start of each run will do, and leaves little to sort
    return np.unique(values[:height, :width][filled])


def runs_of(image: Image) -> tuple[np.ndarray, np.ndarray]:
    """A mask's values and their lengths, run by run. There are far fewer runs than pixels."""
    flat = image.pixels.reshape(-1, image.pixels.shape[2])
    changes = flat[1:] != flat[:-1]
    changes = changes if flat.shape[1] == 1 else changes[:, 0] | changes[:, 1] | changes[:, 2]
    starts = np.append(0, np.flatnonzero(changes) + 1)
    return values_of(flat[starts]).astype(np.int32), np.diff(starts, append=len(flat))


def palette_colours(image: Image, indices: np.ndarray) -> np.ndarray:
    assert image.palette is not None
    return values_of(image.palette.take(indices, 0, mode="clip"))
