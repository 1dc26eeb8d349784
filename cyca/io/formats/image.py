"""A decoded image, and the steps that its formats share."""

import os
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cyca.config.options import MAX_PIXELS, MAX_SIDE
from cyca.errors import CycaError
from cyca.runtime import memory

QUALITY = 95
DECODING_BYTES = 8  # for each pixel, at the peak: the codec's image and the array made of it
LEAVE_OUT = "or leave it out with --exclude."


@dataclass(frozen=True)
class Image:
    pixels: np.ndarray  # upright [H, W, 1 or 3], uint8 or uint16. A scan's may have any bands, and be float32.
    format: str = "png"
    alpha: np.ndarray | None = None  # [H, W, 1], not multiplied into the pixels
    lossless: bool = True
    tags: dict[str, Any] = field(default_factory=dict)  # resolution and colour profile, under Pillow's names
    palette: np.ndarray | None = None  # [N, 3], where the pixels are its indices
    native: dict[str, Any] = field(default_factory=dict)  # what only its own format can write back
    gaps: np.ndarray | None = None  # where a scan has no data, for each band
    is_measured: bool = False  # whether its values have no fixed black and white
    starts_with_colours: bool = False  # whether a scan says that its first bands are red, green and blue

    def planes(self) -> np.ndarray:
        """With the alpha as the last channel, and as [H, W] if there is one channel."""
        planes = self.pixels if self.alpha is None else np.dstack([self.pixels, self.alpha])
        return planes[..., 0] if planes.shape[2] == 1 else planes


def image_of(planes: np.ndarray, kind: str, orientation: int = 1, **fields: Any) -> Image:
    """From a file's planes, of which a second or a fourth is alpha."""
    planes = upright(np.atleast_3d(planes), orientation)
    if orientation in (5, 6, 7, 8) and "dpi" in (tags := fields.get("tags", {})):
        tags["dpi"] = tags["dpi"][::-1]
    has_alpha = planes.shape[2] in (2, 4)
    pixels = np.require(planes[..., :-1] if has_alpha else planes, requirements=["C", "W"])
    return Image(pixels, kind, planes[..., -1:].copy() if has_alpha else None, **fields)


def as_labels(image: Image) -> Image:
    """Annotation tools save label maps in whatever type they computed with."""
    pixels = image.pixels
    if pixels.dtype not in (np.uint8, np.uint16):
        pixels = pixels if image.gaps is None else np.where(image.gaps, 255, pixels)
        if not 0 <= pixels.min() <= pixels.max() <= 65_535 or (pixels != np.rint(pixels)).any():
            raise unreadable("its values are no whole numbers from 0 to 65535", "Save the mask with class numbers")
        pixels = pixels.astype(np.min_scalar_type(int(pixels.max())))
    if pixels.shape[2] not in (1, 3):
        raise unreadable(f"it has {pixels.shape[2]} bands", "Save the mask as one band of class numbers")
    return replace(image, pixels=pixels, gaps=None, is_measured=False)


def suffix_of(name: str) -> str:
    name = name.lower()
    return ".nii.gz" if name.endswith(".nii.gz") else os.path.splitext(name)[1]


def upright(planes: np.ndarray, orientation: int) -> np.ndarray:
    planes = planes.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else planes
    return planes[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def rescaled(planes: np.ndarray, white: int, new_white: int) -> np.ndarray:
    if white == new_white:
        return planes
    table = (np.arange(white + 1) * (new_white / white)).round().astype(np.min_scalar_type(new_white))
    return table[np.minimum(planes, white)]


def full_range(planes: np.ndarray, white: int) -> np.ndarray:
    """A file that states its white, as one of 10 or 12 bits does, is read as 8 or 16 bits."""
    return rescaled(planes, white, np.iinfo(planes.dtype).max)


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise CycaError(
            f"{width}x{height} is over the limit of {MAX_PIXELS // 10**6} megapixels and {MAX_SIDE} pixels a side. "
            "Cut the image into parts."
        )
    memory.require(DECODING_BYTES * width * height)


def check_still(frames: int) -> None:
    if frames > 1:
        raise CycaError(f"it is an animation. Save each frame as a file, {LEAVE_OUT}")


def unreadable(what: str, remedy: str) -> CycaError:
    return CycaError(f"{what}. {remedy}, {LEAVE_OUT}")
