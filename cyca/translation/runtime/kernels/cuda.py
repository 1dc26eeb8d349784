"""The kernels of `plain`, fused with Triton. Sizes are run-time arguments, so a new shape compiles nothing."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cyca.translation.runtime.kernels.plain import from_pixels, repaint, to_pixels

__all__ = ["activate", "from_pixels", "repaint", "row_moments", "standardising_affine", "to_pixels"]

_ELEMENTS_PER_BLOCK = 4096


@triton.jit(do_not_specialize=["width"])
def _row_moments(
    x: tl.tensor, moments: tl.tensor, width: int, CHANNELS: tl.constexpr, PIXELS: tl.constexpr, LANES: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    c = tl.program_id(1) * LANES + tl.arange(0, LANES)
    live = c < CHANNELS
    start = x + row * width * CHANNELS + c
    # Summing differences from one pixel keeps the variance of a nearly flat row.
    centre = tl.load(start + (width // 2) * CHANNELS, live, 0).to(tl.float32)
    total = tl.zeros((PIXELS, LANES), tl.float32)
    squares, low, high = total, total, total
    for first in range(0, width, PIXELS):
        w = first + tl.arange(0, PIXELS)[:, None]
        inside = (w < width) & live[None, :]
        value = tl.load(start[None, :] + w * CHANNELS, inside, 0).to(tl.float32)
        value = tl.where(inside, value - centre[None, :], 0)
        total += value
        squares += value * value
        low, high = tl.minimum(low, value), tl.maximum(high, value)
    mean = tl.sum(total, 0) / width
    out = moments + row * 4 * CHANNELS + c
    tl.store(out, mean + centre, live)
    tl.store(out + CHANNELS, tl.maximum(tl.sum(squares, 0) / width - mean * mean, 0), live)
    tl.store(out + 2 * CHANNELS, tl.min(low, 0) + centre, live)
    tl.store(out + 3 * CHANNELS, tl.max(high, 0) + centre, live)


@triton.jit(do_not_specialize=["height"])
def _standardising_affine(
    moments: tl.tensor,
    learned: tl.tensor,
    affine: tl.tensor,
    epsilon: float,
    height: int,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    n = tl.program_id(0).to(tl.int64)
    c = tl.program_id(1) * LANES + tl.arange(0, LANES)
    live = c < CHANNELS
    start = moments + n * height * 4 * CHANNELS + c
    centre = tl.load(start + (height // 2) * 4 * CHANNELS, live, 0)
    total = tl.zeros((ROWS, LANES), tl.float32)
    squares = total
    for first in range(0, height, ROWS):
        h = first + tl.arange(0, ROWS)[:, None]
        inside = (h < height) & live[None, :]
        row = start[None, :] + h * 4 * CHANNELS
        offset = tl.where(inside, tl.load(row, inside, 0) - centre[None, :], 0)
        total += offset
        squares += offset * offset + tl.load(row + CHANNELS, inside, 0)
    mean = tl.sum(total, 0) / height
    variance = tl.maximum(tl.sum(squares, 0) / height - mean * mean, 0)
    scale = tl.load(learned + c, live, 0) / tl.sqrt(variance + epsilon)
    tl.store(affine + 2 * n * CHANNELS + c, scale, live)
    tl.store(
        affine + (2 * n + 1) * CHANNELS + c, tl.load(learned + CHANNELS + c, live, 0) - (mean + centre) * scale, live
    )


@triton.jit(do_not_specialize=["height", "width", "pad"])
def _activate(
    x: tl.tensor,
    affine: tl.tensor,
    out: tl.tensor,
    skip: tl.tensor,
    slope: float,
    height: int,
    width: int,
    pad: int,
    CHANNELS: tl.constexpr,
    OUT_CHANNELS: tl.constexpr,
    PIXELS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    out_row = tl.program_id(0).to(tl.int64)
    n = out_row // (height + 2 * pad)
    column = tl.program_id(1) * PIXELS + tl.arange(0, PIXELS)[:, None]
    c = tl.program_id(2) * LANES + tl.arange(0, LANES)[None, :]
    inside = (column < width + 2 * pad) & (c < CHANNELS)
    h = height - 1 - tl.abs(height - 1 - tl.abs(out_row % (height + 2 * pad) - pad))
    w = width - 1 - tl.abs(width - 1 - tl.abs(column - pad))
    source = ((n * height + h) * width + w) * CHANNELS + c
    scale = tl.load(affine + 2 * n * CHANNELS + c, c < CHANNELS)
    shift = tl.load(affine + (2 * n + 1) * CHANNELS + c, c < CHANNELS)
    y = tl.load(x + source, inside).to(tl.float32) * scale + shift
    y = tl.maximum(y, y * slope)
    if skip is not None:
        y += tl.load(skip + source, inside).to(tl.float32)
    tl.store(out + (out_row * (width + 2 * pad) + column) * OUT_CHANNELS + c, y, inside)


def _block(channels: int, most_lanes: int, elements: int) -> tuple[int, int]:
    lanes = min(triton.next_power_of_2(channels), most_lanes)
    return elements // lanes, lanes


def row_moments(x: Tensor) -> Tensor:
    count, height, width, channels = x.shape
    moments = torch.empty(count, height, 4, channels, device=x.device)
    pixels, lanes = _block(channels, 64, _ELEMENTS_PER_BLOCK // 2)
    _row_moments[count * height, triton.cdiv(channels, lanes)](x, moments, width, channels, pixels, lanes)
    return moments


def standardising_affine(moments: Tensor, learned: Tensor, epsilon: float) -> Tensor:
    count, height, _, channels = moments.shape
    affine = torch.empty(count, 2, channels, device=moments.device)
    rows, lanes = _block(channels, 8, _ELEMENTS_PER_BLOCK // 2)
    grid = count, triton.cdiv(channels, lanes)
    _standardising_affine[grid](moments, learned, affine, epsilon, height, channels, rows, lanes)
    return affine


def activate(
    x: Tensor, affine: Tensor, slope: float, out: Tensor, channel: int = 0, skip: Tensor | None = None
) -> None:
    count, height, width, channels = x.shape
    pad = (out.shape[1] - height) // 2
    pixels, lanes = _block(channels, 256, _ELEMENTS_PER_BLOCK)
    grid = count * out.shape[1], triton.cdiv(out.shape[2], pixels), triton.cdiv(channels, lanes)
    _activate[grid](
        x, affine, out[..., channel:], skip, slope, height, width, pad, channels, out.shape[3], pixels, lanes
    )
