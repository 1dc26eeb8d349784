"""The matrix product under every compiled convolution, in float32 or in 16-bit integers.

x86 multiplies 16-bit integers twice as fast as floats, and they keep about four more bits than bfloat16. Both sides
are scaled by their lengths, so by the Cauchy-Schwarz inequality no 32-bit sum can overflow.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils, types
from torch import Tensor
from torch.nn import functional as F

from cyca.models.compiled.launch import aligned, helper
from cyca.models.compiled.vectors import (
    FLOATS,
    HAS_AVX2,
    INT32,
    INTEGERS,
    LANES,
    broadcast,
    call,
    intrinsic,
    load,
    pointer,
    prefetch,
    read,
    store,
    total,
    write,
    zeros,
)

# The sums that are held in registers: 24 of AVX-512's 32, 12 of AVX2's 16, or 24 of Arm's 32 half-size ones.
ROWS, STRIP = (12 if LANES == 16 else 6), 2 * LANES
LARGEST = 32_767
LARGEST_SUM = 0.94 * 2**31  # the rest is for what rounding adds to the lengths
INPUTS_AHEAD = 3072  # bytes: asked for this early, they arrive from the last cache in time
_INT64, _PAIRS = ir.IntType(64), ir.VectorType(ir.IntType(16), 2 * LANES)
_MULTIPLY_PAIRS = "llvm.x86.avx512.pmaddw.d.512" if LANES == 16 else "llvm.x86.avx2.pmadd.wd"


class Panels(NamedTuple):
    """Strips of weights, each as `multiply` reads it, and the step of each of their columns."""

    values: np.ndarray
    steps: np.ndarray

    @staticmethod
    def joined(parts: Iterable[tuple[Tensor, Tensor]], size: int) -> Panels:
        """From what `panels` gives, `size` values in all. A part at a time stays in the cache."""
        steps: list[Tensor] = []
        at = 0
        for values, step in parts:
            if not at:
                whole = aligned((size,), values.dtype)
            whole[at : at + len(values)] = values.numpy()
            at, steps = at + len(values), [*steps, step]
        return Panels(whole, torch.cat(steps).numpy())


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def input_length(spans: int) -> float:
    """The length to which `quantise` scales a span, if a row has so many. The weights get as many bits."""
    return min(math.sqrt(LARGEST_SUM / math.sqrt(spans)), float(LARGEST))  # an int would be compiled for anew


def in_strips(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """[..., outputs, even depth] as [..., strips, words, STRIP, values in a 32-bit word]."""
    padded = F.pad(weight, (0, 0, 0, -weight.shape[-2] % STRIP))
    return padded.unflatten(-1, (-1, 4 // dtype.itemsize)).unflatten(-3, (-1, STRIP)).transpose(-3, -2).contiguous()


def panels(strips: Tensor, dtype: torch.dtype, spans: int) -> tuple[Tensor, Tensor]:
    """The values and steps of weights that are `in_strips`."""
    if dtype == torch.float32:
        return strips.flatten(), torch.ones(strips.numel() // strips.shape[-3])
    wide, longest = strips.flatten(-2), LARGEST_SUM / input_length(spans) / math.sqrt(spans)
    squares = wide.square()
    lengths, peaks = squares.sum(-2).unflatten(-1, (-1, 2)).sum(-1), squares.amax(-2).unflatten(-1, (-1, 2)).amax(-1)
    steps = torch.maximum(lengths.sqrt_() / longest, peaks.sqrt_() / LARGEST).clamp_(min=1e-30)
    return wide.mul(steps.reciprocal().repeat_interleave(2, -1).unsqueeze(-2)).round_().to(
        dtype
    ).flatten(), steps.flatten()


@helper
def quantise(x: Any, spans: int, span: int, length: float, out: Any, spread: int) -> np.float32:
    """Copy spans of floats into the products' type, a vector in every `spread`. Returns the step that they share."""
    step = np.float32(1)
    if out.itemsize == 2:
        longest = np.float32(1e-30)
        for start in range(0, spans * span, span):
            squares = zeros()
            for index in range(start, start + span, LANES):
                squares = squares + load(x, index) * load(x, index)
            longest = max(longest, total(squares))
        step = math.sqrt(longest) / np.float32(length)
    stretch = np.float32(1) / step
    for index in range(0, spans * span, LANES):
        store(out, index * spread, load(x, index) * stretch)
    return step


def _multiply_pairs(builder: Any, left: Any, right: Any) -> Any:
    """The products of 16-bit integers, with neighbours added."""
    if HAS_AVX2:
        return call(builder, _MULTIPLY_PAIRS, INTEGERS, left, right)
    products = builder.mul(*(builder.sext(side, ir.VectorType(INT32, 2 * LANES)) for side in (left, right)))
    halves = (INTEGERS(list(range(first, 2 * LANES, 2))) for first in range(2))
    return builder.add(*(builder.shuffle_vector(products, products, half) for half in halves))


