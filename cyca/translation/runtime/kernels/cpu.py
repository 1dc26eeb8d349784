"""The kernels of `plain`, fused with Numba. Numba has no bfloat16, so it travels as its uint16 bits."""

import multiprocessing
import os
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numba
import numpy as np
import torch
from numba import types
from numba.extending import overload
from torch import Tensor

from cyca.io.pixels import resize_image
from cyca.models.ops import detail_gains, details
from cyca.translation.runtime.kernels.plain import standardising_affine

__all__ = ["activate", "repaint", "row_moments", "standardising_affine"]

# Sharing PyTorch's OpenMP threads keeps two pools from spinning against each other.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]  # type: ignore[attr-defined]
_OPTIONS: dict[str, Any] = {"cache": True, "nogil": True, "fastmath": {"contract", "nsz", "nnan"}}
# Numba computes tanh and exp one value at a time, so the gains come from a table. They are flat beyond its ends.
_GAIN_REACH, _GAIN_STEPS = 3, 1024  # steps for each unit
_GAINS = detail_gains(torch.arange(2 * _GAIN_REACH * _GAIN_STEPS + 2, device="cpu") / _GAIN_STEPS - _GAIN_REACH).numpy()


def _start_threads() -> None:
    threads, start_method = torch.get_num_threads(), multiprocessing.get_start_method(allow_none=True)
    numba.get_num_threads()
    # That set OpenMP to every core, and settled a start method that the calling program may yet want to choose.
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
    multiprocessing.set_start_method(start_method, force=True)


_start_threads()
_FIRST_PROCESS = os.getpid()


