"""PyTorch's own convolutions, on any device."""

import torch
from torch import Tensor

from cyca.models.ops import BLOCK, Layer, in_blocks
from cyca.translation.runtime.features import Features, Rows, doubling
from cyca.translation.runtime.routes import Route


class Floating:
    def __init__(self, layer: Layer, route: Route) -> None:
        self.layer, self.route = layer, route
        weight = layer.block_weight() if layer.works_in_blocks else layer.weight
        self.weight = weight.detach().to(route.device, route.dtype, memory_format=torch.channels_last)

    @staticmethod
    def supports(layer: Layer, route: Route) -> bool:
        return True

    def __call__(self, *parts: Features) -> Features:
        layer = self.layer

        def convolve(start: int, stop: int) -> Tensor:
            x = self.route.gather(parts, (start, stop), layer.padding if layer.reflect else 0).permute(0, 3, 1, 2)
            if layer.works_in_blocks:
                return in_blocks(x, self.weight)
            return layer.convolve(x, self.weight).permute(0, 2, 3, 1).contiguous()

        rows = banded(convolve, parts[0].shape[1], layer)
        return Features(layer.output_shape(parts[0].shape), rows, gain=parts[0].gain)


def banded(convolve: Rows, height: int, layer: Layer) -> Rows:
    """Convolve a slightly larger band as if it were the image, and drop the rows that saw its false edges."""
    if layer.transposed:
        return doubling(convolve, height)
    step = BLOCK if layer.works_in_blocks else layer.stride

    def rows(start: int, stop: int) -> Tensor:
        first = max((start * layer.stride - layer.padding) // step * step, 0)
        last = min(-((-stop * layer.stride - layer.padding) // step) * step, height)
        offset = first // layer.stride
        return convolve(first, last)[:, start - offset : stop - offset]

    return rows
