"""How a compiled convolution reads and writes NHWC maps. All the work between two layers happens on the way."""

from typing import Any, NamedTuple

import numpy as np

from cyca.models.compiled.launch import helper, inlined, kernel
from cyca.models.compiled.vectors import LANES, LINE, fetch, load, load_some, maximum, store, store_some, zeros

NO_MAP, NO_AFFINE = np.empty((0, 0, 0, 0), np.float32), np.empty((0, 0, 0), np.float32)


class Part(NamedTuple):
    """Rows of a map, from `top` on. Its values are `leaky_relu(x * affine[:, 0] + affine[:, 1], slope)`."""

    x: np.ndarray
    affine: np.ndarray = NO_AFFINE  # without one, the values are `x`
    slope: float = 1.0
    top: int = 0
    doubled: bool = False  # whether it is read at twice its size, bilinearly


NO_PART = Part(NO_MAP)


class Source(NamedTuple):
    """Two parts, joined on their channels. If there is a map for it, they are added, and their `sum` is kept there."""

    height: int
    width: int
    first: Part
    second: Part = NO_PART
    sum: np.ndarray = NO_MAP


class Window(NamedTuple):
    """Where the first output's inputs start, and what lies beyond the source's edges."""

    top: int
    left: int
    reflect: bool


class Target(NamedTuple):
    """The output, and if it is to be measured, [N, pieces, 3, C]: each piece's pixels, mean and squared deviations."""

    y: np.ndarray
    bias: np.ndarray
    pieces: np.ndarray


@inlined
def shown(index: int, size: int, reflect: bool) -> int:
    """The row or column that a place of the padded map shows. Below 0 is for zeros."""
    if reflect:
        return size - 1 - abs(size - 1 - abs(index))
    return index if index < size else -1


@inlined
def _value(part: Part, n: int, pixel: int, c: int) -> Any:
    channels = part.x.shape[3]
    value = load_some(part.x, pixel * channels + c, channels - c)
    if part.affine.size:
        at = 2 * n * channels + c
        value = value * load_some(part.affine, at, channels - c) + load_some(part.affine, at + channels, channels - c)
        value = maximum(value, value * part.slope)
    return value


@inlined
def _neighbour(index: int, size: int) -> int:
    """Of the two places that a place of a doubled map blends, the one that counts for a quarter."""
    return min(max((index >> 1) + 2 * (index & 1) - 1, 0), size - 1)


@helper
def _stage_doubled(part: Part, n: int, y: int, left: int, count: int, out: Any, pitch: int) -> None:
    _, height, width, channels = part.x.shape
    near, far = (n * height + (y >> 1) - part.top) * width, (n * height + _neighbour(y - 2 * part.top, height)) * width
    for column in range(count):
        x, other = (left + column) >> 1, _neighbour(left + column, width)
        for c in range(0, channels, LANES):
            sides = _value(part, n, near + other, c) + _value(part, n, far + x, c)
            value = _value(part, n, near + x, c) * 0.5625 + sides * 0.1875 + _value(part, n, far + other, c) * 0.0625
            store_some(out, column * pitch + c, channels - c, value)


@helper
def _stage_part(part: Part, n: int, y: int, left: int, count: int, out: Any, pitch: int) -> None:
    _, height, width, channels = part.x.shape
    pixel = (n * height + y - part.top) * width + left
    if part.doubled:
        _stage_doubled(part, n, y, left, count, out, pitch)
    elif pitch == channels and not part.affine.size:  # an image's three channels would leave most lanes idle
        whole, rest = divmod(count * channels, LANES)
        for at in range(0, whole * LANES, LANES):
            store(out, at, load(part.x, pixel * channels + at))
        if rest:
            store_some(out, whole * LANES, rest, load_some(part.x, pixel * channels + whole * LANES, rest))
    elif part.affine.size and not channels % LANES:  # the usual case, without masks or branches
        x, affine, slope, first = part.x, part.affine, zeros() + part.slope, 2 * n * channels
        for column in range(count):
            for c in range(0, channels, LANES):
                value = load(x, (pixel + column) * channels + c) * load(affine, first + c)
                value = value + load(affine, first + channels + c)
                store(out, column * pitch + c, maximum(value, value * slope))
    else:
        for column in range(count):
            for c in range(0, channels, LANES):
                store_some(out, column * pitch + c, channels - c, _value(part, n, pixel + column, c))


@helper
def _stage_sum(source: Source, n: int, y: int, left: int, count: int, out: Any, pitch: int) -> None:
    pixel, channels = (n * source.height + y) * source.width + left, source.sum.shape[3]
    for column in range(count):
        for c in range(0, channels, LANES):
            value = _value(source.first, n, pixel + column, c) + _value(source.second, n, pixel + column, c)
            store_some(out, column * pitch + c, channels - c, value)
            store_some(source.sum, (pixel + column) * channels + c, channels - c, value)