def _parallel(**options: Any) -> Callable[[Any], Callable[..., None]]:
    """Compile for PyTorch's threads. Numba ends a forked child that uses them, so that runs a serial twin."""

    def compiled(function: Any) -> Callable[..., None]:
        twin = FunctionType(function.__code__, function.__globals__)
        twin.__qualname__ += "_serial"  # Numba's cache goes by the name
        serial = numba.njit(**_OPTIONS, **options)(twin)
        parallel = numba.njit(parallel=True, **_OPTIONS, **options)(function)

        def run(*arguments: Any) -> None:
            if os.getpid() != _FIRST_PROCESS:
                serial(*arguments)
                return
            numba.set_num_threads(min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
            parallel(*arguments)

        return run

    return compiled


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


@numba.njit(**_OPTIONS)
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


@_parallel(error_model="numpy")
def _moments_of_rows(rows: Any, moments: Any) -> None:
    for index in numba.prange(len(rows)):
        _moments_of_row(rows[index], moments[index])


@numba.njit(inline="always")
def _reflected(index: int, size: int) -> int:
    return size - 1 - abs(size - 1 - abs(index))


@numba.njit(**_OPTIONS)
def _activate_row(index: int, x: Any, affine: Any, slope: Any, out: Any, channel: int, skip: Any) -> None:
    _, height, width, channels = x.shape
    n, out_row = index // out.shape[1], index % out.shape[1]
    pad = (out.shape[1] - height) // 2
    h = _reflected(out_row - pad, height)
    scale, shift, source, target, first = affine[n, 0], affine[n, 1], x[n, h], out[n, out_row], np.uint64(channel)
    for column in range(width + 2 * pad):
        w = _reflected(column - pad, width)
        for c in range(np.uint64(channels)):
            y = _load(source[w, c]) * scale[c] + shift[c]
            y = max(y, y * slope)
            if skip is not None:
                y += _load(skip[n, h, w, c])
            target[column, first + c] = _stored(y, out)


@_parallel()
def _activate_rows(x: Any, affine: Any, slope: Any, out: Any, channel: int, skip: Any) -> None:
    for index in numba.prange(out.shape[0] * out.shape[1]):
        _activate_row(np.int64(index), x, affine, slope, out, channel, skip)


@_parallel()
def _widen(cells: Any, wide: Any, factor: int) -> None:
    """Bilinearly, from rows of cells. Half a cell is left over at each end."""
    _, width, channels = cells.shape
    for row in numba.prange(len(cells)):
        line = np.empty(width + 2, np.float32)
        for channel in range(channels):
            for cell in range(width):
                line[cell + 1] = cells[row, cell, channel]
            line[0], line[-1] = line[1], line[-2]
            for phase in range(factor):
                share, target = np.float32((phase + 0.5) / factor), wide[row, channel, phase::factor]
                for cell in range(width + 1):
                    target[cell] = line[cell] + share * (line[cell + 1] - line[cell])


@numba.njit(**_OPTIONS)
def _add_product(total: Any, term: Any, upper: Any, lower: Any, share: Any) -> None:
    for w in range(len(total)):
        total[w] += term[w] * (upper[w] + share * (lower[w] - upper[w]))


@numba.njit(**_OPTIONS)
def _add_detail(total: Any, detail: Any, upper: Any, lower: Any, share: Any, gains: Any) -> None:
    reach = np.float32(_GAIN_REACH)
    for w in range(len(total)):
        sharpening = min(max(upper[w] + share * (lower[w] - upper[w]), -reach), reach)
        place = (sharpening + reach) * np.float32(_GAIN_STEPS)
        step = min(np.uint32(place), np.uint32(len(gains) - 2))
        total[w] += detail[w] * (gains[step] + (place - np.float32(step)) * (gains[step + np.uint32(1)] - gains[step]))


@_parallel()
def _repaint_rows(x: Any, luma: Any, detail: Any, above: int, wide: Any, places: Any, gains: Any, out: Any) -> None:
    count, channels, height, width = out.shape
    inputs, left = x.shape[1], (wide.shape[3] - width) // 2
    for index in numba.prange(count * height):
        n, row = np.int64(index) // height, np.int64(index) % height
        cell, h = int(places[row]), row + above
        upper, lower, share = wide[n, cell], wide[n, min(cell + 1, wide.shape[1] - 1)], places[row] - np.float32(cell)
        grey, sharpened = luma[n, 0, h], np.zeros(width, np.float32)
        curve, ones = grey * grey, np.ones(width, np.float32)
        for band in range(2):
            _add_detail(sharpened, detail[n, band, h], upper[band - 2, left:], lower[band - 2, left:], share, gains)
        for channel in range(channels):
            total, own = out[n, channel, row], x[n, channel, h] if inputs == channels else grey
            for w in range(width):
                total[w] = own[w] + sharpened[w]
            for column in range(inputs + 2):
                term = x[n, column, h] if column < inputs else curve if column == inputs else ones
                entry = column * channels + channel
                _add_product(total, term, upper[entry, left:], lower[entry, left:], share)
            for w in range(width):
                total[w] = min(max(total[w], np.float32(-1)), np.float32(1))


def _array(x: Tensor) -> np.ndarray:
    return (x.view(torch.uint16) if x.dtype == torch.bfloat16 else x).numpy()


def row_moments(x: Tensor) -> Tensor:
    moments = torch.empty(*x.shape[:2], 4, x.shape[3])
    _moments_of_rows(_array(x.flatten(0, 1)), moments.flatten(0, 1).numpy())
    return moments


def activate(
    x: Tensor, affine: Tensor, slope: float, out: Tensor, channel: int = 0, skip: Tensor | None = None
) -> None:
    added = None if skip is None else _array(skip)
    _activate_rows(_array(x), affine.numpy(), np.float32(slope), _array(out), channel, added)


def repaint(x: Tensor, above: int, recipes: Tensor, places: Tensor, channels: int) -> Tensor:
    (count, rows, cells, entries), width = recipes.shape, x.shape[3]
    wide, out = (
        torch.empty(count, rows, entries, width + width // cells),
        torch.empty(count, channels, len(places), width),
    )
    _widen(recipes.flatten(0, 1).numpy(), wide.flatten(0, 1).numpy(), width // cells)
    luma = resize_image(x, 1, x.shape[2:]).contiguous()
    _repaint_rows(
        x.numpy(), luma.numpy(), details(luma).numpy(), above, wide.numpy(), places.numpy(), _GAINS, out.numpy()
    )
    return out
