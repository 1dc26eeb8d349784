"""3x3 convolutions as Winograd's F(6x6, 3x3), with a fifth of the products (Lavin and Gray, 2016).

A thread takes a block of tiles through all three steps, so that what is transformed stays in its cache.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional as F

from cyca.models.compiled.convolution import Convolution
from cyca.models.compiled.launch import aligned, claims, helper, inlined, kernel, share
from cyca.models.compiled.maps import Source, Target, Window, emit, fetch_source, stage
from cyca.models.compiled.products import (
    ROWS,
    STRIP,
    Panels,
    in_strips,
    input_length,
    multiply_packed,
    panels,
    quantise,
    round_up,
)
from cyca.models.compiled.vectors import LANES, LINE, fetch, load, store
from cyca.models.ops import Layer

TILE, SIDE, POINTS = 6, 8, 64
BLOCK_BYTES = 2**21
LEAST_CHANNELS = 16  # with fewer, the transforms cost more than they save
_LENGTH = input_length(1)
_TILE_PITCH = POINTS * STRIP + 16  # a cache line more, or all the tiles would compete for a few of the cache's sets
# For the points 0, 1, -1, 2, -2, 1/2, -1/2 and infinity.
_WEIGHT_TRANSFORM = [
    [1, 0, 0],
    *([-2 / 9, -2 / 9 * sign, -2 / 9] for sign in (1, -1)),
    *([1 / 90, sign / 45, 2 / 45] for sign in (1, -1)),
    *([1 / 45, sign / 90, 1 / 180] for sign in (1, -1)),
    [0, 0, 1],
]


class _Scratch(NamedTuple):
    tile: np.ndarray  # [SIDE, SIDE, depth and a cache line]
    inputs: np.ndarray  # [POINTS, block, depth]
    steps: np.ndarray  # [POINTS, block]
    products: np.ndarray  # [block, POINTS, STRIP]


class Winograd(Convolution):
    def __init__(self, layer: Layer, dtype: torch.dtype) -> None:
        super().__init__(layer, dtype)
        self.depth = round_up(layer.inputs, LANES)
        weight = F.pad(layer.weight.detach().flatten(2).permute(2, 0, 1), (0, self.depth - layer.inputs))
        taps, transform = in_strips(weight, dtype), torch.kron(*[torch.tensor(_WEIGHT_TRANSFORM)] * 2)
        strips = (panels(torch.tensordot(transform, strip, 1), dtype, 1) for strip in taps.unbind(1))
        self.panels = Panels.joined(strips, POINTS * taps[0].numel())

    @staticmethod
    def supports(layer: Layer) -> bool:
        return (layer.kernel, layer.stride, layer.groups) == (3, 1, 1) and layer.inputs >= LEAST_CHANNELS

    def pieces(self, height: int, width: int) -> int:
        return -(-height // TILE) * -(-width // TILE)

    def run(self, source: Source, window: Window, target: Target) -> None:
        count, height, width, _ = target.y.shape
        tiles, threads = count * self.pieces(height, width), torch.get_num_threads()
        most = max(BLOCK_BYTES // (POINTS * self.depth * self.dtype.itemsize), ROWS)
        blocks = min(round_up(-(-tiles // most), threads), -(-tiles // ROWS))
        block = round_up(-(-tiles // blocks), ROWS)

        def work(counter: np.ndarray) -> None:
            tile = aligned((POINTS * (self.depth + 16),))
            tile.fill(0)
            inputs, steps = aligned((POINTS * (block * self.depth + 32),), self.dtype), aligned((POINTS * block,))
            own = _Scratch(tile, inputs, steps, aligned((block * _TILE_PITCH,)))
            _convolve(source, window, self.panels, target, own, counter, blocks)

        share(blocks, work)


@helper
def _forward(x: Any, at: int, step: int) -> None:
    """The input transform of eight vectors, in place."""
    d0, d1, d2, d3 = load(x, at), load(x, at + step), load(x, at + 2 * step), load(x, at + 3 * step)
    d4, d5, d6, d7 = load(x, at + 4 * step), load(x, at + 5 * step), load(x, at + 6 * step), load(x, at + 7 * step)
    store(x, at, d0 - d6 + (d4 - d2) * 5.25)
    even, odd = d2 + d6 - d4 * 4.25, d1 + d5 - d3 * 4.25
    store(x, at + step, even + odd)
    store(x, at + 2 * step, even - odd)
    even, odd = d6 + d2 * 0.25 - d4 * 1.25, d1 * 0.5 - d3 * 2.5 + d5 * 2.0
    store(x, at + 3 * step, even + odd)
    store(x, at + 4 * step, even - odd)
    even, odd = d6 + d2 * 4.0 - d4 * 5.0, d1 * 2.0 - d3 * 2.5 + d5 * 0.5
    store(x, at + 5 * step, even + odd)
    store(x, at + 6 * step, even - odd)
    store(x, at + 7 * step, d7 - d1 + (d3 - d5) * 5.25)


@helper
def _backward(x: Any, at: int, step: int) -> None:
    """The output transform of eight vectors, in the place of the first six."""
    m0, m1, m2, m3 = load(x, at), load(x, at + step), load(x, at + 2 * step), load(x, at + 3 * step)
    m4, m5, m6, m7 = load(x, at + 4 * step), load(x, at + 5 * step), load(x, at + 6 * step), load(x, at + 7 * step)
    one, two, half = m1 + m2, m3 + m4, m5 + m6
    store(x, at, m0 + one + two + half * 32.0)
    store(x, at + 2 * step, one + two * 4.0 + half * 8.0)
    store(x, at + 4 * step, one + two * 16.0 + half * 2.0)
    one, two, half = m1 - m2, m3 - m4, m5 - m6
    store(x, at + step, one + two * 2.0 + half * 16.0)
    store(x, at + 3 * step, one + two * 8.0 + half * 4.0)
    store(x, at + 5 * step, m7 + one + two * 32.0 + half)


@helper
def _transform_tile(own: _Scratch, slot: int, source: Source, window: Window, following: Any) -> None:
    pitch, block = len(own.tile) // POINTS, len(own.steps) // POINTS
    depth = pitch - 16
    for c in range(0, depth, LANES):
        fetch_source(source, window, following, (SIDE, TILE), c // LANES, depth // LANES)
        for line in range(SIDE):
            _forward(own.tile, line * SIDE * pitch + c, pitch)
        for line in range(SIDE):
            _forward(own.tile, line * pitch + c, SIDE * pitch)
    for point in range(POINTS):
        at = point * (len(own.inputs) // POINTS) + slot // ROWS * ROWS * depth + slot % ROWS * LANES
        own.steps[point * block + slot] = quantise(own.tile[point * pitch :], 1, depth, _LENGTH, own.inputs[at:], ROWS)


@helper
def _restore_tile(products: Any, at: int) -> None:
    for c in range(at, at + STRIP, LANES):
        for line in range(SIDE):
            _backward(products, c + line * STRIP, SIDE * STRIP)
        for line in range(TILE):
            _backward(products, c + line * SIDE * STRIP, STRIP)


@inlined
def _fetch_outputs(y: Any, n: int, top: int, left: int, channel: int) -> None:
    _, height, width, channels = y.shape
    for row in range(TILE):
        for column in range(TILE):
            for c in range(0, STRIP, LINE):
                fetch(y, ((n * height + top + row) * width + left + column) * channels + channel + c)


@helper
def _multiply(own: _Scratch, weights: Panels, channel: int, groups: int) -> None:
    depth, block = len(own.tile) // POINTS - 16, len(own.steps) // POINTS
    arrays, pace = (own.inputs, own.steps, weights.values, weights.steps, own.products), (STRIP + groups - 1) // groups
    for point in range(POINTS):
        column, inputs = channel * POINTS + point * STRIP, point * (len(own.inputs) // POINTS)
        for group in range(groups):
            row = group * ROWS
            at = inputs + row * depth, point * block + row, column * depth, column, row * _TILE_PITCH + point * STRIP
            multiply_packed(arrays, at, (depth, _TILE_PITCH, (STRIP + group * pace) * depth, pace))


@kernel
def _convolve(
    source: Source, window: Window, weights: Panels, target: Target, own: _Scratch, counter: Any, blocks: int
) -> None:
    count, height, width, channels = target.y.shape
    across, pitch = (width + TILE - 1) // TILE, len(own.tile) // POINTS
    tiles = (height + TILE - 1) // TILE * across
    groups = (count * tiles + ROWS - 1) // ROWS
    for task in claims(counter, blocks):
        first, last = task * groups // blocks * ROWS, min((task + 1) * groups // blocks * ROWS, count * tiles)
        for index in range(first, last):
            n, tile = divmod(index, tiles)
            top, left = tile // across * TILE, tile % across * TILE
            stage(source, window, (n, top, left), (SIDE, SIDE), own.tile, pitch)
            _transform_tile(own, index - first, source, window, (n, top, left + SIDE))
        for channel in range(0, channels, STRIP):
            _multiply(own, weights, channel, (last - first + ROWS - 1) // ROWS)
            for index in range(first, last):
                n, tile = divmod(index, tiles)
                top, left, products = tile // across * TILE, tile % across * TILE, (index - first) * _TILE_PITCH
                _fetch_outputs(target.y, n, top, left + TILE, channel)
                _restore_tile(own.products, products)
                size = min(TILE, height - top), min(TILE, width - left), STRIP
                emit(
                    own.products[products:], (SIDE * STRIP, STRIP), size, target, (n, top, left, channel), (1, 1), tile
                )
