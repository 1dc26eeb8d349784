"""Between stored pixels and what a network sees. Inference and the ONNX graphs share these."""

from collections.abc import Sequence
from typing import Annotated, Any

import torch
from pydantic import AfterValidator
from torch import Tensor
from torch.nn import functional as F

Range = tuple[int, int]
FULL_RANGE = {torch.uint8: (0, 255), torch.uint16: (0, 65_535)}
IGNORED = 255  # the label of a pixel that has no class
WAYS = 8  # in which a square can be turned and mirrored
LUMA = (0.299, 0.587, 0.114)


def _ordered(levels: Range) -> Range:
    if not 0 <= levels[0] < levels[1] <= 65_535:
        raise ValueError("a range is [low, high] within 0 to 65535")
    return levels


Levels = Annotated[Range, AfterValidator(_ordered)]


def to_signed(pixels: Tensor, levels: Range) -> Tensor:
    low, high = levels
    return pixels.float() * (2 / (high - low)) - (high + low) / (high - low)


def from_signed(x: Tensor, levels: Range, dtype: torch.dtype) -> Tensor:
    low, high = levels
    return (x * ((high - low) / 2)).add_((high + low) / 2).round_().to(dtype)


def _luma(x: Tensor) -> Tensor:
    red, green, blue = x.split(1, -1)
    return LUMA[0] * red + LUMA[1] * green + LUMA[2] * blue


def with_channels(x: Tensor, channels: int) -> Tensor:
    """Grey or colour NHWC floats as the one or the other."""
    if x.shape[-1] == channels:
        return x
    return x.expand(-1, -1, -1, 3) if channels == 3 else _luma(x)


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
