"""Any dense convolution, as products of weights with windows of a staged patch.

One window gives a cell of outputs. That is one pixel, or the 2x2 that a transposed layer makes of one, or enough pixels
to fill the vectors where there are few channels. Taps that are zero for a whole strip of outputs are skipped.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cyca.models.compiled.convolution import Convolution
from cyca.models.compiled.launch import aligned, claims, helper, kernel, share
from cyca.models.compiled.maps import Source, Target, Window, emit, fetch_part, fetch_source, stage
from cyca.models.compiled.products import (
    ROWS,
    STRIP,
    Panels,
    in_strips,
    input_length,
    multiply_gathered,
    panels,
    quantise,
    round_up,
)
from cyca.models.compiled.vectors import LANES, store, zeros
from cyca.models.ops import Layer

PATCH = 6, 24  # cells: a multiple of ROWS, with little overlap, and small enough for the second cache
FEW_CHANNELS_CELL = 2, 5  # pixels: three channels of each fill 30 of 32 lanes


class _Cells(NamedTuple):
    size: tuple[int, int]  # pixels of output
    stride: tuple[int, int]  # pixels of input between cells
    taps: tuple[int, int]
    depth: int
    length: float  # for `quantise`
    strips: np.ndarray  # for each: the first tap's row and column, the runs, their length, and where its weights start


class _Scratch(NamedTuple):
    patch: np.ndarray
    inputs: np.ndarray  # the same in the products' type
    steps: np.ndarray  # [ROWS]
    starts: np.ndarray  # of each cell's window
    products: np.ndarray  # [cells, strips and a cache line]


class Direct(Convolution):
    def __init__(self, layer: Layer, dtype: torch.dtype) -> None:
        super().__init__(layer, dtype)
        weight, stride = _cell_weight(layer)
        rows, columns, _, high, wide, depth = weight.shape
        span = round_up(depth, LANES)
        spans = high * (wide if span == depth else -(-wide * depth // span) + 1)  # that one window can touch
        strips, packed, at = [], [], 0
        for strip in weight.flatten(0, 2).split(STRIP):
            top, left, taps = _trimmed(strip)
            packed.append(panels(in_strips(taps.flatten(1), dtype), dtype, spans))
            strips.append((top, left, *taps.shape[1:], at))
            at += taps[0].numel() * STRIP
        self.panels = Panels.joined(packed, at)
        self.cells = _Cells((rows, columns), stride, (high, wide), depth, input_length(spans), np.array(strips))

    @staticmethod
    def supports(layer: Layer) -> bool:
        return layer.groups == 1

    def _patches(self, height: int, width: int) -> tuple[tuple[int, int], int]:
        """Their size in cells, and how many an image has. A low map gets wide ones."""
        down, across = -(-height // self.cells.size[0]), -(-width // self.cells.size[1])
        rows = min(PATCH[0], down)
        columns = min(PATCH[0] // rows * PATCH[1], across)
        return (rows, columns), -(-down // rows) * -(-across // columns)

    def pieces(self, height: int, width: int) -> int:
        return self._patches(height, width)[1] * self.cells.size[0] * self.cells.size[1]

    def run(self, source: Source, window: Window, target: Target) -> None:
        cells, (patch, patches) = self.cells, self._patches(*target.y.shape[1:3])
        high, wide = ((patch[axis] - 1) * cells.stride[axis] + cells.taps[axis] for axis in range(2))
        size, most = high * wide * cells.depth + 2 * round_up(cells.depth, LANES), round_up(patch[0] * patch[1], ROWS)

        def work(counter: np.ndarray) -> None:
            staged = aligned((size,))
            inputs = staged if self.dtype == torch.float32 else aligned((size,), self.dtype)
            products = aligned((most * (len(cells.strips) * STRIP + 16),))
            own = _Scratch(staged, inputs, np.empty(ROWS, np.float32), np.empty(most, np.int64), products)
            _convolve(source, window, cells, self.panels, target, own, patch, counter)

        share(len(target.y) * patches, work)


def _cell_weight(layer: Layer) -> tuple[Tensor, tuple[int, int]]:
    """[rows of a cell, its columns, outputs, rows of taps, their columns, inputs], and the stride between cells."""
    weight = layer.weight.detach()
    if layer.transposed:  # each pixel of a cell sees every other tap, backwards
        taps = F.pad(weight.permute(1, 2, 3, 0).flip(1, 2), (0, 0, *[1 - layer.kernel % 2, 1] * 2))
        return taps.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).flip(2, 4).permute(2, 4, 0, 1, 3, 5), (1, 1)
    cell = FEW_CHANNELS_CELL if layer.works_in_blocks else (1, 1)
    weight = layer.block_weight(*cell).detach().permute(0, 2, 3, 1).unflatten(0, (*cell, -1))
    return weight, (cell[0] * layer.stride, cell[1] * layer.stride)


def _trimmed(strip: Tensor) -> tuple[int, int, Tensor]:
    """The first row and column of taps that matter, and [outputs, runs, even length] from there."""
    used = strip.abs().amax((0, 3)).numpy() > 0
    ys, xs = np.nonzero(used) if used.any() else ([0], [0])
    taps = strip[:, min(ys) : max(ys) + 1, min(xs) : max(xs) + 1].flatten(2)
    return int(min(ys)), int(min(xs)), F.pad(taps, (0, taps.shape[2] % 2))


@helper
def _multiply(cells: _Cells, weights: Panels, own: _Scratch, size: Any, wide: int, reads: Any, writes: Any) -> None:
    count, pitch = size[0] * size[1], len(own.products) // len(own.starts)
    for cell in range(len(own.starts)):
        row, column = divmod(min(cell, count - 1), size[1])
        own.starts[cell] = (row * cells.stride[0] * wide + column * cells.stride[1]) * cells.depth
    groups = (count + ROWS - 1) // ROWS
    arrays = own.inputs, own.steps, weights.values, weights.steps, own.products, own.starts
    for index in range(len(cells.strips)):
        strip, channel = cells.strips[index], index * STRIP
        for row in range(0, count, ROWS):
            at = (strip[0] * wide + strip[1]) * cells.depth, 0, strip[4], channel, row * pitch + channel, row
            share, shares = index * groups + row // ROWS, len(cells.strips) * groups
            fetch_source(*reads, share, shares)
            fetch_part(*writes, share, shares)
            multiply_gathered(arrays, at, (strip[2], wide * cells.depth, strip[3], pitch))


@helper
def _emit_cells(cells: _Cells, own: _Scratch, size: Any, target: Target, corner: Any, patch: int) -> None:
    (_, height, width, channels), (high, wide) = target.y.shape, cells.size
    pitch = len(own.products) // len(own.starts)
    for phase in range(high * wide):
        top, left = corner[1] * high + phase // wide, corner[2] * wide + phase % wide
        inside = min(size[0], (height - top + high - 1) // high), min(size[1], (width - left + wide - 1) // wide)
        place, piece = (corner[0], top, left, 0), patch * high * wide + phase
        emit(
            own.products[phase * channels :],
            (size[1] * pitch, pitch),
            (*inside, channels),
            target,
            place,
            cells.size,
            piece,
        )


@kernel
def _convolve(
    source: Source,
    window: Window,
    cells: _Cells,
    weights: Panels,
    target: Target,
    own: _Scratch,
    patch: Any,
    counter: Any,
) -> None:
    count, height, width, _ = target.y.shape
    down, across = -(-height // cells.size[0]), -(-width // cells.size[1])
    in_row, span = -(-across // patch[1]), -(-cells.depth // LANES) * LANES
    patches = -(-down // patch[0]) * in_row
    for task in claims(counter, count * patches):
        n, index = divmod(task, patches)
        top, left = index // in_row * patch[0], index % in_row * patch[1]
        size = min(patch[0], down - top), min(patch[1], across - left)
        high, wide = (size[0] - 1) * cells.stride[0] + cells.taps[0], (size[1] - 1) * cells.stride[1] + cells.taps[1]
        stage(source, window, (n, top * cells.stride[0], left * cells.stride[1]), (high, wide), own.patch, cells.depth)
        for at in range(0, span, LANES):  # the last span and the last run reach past the end
            store(own.patch, high * wide * cells.depth + at, zeros())
        step = np.float32(1)
        if own.inputs.itemsize == 2:
            step = quantise(own.patch, -(-high * wide * cells.depth // span), span, cells.length, own.inputs, 1)
        for row in range(ROWS):
            own.steps[row] = step
        reads = source, window, (n, top * cells.stride[0], (left + size[1]) * cells.stride[1]), (high, wide)
        writes = (
            target.y,
            (n, top * cells.size[0], left * cells.size[1]),
            (size[0] * cells.size[0], size[1] * cells.size[1]),
        )
        _multiply(cells, weights, own, size, wide, reads, writes)
        _emit_cells(cells, own, size, target, (n, top, left), index)
