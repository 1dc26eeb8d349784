"""`ops.repainted` with the upsampling of its colour coefficients, in one pass over the pixels."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cyca.io.pixels import LUMA
from cyca.models.compiled.launch import aligned, claims, helper, inlined, kernel, share
from cyca.models.compiled.vectors import LANES, exp, load, maximum, minimum, store, zeros
from cyca.models.ops import DETAIL_REACH

HIGH, WIDE = 32, 256  # a tile whose planes stay in the second cache
_PITCH = WIDE + 3 * LANES  # with margins for the blurs
_PLANE = (HIGH + 2 * DETAIL_REACH) * _PITCH
# After the planes of the input's channels. Each is [rows, _PITCH], and a tile's halo starts LANES columns in.
_GREY, _BLURRED, _BLURRED_TWICE, _GAINS, _OUT = (plane * _PLANE for plane in (3, 4, 5, 6, 8))
_SERIES = tuple(1 / math.factorial(order) for order in range(9, 0, -1))  # of e ** x - 1, for x from -1 to 1
_CENTRES = np.arange(LANES, dtype=np.float32) + 0.5


class _Scratch(NamedTuple):
    planes: np.ndarray
    cells: np.ndarray  # [2, coefficients, LANES]: two rows of cells, widened for one vector of pixels
    centres: np.ndarray


def repaint(x: Tensor, above: int, coefficients: Tensor, places: Tensor, channels: int, gain: float = 1) -> Tensor:
    """As the plain kernel. It is fastest if `x` is stored channels last."""
    pixels = x.permute(0, 2, 3, 1).contiguous().numpy()
    out = aligned((len(x), len(places), x.shape[3], channels))

    def work(counter: np.ndarray) -> None:
        planes = aligned((_OUT + 3 * _PLANE,))
        planes.fill(0)
        own = _Scratch(planes, aligned((2, coefficients.shape[3], LANES)), _CENTRES)
        _repaint(pixels, np.float32(1 / gain), above, coefficients.numpy(), places.numpy(), out, own, counter)

    share(len(x) * -(-len(places) // HIGH) * -(-x.shape[3] // WIDE), work)
    return torch.from_numpy(out).permute(0, 3, 1, 2)


@helper
def _split(x: Any, scale: Any, first: int, size: Any, planes: Any) -> None:
    """A rectangle of pixels from the `first` on, into planes."""
    _, _, width, channels = x.shape
    for row in range(size[0]):
        line, at = np.uint64((first + row * width) * channels), np.uint64(row * _PITCH + LANES)
        if channels == 1:
            for column in range(np.uint64(size[1])):
                planes[at + column] = planes[np.uint64(_GREY) + at + column] = x.flat[line + column] * scale
            continue
        for column in range(np.uint64(size[1])):
            for c in range(np.uint64(3)):
                planes[c * np.uint64(_PLANE) + at + column] = x.flat[line + np.uint64(3) * column + c] * scale
        for place in range(row * _PITCH + LANES, row * _PITCH + LANES + size[1], LANES):
            red, green, blue = load(planes, place), load(planes, _PLANE + place), load(planes, 2 * _PLANE + place)
            store(planes, _GREY + place, red * LUMA[0] + green * LUMA[1] + blue * LUMA[2])


@helper
def _blur(planes: Any, source: int, target: int, size: Any, step: int) -> None:
    """The mean of 3x3 values `step` apart. Edges are repeated."""
    rows, columns = size
    for at in range(source + LANES, source + rows * _PITCH, _PITCH):
        for margin in range(step):
            planes[at - 1 - margin], planes[at + columns + margin] = planes[at], planes[at + columns - 1]
    for row in range(rows):
        for column in range(LANES, LANES + columns, LANES):
            value = zeros()
            for y in max(row - step, 0), row, min(row + step, rows - 1):
                at = source + y * _PITCH + column
                value = value + (load(planes, at - step) + load(planes, at) + load(planes, at + step))
            store(planes, target + row * _PITCH + column, value * (1 / 9))


@helper
def _widen(coefficients: Any, row: int, left: int, factor: int, own: _Scratch, slot: int) -> None:
    """One row of cells at the pixels from `left` on, bilinearly."""
    _, _, width, entries = coefficients.shape
    first, out = max((2 * left + 1 - factor) // (2 * factor), 0), slot * entries * LANES
    # Counted from the first cell, since float32 is too coarse for places far along a wide image.
    place = (load(own.centres, 0) + (left - first * factor)) * (1 / factor) - 0.5
    place = minimum(maximum(place, zeros()), zeros() + (width - 1 - first))
    for entry in range(entries):
        store(own.cells, out + entry * LANES, zeros())
    for cell in range(first, min((left + LANES + factor // 2) // factor + 1, width)):
        gap = place - (cell - first)
        weight, at = maximum(minimum(gap + 1, gap * -1 + 1), zeros()), np.uint64((row * width + cell) * entries)
        for entry in range(entries):
            value = weight * coefficients.flat[at + np.uint64(entry)]
            store(own.cells, out + entry * LANES, load(own.cells, out + entry * LANES) + value)


@inlined
def _blended(cells: Any, entry: int, share: Any) -> Any:
    even = load(cells, entry * LANES)
    return even + (load(cells, (cells.shape[1] + entry) * LANES) - even) * share


@inlined
def _paint(own: _Scratch, at: int, inputs: int, channels: int, share: Any) -> None:
    """One vector of pixels, but for its sharpening. `share` is that of the odd row of cells."""
    planes, cells, grey = own.planes, own.cells, load(own.planes, _GREY + at)
    for band in range(2):
        store(planes, _GAINS + band * _PLANE + at, _blended(cells, (inputs + 2) * channels + band, share))
    for c in range(channels):
        value = load(planes, c * _PLANE + at) if inputs == channels else grey
        for column in range(inputs):
            value = value + load(planes, column * _PLANE + at) * _blended(cells, column * channels + c, share)
        value = value + grey * grey * _blended(cells, inputs * channels + c, share)
        store(planes, _OUT + c * _PLANE + at, value + _blended(cells, (inputs + 1) * channels + c, share))


@helper
def _sharpen(planes: Any, start: int, stop: int, channels: int) -> None:
    """One row, as `ops.detail_gains` says. Each step waits for the last, so only short loops keep a core busy."""
    for gains in _GAINS, _GAINS + _PLANE:
        for at in range(gains + start, gains + stop, LANES):
            store(planes, at, exp(load(planes, at) * 6))
        for at in range(gains + start, gains + stop, LANES):
            store(planes, at, (load(planes, at) - 1) / (load(planes, at) + 1))
        for at in range(gains + start, gains + stop, LANES):
            series = zeros()
            for term in _SERIES:
                series = series * load(planes, at) + term
            store(planes, at, series * load(planes, at))
    for at in range(start, stop, LANES):
        blurred = load(planes, _BLURRED + at)
        detail = load(planes, _GAINS + at) * (load(planes, _GREY + at) - blurred)
        detail = detail + load(planes, _GAINS + _PLANE + at) * (blurred - load(planes, _BLURRED_TWICE + at))
        for place in range(_OUT + at, _OUT + channels * _PLANE + at, _PLANE):
            store(planes, place, minimum(maximum(load(planes, place) + detail, zeros() - 1), zeros() + 1))


@helper
def _paint_column(own: _Scratch, at: int, coefficients: Any, places: Any, corner: Any, sizes: Any) -> None:
    (n, left), (inputs, channels, factor), height, ready = corner, sizes, coefficients.shape[1], -1
    for row in range(len(places)):
        cell = int(places[row])
        for fresh in range(max(ready + 1, cell), cell + 2):
            _widen(coefficients, n * height + min(fresh, height - 1), left, factor, own, fresh % 2)
        ready, share = cell + 1, places[row] - np.float32(cell)
        share = np.float32(1) - share if cell % 2 else share
        if inputs == channels == 3:  # as constants, they let LLVM unroll the loops
            _paint(own, at + row * _PITCH, np.int64(3), np.int64(3), share)
        else:
            _paint(own, at + row * _PITCH, inputs, channels, share)


@helper
def _join(planes: Any, start: int, size: Any, out: Any, first: int) -> None:
    _, _, width, channels = out.shape
    for row in range(size[0]):
        line, at = np.uint64((first + row * width) * channels), np.uint64(_OUT + start + row * _PITCH)
        if channels == 1:
            for column in range(np.uint64(size[1])):
                out.flat[line + column] = planes[at + column]
            continue
        for column in range(np.uint64(size[1])):
            for c in range(np.uint64(3)):
                out.flat[line + np.uint64(3) * column + c] = planes[c * np.uint64(_PLANE) + at + column]


@kernel
def _repaint(
    x: Any, scale: Any, above: int, coefficients: Any, places: Any, out: Any, own: _Scratch, counter: Any
) -> None:
    count, height, width, channels = out.shape
    down, across, sizes = -(-height // HIGH), -(-width // WIDE), (x.shape[3], channels, width // coefficients.shape[2])
    for task in claims(counter, count * down * across):
        n, top, left = task // (down * across), task // across % down * HIGH, task % across * WIDE
        rows, columns = min(HIGH, height - top), min(WIDE, width - left)
        # A tile is blurred as if it were the image. Its halo takes the false edges.
        y, side = max(above + top - DETAIL_REACH, 0), max(left - DETAIL_REACH, 0)
        size = min(above + top + rows + DETAIL_REACH, x.shape[1]) - y, min(left + columns + DETAIL_REACH, width) - side
        _split(x, scale, (n * x.shape[1] + y) * width + side, size, own.planes)
        _blur(own.planes, np.int64(_GREY), np.int64(_BLURRED), size, np.int64(1))
        _blur(own.planes, np.int64(_BLURRED), np.int64(_BLURRED_TWICE), size, np.int64(2))
        start = (above + top - y) * _PITCH + LANES + left - side
        for column in range(0, columns, LANES):
            _paint_column(own, start + column, coefficients, places[top : top + rows], (n, left + column), sizes)
        for at in range(start, start + rows * _PITCH, _PITCH):
            _sharpen(own.planes, at, at + columns, channels)
        _join(own.planes, start, (rows, columns), out, (n * height + top) * width + left)