class _Sums:
    """Writes the code for ROWS by STRIP sums, which stay in registers."""

    def __init__(self, builder: Any, floating: bool) -> None:
        self.builder, self.floating = builder, floating
        zero = (FLOATS if floating else INTEGERS)(None)
        self.held = [[cgutils.alloca_once_value(builder, zero) for _ in range(2)] for _ in range(ROWS)]

    def add(self, rows: list[Any], panel: Any, at: Any) -> None:
        """One word of each row, times the panel's line for the depth `at`."""
        builder, kind = self.builder, FLOATS if self.floating else _PAIRS
        line = builder.bitcast(builder.gep(panel, [builder.mul(at, _INT64(STRIP))]), kind.as_pointer())
        weights = [read(builder, builder.gep(line, [_INT64(half)]), kind) for half in range(2)]
        for row, pair in zip(rows, self.held, strict=True):
            word = builder.bitcast(
                broadcast(builder, read(builder, row, kind.element if self.floating else INT32)), kind
            )
            for weight, held in zip(weights, pair, strict=True):
                if self.floating:
                    value = call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, word, weight, builder.load(held))
                else:
                    value = builder.add(builder.load(held), _multiply_pairs(builder, word, weight))
                builder.store(value, held)

    def finish(self, row_steps: Any, column_steps: Any, out: Any, pitch: Any) -> None:
        builder = self.builder
        steps = [read(builder, builder.gep(column_steps, [_INT64(half * LANES)]), FLOATS) for half in range(2)]
        for row, pair in enumerate(self.held):
            step = broadcast(builder, builder.load(builder.gep(row_steps, [_INT64(row)])))
            for half, held in enumerate(pair):
                value, at = builder.load(held), builder.add(builder.mul(pitch, _INT64(row)), _INT64(half * LANES))
                if not self.floating:
                    value = builder.fmul(builder.sitofp(value, FLOATS), builder.fmul(step, steps[half]))
                write(builder, builder.gep(out, [at]), value)


def _pointers(context: Any, builder: Any, kinds: Any, arrays: Any, places: Any) -> list[Any]:
    values, offsets = (cgutils.unpack_tuple(builder, one) for one in (arrays, places))
    return [pointer(context, builder, *one) for one in zip(kinds, values, offsets, strict=True)]


@intrinsic
def multiply_packed(typing: Any, arrays: Any, places: Any, sizes: Any) -> Any:
    """ROWS rows, laid out as [depth / LANES, ROWS, LANES], times one strip of weights.

    `arrays` are the inputs and their steps, the panels' values and steps, and the output. Each is read from its one
    of `places`. `sizes` are the depth, the output's pitch, and where and how fast to fetch later weights meanwhile.
    """
    size = arrays[0].dtype.bitwidth // 8

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        x, row_steps, panel, column_steps, out = _pointers(context, builder, arrays, *arguments[:2])
        (depth, pitch, later, pace), sums = cgutils.unpack_tuple(builder, arguments[2]), _Sums(builder, size == 4)
        with cgutils.for_range_slice(builder, _INT64(0), depth, _INT64(LANES)) as (first, _):
            rows = builder.gep(x, [builder.mul(first, _INT64(ROWS))])
            for line in range(0, ROWS * LANES * size, 64):
                prefetch(builder, rows, line + INPUTS_AHEAD)
            for index in range(0, LANES, 4 // size):
                at = builder.add(first, _INT64(index))
                prefetch(builder, builder.gep(panel, [builder.add(later, builder.mul(at, pace))]), 0, 2)
                sums.add([builder.gep(rows, [_INT64(row * LANES + index)]) for row in range(ROWS)], panel, at)
        sums.finish(row_steps, column_steps, out, pitch)

    return types.void(arrays, places, sizes), generate


@intrinsic
def multiply_gathered(typing: Any, arrays: Any, places: Any, sizes: Any) -> Any:
    """The same for rows that lie anywhere, in several runs each. A last array says where they start.

    `sizes` are the runs in a row, their pitch and length, and the output's pitch.
    """
    size = arrays[0].dtype.bitwidth // 8

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        x, row_steps, panel, column_steps, out, starts = _pointers(context, builder, arrays, *arguments[:2])
        (runs, run_pitch, run, pitch), sums = cgutils.unpack_tuple(builder, arguments[2]), _Sums(builder, size == 4)
        rows = [builder.gep(x, [builder.load(builder.gep(starts, [_INT64(row)]))]) for row in range(ROWS)]
        with (
            cgutils.for_range(builder, runs) as outer,
            cgutils.for_range_slice(builder, _INT64(0), run, _INT64(4 // size)) as (index, _),
        ):
            along, at = (builder.add(builder.mul(outer.index, length), index) for length in (run_pitch, run))
            sums.add([builder.gep(row, [along]) for row in rows], panel, at)
        sums.finish(row_steps, column_steps, out, pitch)

    return types.void(arrays, places, sizes), generate
