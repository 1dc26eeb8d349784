"""What the compiled forms of a convolution have in common."""

import numpy as np
import torch
from torch import Tensor

from cyca.models.compiled.launch import aligned
from cyca.models.compiled.maps import NO_MAP, Source, Target, Window, merge
from cyca.models.compiled.products import round_up
from cyca.models.compiled.vectors import LANES
from cyca.models.ops import Layer


class Convolution:
    """A layer's padding and convolution, with products in `dtype`. Maps are float32 whatever that is."""

    def __init__(self, layer: Layer, dtype: torch.dtype) -> None:
        self.layer, self.dtype = layer, dtype
        self.bias = np.zeros(round_up(layer.outputs, LANES), np.float32)  # none, unless the caller writes it here

    @staticmethod
    def supports(layer: Layer) -> bool:
        raise NotImplementedError

    def pieces(self, height: int, width: int) -> int:
        """In how many pieces an image's output is measured."""
        raise NotImplementedError

    def run(self, source: Source, window: Window, target: Target) -> None:
        raise NotImplementedError

    def __call__(self, source: Source, start: int, stop: int, measure: bool = False) -> tuple[Tensor, Tensor]:
        """Rows of the output, and if asked, [N, 2, C]: their mean and variance. A transposed layer's start is even."""
        layer, count = self.layer, len(source.first.x)
        y = aligned((count, stop - start, layer.output_side(source.width), layer.outputs))
        pieces = aligned((count, self.pieces(*y.shape[1:3]), 3, len(self.bias))) if measure else NO_MAP
        window = Window(layer.inputs_for(start, stop)[0], layer.inputs_for(0, 1)[0], layer.reflect)
        self.run(source, window, Target(y, self.bias, pieces))
        moments = np.zeros((count * measure, 2, layer.outputs), np.float32)
        if measure:
            merge(pieces, moments)
        return torch.from_numpy(y), torch.from_numpy(moments)
