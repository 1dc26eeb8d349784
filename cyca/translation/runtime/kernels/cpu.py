"""The kernels of `plain`, fused with Numba. Numba has no bfloat16, so it travels as its uint16 bits."""

import functools
from typing import Any

import numpy as np
import torch
from numba import types
from numba.extending import overload
from torch import Tensor

from cyca.io.pixels import Range
from cyca.models.compiled.colours import repaint
from cyca.models.compiled.launch import claims, helper, kernel, share
from cyca.models.compiled.maps import shown
from cyca.translation.runtime.kernels.plain import standardising_affine

__all__ = ["activate", "from_pixels", "repaint", "row_moments", "standardising_affine", "to_pixels"]


def _load(value: Any) -> Any:
    """A stored value as float32. Compiled code only."""


def _stored(value: Any, like: Any) -> Any:
    """A float32 as the array `like` stores it. Compiled code only."""


@overload(_load)
def _load_by_type(value: Any) -> Any:
    def from_bfloat16(value: Any) -> Any:
        return np.uint32(np.uint32(value) << np.uint32(16)).view(np.float32)

    def unchanged(value: Any) -> Any:
        return value

    return from_bfloat16 if value == types.uint16 else unchanged


@overload(_stored)
def _stored_by_type(value: Any, like: Any) -> Any:
    def to_bfloat16(value: Any, like: Any) -> Any:
        return np.uint16(np.uint32(np.float32(value).view(np.uint32) + np.uint32(0x8000)) >> np.uint32(16))

    def to_byte(value: Any, like: Any) -> Any:
        return np.uint8(np.int32(min(max(value + np.float32(0.5), np.float32(0)), np.float32(255))))

    def to_signed_byte(value: Any, like: Any) -> Any:
        return np.int8(np.int32(min(max(np.rint(value), np.float32(-128)), np.float32(127))))

    def unchanged(value: Any, like: Any) -> Any:
        return value

    return {types.uint16: to_bfloat16, types.uint8: to_byte, types.int8: to_signed_byte}.get(like.dtype, unchanged)


@helper
def _moments_of_row(row: Any, moments: Any) -> None:
    width, channels = row.shape
    total, squares, low, high = moments[0], moments[1], moments[2], moments[3]
    # Summing differences from one pixel keeps the variance of a nearly flat row.
    origin = row[width // 2]
    for c in range(channels):
        total[c] = squares[c] = low[c] = high[c] = 0
    for w in range(0, width - 3, 4):
        for c in range(channels):
            centre = _load(origin[c])
            p, q = _load(row[w, c]) - centre, _load(row[w + 1, c]) - centre
            r, s = _load(row[w + 2, c]) - centre, _load(row[w + 3, c]) - centre
            total[c] += (p + q) + (r + s)
            squares[c] += (p * p + q * q) + (r * r + s * s)
            low[c] = min(low[c], min(min(p, q), min(r, s)))
            high[c] = max(high[c], max(max(p, q), max(r, s)))
    for c in range(channels):
        centre = _load(origin[c])
        for w in range(width - width % 4, width):
            p = _load(row[w, c]) - centre
            total[c] += p
            squares[c] += p * p
            low[c], high[c] = min(low[c], p), max(high[c], p)
        mean = total[c] / np.float32(width)
        squares[c] = max(squares[c] / np.float32(width) - mean * mean, np.float32(0))
        total[c], low[c], high[c] = mean + centre, low[c] + centre, high[c] + centre


@kernel
def _moments_of_rows(rows: Any, moments: Any, counter: Any) -> None:
    for index in claims(counter, len(rows)):
        _moments_of_row(rows[index], moments[index])


@helper
def _activate_row(index: int, x: Any, affine: Any, slope: Any, out: Any, channel: int, skip: Any) -> None:
    _, height, width, channels = x.shape
    n, out_row = index // out.shape[1], index % out.shape[1]
    pad = (out.shape[1] - height) // 2
    h = shown(out_row - pad, height, True)
    scale, shift, source, target, first = affine[n, 0], affine[n, 1], x[n, h], out[n, out_row], np.uint64(channel)
    for column in range(width + 2 * pad):
        w = shown(column - pad, width, True)
        for c in range(np.uint64(channels)):
            y = _load(source[w, c]) * scale[c] + shift[c]
            y = max(y, y * slope)
            if skip is not None:
                y += _load(skip[n, h, w, c])
            target[column, first + c] = _stored(y, out)


@kernel
def _activate_rows(x: Any, affine: Any, slope: Any, out: Any, channel: int, skip: Any, counter: Any) -> None:
    for index in claims(counter, out.shape[0] * out.shape[1]):
        _activate_row(index, x, affine, slope, out, channel, skip)


@kernel
def _from_pixels(pixels: Any, beyond: Any, centres: Any, scale: Any, out: Any, counter: Any) -> None:
    """Rows are flat, and so are the `centres` of each image's, so that the loop over one has vectors."""
    count, height, length = pixels.shape
    channels = (out.shape[2] - length) // max(len(beyond), 1)
    for index in claims(counter, count * height):
        n, row = divmod(index, height)
        source, centre, target = pixels[n, row], centres[n], out[n, row]
        for at in range(length):
            target[at] = (np.float32(source[at]) - centre[at]) * scale
        for column in range(len(beyond)):
            for c in range(channels):
                target[length + column * channels + c] = target[beyond[column] * channels + c]


@kernel
def _to_pixels(y: Any, scale: Any, shift: Any, out: Any, start: int, counter: Any) -> None:
    for index in claims(counter, y.shape[0] * y.shape[1]):
        n, row = divmod(index, y.shape[1])
        source, target = y[n, row], out[n, start + row]
        for at in range(len(target)):
            target[at] = np.int32(np.rint(source[at] * scale + shift))


def from_pixels(pixels: Tensor, beyond: Tensor, centre: Tensor | float, scale: float) -> Tensor:
    count, height, width, channels = pixels.shape
    out = torch.empty(count, height, width + len(beyond), channels)
    centres = np.empty((count, 1, width, channels), np.float32)
    centres[:] = np.asarray(centre)
    arguments = _flat_rows(pixels), beyond.numpy(), centres.reshape(count, -1), np.float32(scale), _flat_rows(out)
    share(count * height, functools.partial(_from_pixels, *arguments))
    return out


def to_pixels(y: Tensor, levels: Range, out: Tensor, start: int) -> None:
    scale, shift = np.float32((levels[1] - levels[0]) / 2), np.float32(sum(levels) / 2)
    share(y.shape[0] * y.shape[1], functools.partial(_to_pixels, _flat_rows(y), scale, shift, _flat_rows(out), start))


def _flat_rows(x: Tensor) -> np.ndarray:
    return x.contiguous().numpy().reshape(*x.shape[:2], -1)


def _array(x: Tensor) -> np.ndarray:
    return (x.view(torch.uint16) if x.dtype == torch.bfloat16 else x).numpy()


def row_moments(x: Tensor) -> Tensor:
    moments = torch.empty(*x.shape[:2], 4, x.shape[3])
    rows = _array(x.flatten(0, 1))
    share(len(rows), functools.partial(_moments_of_rows, rows, moments.flatten(0, 1).numpy()))
    return moments


def activate(
    x: Tensor, affine: Tensor, slope: float, out: Tensor, channel: int = 0, skip: Tensor | None = None
) -> None:
    added = None if skip is None else _array(skip)
    arguments = _array(x), affine.numpy(), np.float32(slope), _array(out), channel, added
    share(out.shape[0] * out.shape[1], functools.partial(_activate_rows, *arguments))
