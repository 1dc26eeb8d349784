"""Between stored pixels and what a network sees. Inference and the ONNX graphs share these."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import AfterValidator, Field
from torch import Tensor
from torch.nn import functional as F

from cyca.config.options import MAX_BANDS
from cyca.io.levels import AnyRange, is_per_band, whole_range
from cyca.io.levels import Range as Range

FULL_RANGE = {torch.uint8: (0, 255), torch.uint16: (0, 65_535), torch.float32: (0, 1)}
IGNORED = 255  # the label of a pixel that has no class
WAYS = 8  # in which a square can be turned and mirrored
LUMA = (0.299, 0.587, 0.114)


def _ordered(levels: Any) -> AnyRange:
    low, high = map(np.array, levels)
    if is_per_band(levels) and not (low.shape == high.shape and 0 < low.size <= MAX_BANDS and (low < high).all()):
        raise ValueError("a range has a low and a higher high for each band")
    if not is_per_band(levels) and not 0 <= low < high <= 65_535:
        raise ValueError("a range is [low, high] within 0 to 65535")
    return levels


_Bands = tuple[Annotated[float, Field(gt=-1e38, lt=1e38)], ...]
# Format version 6 has the second form.
Levels = Annotated[tuple[int, int] | tuple[_Bands, _Bands], AfterValidator(_ordered)]


def levels_of(dtype: torch.dtype, levels: AnyRange | None) -> Range:
    """Of pixels as `for_network` gives them."""
    return (dtype == torch.uint16 and whole_range(levels)) or FULL_RANGE[dtype]


def type_for(levels: AnyRange | None) -> torch.dtype:
    """Of the pixels that `for_network` gives for such a network's own images."""
    return torch.uint8 if levels is None else torch.float32 if is_per_band(levels) else torch.uint16


def to_signed(pixels: Tensor, levels: Range) -> Tensor:
    low, high = levels
    return pixels.float() * (2 / (high - low)) - (high + low) / (high - low)


def from_signed(x: Tensor, levels: Range, dtype: torch.dtype) -> Tensor:
    low, high = levels
    x = (x * ((high - low) / 2)).add_((high + low) / 2)
    return x if dtype.is_floating_point else x.round_().to(dtype)


def _luma(x: Tensor) -> Tensor:
    red, green, blue = x.split(1, -1)
    return LUMA[0] * red + LUMA[1] * green + LUMA[2] * blue


def with_channels(x: Tensor, channels: int) -> Tensor:
    """NHWC floats as grey, colour or more bands. Many bands are shown by the means of their thirds."""
    if x.shape[-1] == channels:
        return x
    if x.shape[-1] == 2:
        x = torch.cat([x, x.mean(-1, keepdim=True)], -1)
    elif x.shape[-1] > 3:
        x = x[..., :3] if x.shape[-1] < 6 else torch.stack([part.mean(-1) for part in x.tensor_split(3, -1)], -1)
    if x.shape[-1] == channels:
        return x
    if channels not in (1, 3):
        return x[..., torch.arange(channels, device=x.device) % x.shape[-1]]
    return x.expand(-1, -1, -1, 3) if channels == 3 else _luma(x)


def as_picture(x: Tensor) -> Tensor:
    """HWC bands, as uint8 or in 0..1, in 8-bit grey or colour."""
    if x.dtype == torch.uint8 and x.shape[-1] in (1, 3):
        return x
    x = x / 255 if x.dtype == torch.uint8 else x.float()
    return ((x if x.shape[-1] == 1 else with_channels(x[None], 3)[0]).clamp(0, 1) * 255).byte()


def resize_image(x: Tensor, channels: int, size: Sequence[int]) -> Tensor:
    """NCHW floats as grey or colour, at a size."""
    x = with_channels(x.permute(0, 2, 3, 1), channels).permute(0, 3, 1, 2)
    if list(x.shape[2:]) == list(size):
        return x
    return F.interpolate(x, list(size), mode="bilinear", antialias=size[0] < x.shape[2] or size[1] < x.shape[3])


def middle(x: Tensor, size: Sequence[Any]) -> Tensor:
    """The centre of an NCHW batch, where torchvision's CenterCrop takes it. Sizes may be symbolic."""
    for axis, side in enumerate(size, 2):
        spare = x.shape[axis] - side
        start = (spare + spare // 2 % 2) // 2  # half of it, rounded to even
        x = x.narrow(axis, start, side) if isinstance(start, int) else x.index_select(axis, torch.arange(side) + start)
    return x


def turned(x: Tensor, way: int, axes: tuple[int, int] = (-2, -1)) -> Tensor:
    return (x.transpose(*axes) if way >= WAYS // 2 else x).rot90(way, axes)


def like(x: Tensor, other: Tensor) -> Tensor:
    return resize_image(x, other.shape[1], other.shape[2:])


def padded_side(size: int, multiple: int, smallest: int) -> Any:
    return torch.sym_max((size + multiple - 1) // multiple, smallest // multiple) * multiple


def mirror_indices(size: int, multiple: int, smallest: int, device: torch.device) -> Tensor:
    """Indices that extend a side by reflection, as often as needed: `F.pad` cannot pad by more than the side."""
    period = torch.full((), 2 * size - 2, dtype=torch.int64, device=device).clamp(min=1)
    position = torch.arange(padded_side(size, multiple, smallest), device=device) % period
    return torch.minimum(position, period - position)


def pad_for(x: Tensor, multiple: int, smallest: int) -> Tensor:
    """Extend an NHWC batch at the bottom and on the right to sides that a generator accepts."""
    for axis in 1, 2:
        x = x.index_select(axis, mirror_indices(x.shape[axis], multiple, smallest, x.device))
    return x


def resize_labels(labels: Tensor, size: tuple[int, ...]) -> Tensor:
    """NHW labels at another size. Each is one of the originals: ids are never blended."""
    return F.interpolate(labels[:, None].byte(), tuple(size), mode="nearest-exact")[:, 0]


def class_frequencies(labels: Tensor) -> Tensor:
    """[N, 256]: how much of each image each value covers."""
    flat = labels.flatten(1).long()
    counts = torch.zeros(len(flat), IGNORED + 1, device=flat.device)
    return counts.scatter_add_(1, flat, torch.ones_like(flat, dtype=counts.dtype)) / flat.shape[1]
