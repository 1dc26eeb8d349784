"""Convolutions that keep channels apart, such as CUT's blur."""

from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from cyca.models.compiled.convolution import Convolution
from cyca.models.compiled.launch import aligned, claims, kernel, share
from cyca.models.compiled.maps import Source, Target, Window, emit, stage
from cyca.models.compiled.vectors import LANES, load, store, zeros
from cyca.models.ops import Layer

PATCH = 8  # pixels of output a side: the inputs stay in the second cache


class Depthwise(Convolution):
    """Memory sets its speed, so its products are always float32."""

    def __init__(self, layer: Layer, dtype: torch.dtype) -> None:
        super().__init__(layer, dtype)
        weight = layer.weight.detach()[:, 0].permute(1, 2, 0)
        self.weight = F.pad(weight, (0, len(self.bias) - layer.outputs)).contiguous().numpy()

    @staticmethod
    def supports(layer: Layer) -> bool:
        return layer.groups == layer.inputs == layer.outputs and not layer.transposed

    def pieces(self, height: int, width: int) -> int:
        return -(-height // PATCH) * -(-width // PATCH)

    def run(self, source: Source, window: Window, target: Target) -> None:
        stride, (taps, _, pitch) = self.layer.stride, self.weight.shape

        def work(counter: np.ndarray) -> None:
            own = aligned((((PATCH - 1) * stride + taps) ** 2 * pitch,)), aligned((PATCH * PATCH * pitch,))
            own[0].fill(0)
            _convolve(source, window, self.weight, stride, target, own, counter)

        share(len(target.y) * self.pieces(*target.y.shape[1:3]), work)


@kernel
def _convolve(source: Source, window: Window, weight: Any, stride: int, target: Target, own: Any, counter: Any) -> None:
    (count, height, width, _), (taps, _, pitch), (patch, sums) = target.y.shape, weight.shape, own
    across = -(-width // PATCH)
    patches = -(-height // PATCH) * across
    for task in claims(counter, count * patches):
        n, index = divmod(task, patches)
        top, left = index // across * PATCH, index % across * PATCH
        rows, columns = min(PATCH, height - top), min(PATCH, width - left)
        wide = (columns - 1) * stride + taps
        stage(source, window, (n, top * stride, left * stride), ((rows - 1) * stride + taps, wide), patch, pitch)
        for pixel in range(rows * columns):
            first = (pixel // columns * wide + pixel % columns) * stride
            for c in range(0, pitch, LANES):
                value = zeros()
                for y in range(taps):
                    for x in range(taps):
                        tap = load(weight, (y * taps + x) * pitch + c)
                        value = value + load(patch, (first + y * wide + x) * pitch + c) * tap
                store(sums, pixel * pitch + c, value)
        emit(sums, (columns * pitch, pitch), (rows, columns, pitch), target, (n, top, left, 0), (1, 1), index)
