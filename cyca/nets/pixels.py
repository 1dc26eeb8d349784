"""Between stored pixels and what a network sees. Inference and the ONNX graphs share these."""

from typing import Annotated

import torch
from pydantic import AfterValidator
from torch import Tensor

Range = tuple[int, int]
FULL_RANGE = {torch.uint8: (0, 255), torch.uint16: (0, 65_535)}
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
    return (x * ((high - low) / 2) + (high + low) / 2).round().to(dtype)


def with_channels(x: Tensor, channels: int) -> Tensor:
    """Grey or colour NHWC floats as the one or the other."""
    if x.shape[-1] == channels:
        return x
    return x.expand(-1, -1, -1, 3) if channels == 3 else (x * x.new_tensor(LUMA)).sum(-1, keepdim=True)


def mirror_indices(size: int, multiple: int, smallest: int, device: torch.device) -> Tensor:
    """Indices that extend a side by reflection, as often as needed: `F.pad` cannot pad by more than the side."""
    padded = torch.sym_max((size + multiple - 1) // multiple, smallest // multiple) * multiple
    period = torch.full((), 2 * size - 2, dtype=torch.int64, device=device).clamp(min=1)
    position = torch.arange(padded, device=device) % period
    return torch.minimum(position, period - position)


def pad_for(x: Tensor, multiple: int, smallest: int) -> Tensor:
    """Extend an NHWC batch at the bottom and on the right to sides that a generator accepts."""
    for axis in 1, 2:
        x = x.index_select(axis, mirror_indices(x.shape[axis], multiple, smallest, x.device))
    return x