@helper
def stage(source: Source, window: Window, corner: Any, size: Any, out: Any, pitch: int) -> None:
    """Write a rectangle of the padded source to `out`, a pixel every `pitch` places. `corner` is (image, y, x)."""
    (n, top, left), (rows, columns), first = corner, size, source.first
    for row in range(rows):
        y, column = shown(window.top + top + row, source.height, window.reflect), 0
        # A tile may hang over the end of a band. Those rows reach no output.
        held = y >= 0 and _holds(first, y) and (not source.second.x.size or _holds(source.second, y))
        while column < columns:
            index, place = window.left + left + column, out[(row * columns + column) * pitch :]
            x = shown(index, source.width, window.reflect)
            count = min(columns - column, source.width - x) if x == index >= 0 else 1
            if x < 0 or not held:
                for at in range(0, count * pitch, LANES):
                    store_some(place, at, count * pitch - at, zeros())
            elif source.sum.size:
                _stage_sum(source, n, y, x, count, place, pitch)
            else:
                _stage_part(first, n, y, x, count, place, pitch)
                if source.second.x.size:
                    _stage_part(source.second, n, y, x, count, place[first.x.shape[3] :], pitch)
            column += count


@inlined
def _holds(part: Part, y: int) -> bool:
    return 0 <= (y >> part.doubled) - part.top < part.x.shape[1]


@helper
def fetch_part(x: Any, corner: Any, size: Any, share: int, shares: int) -> None:
    """Ask for one share of a rectangle. Asked for bit by bit during arithmetic, memory costs no time."""
    (_, height, width, channels), (n, top, left), (rows, columns) = x.shape, corner, size
    run = (columns * channels + LINE - 1) // LINE
    line, last = share * rows * run // shares, (share + 1) * rows * run // shares
    while line < last:
        row = line // run
        at, stop = ((n * height + top + row) * width + left) * channels - row * run * LINE, min(last, (row + 1) * run)
        for index in range(line, stop):
            fetch(x, at + index * LINE)
        line = stop


@inlined
def fetch_source(source: Source, window: Window, corner: Any, size: Any, share: int, shares: int) -> None:
    """One share of what `stage` will read and write."""
    n, top, left = corner[0], corner[1] + window.top, corner[2] + window.left
    for part in source.first, source.second:
        if not part.doubled:
            fetch_part(part.x, (n, top - part.top, left), size, share, shares)
    fetch_part(source.sum, (n, top, left), size, share, shares)


@helper
def emit(x: Any, pitches: Any, size: Any, target: Target, place: Any, steps: Any, piece: int) -> None:
    """Write a rectangle of `size` (rows, columns, channels) to pixels `steps` apart from `place` on, and measure it."""
    (rows, columns, count), (n, top, left, first), (y, bias, pieces) = size, place, target
    _, height, width, channels = y.shape
    for c in range(0, min(count, channels - first), LANES):
        # Summing differences from one pixel keeps the variance of a nearly flat piece.
        origin, sums, squares, shift, rest = load(x, c), zeros(), zeros(), load(bias, first + c), channels - first - c
        for row in range(rows):
            at = ((n * height + top + row * steps[0]) * width + left) * channels + first + c
            for column in range(columns):
                value = load(x, row * pitches[0] + column * pitches[1] + c)
                sums, squares = sums + (value - origin), squares + (value - origin) * (value - origin)
                store_some(y, at + column * steps[1] * channels, rest, value + shift)
        if pieces.size:
            mean, pitch = sums * (1 / max(rows * columns, 1)), pieces.shape[3]
            at = (n * pieces.shape[1] + piece) * 3 * pitch + first + c
            store(pieces, at, zeros() + rows * columns)
            store(pieces, at + pitch, origin + shift + mean)
            store(pieces, at + 2 * pitch, squares - sums * mean)


@kernel
def merge(pieces: Any, moments: Any) -> None:
    """The mean and variance, into zeros of [N, 2, C]. Chan's update in a fixed order, so threads change nothing."""
    count, many, _, pitch = pieces.shape
    channels = moments.shape[2]
    for n in range(count):
        pixels, out = 0.0, n * moments.shape[1] * channels
        for piece in range(many):
            at = (n * many + piece) * 3 * pitch
            pixels += pieces[n, piece, 0, 0]
            share = pieces[n, piece, 0, 0] / pixels
            for c in range(0, channels, LANES):
                mean, variance = (
                    load_some(moments, out + c, channels - c),
                    load_some(moments, out + channels + c, channels - c),
                )
                gap, within = load(pieces, at + pitch + c) - mean, load(pieces, at + 2 * pitch + c) * (1 / pixels)
                store_some(moments, out + c, channels - c, mean + gap * share)
                store_some(
                    moments,
                    out + channels + c,
                    channels - c,
                    variance + (gap * gap * (1 - share) - variance) * share + within,
                )
