"""A layer's convolution, prepared for a device and a number type. Tensors are NHWC, and biases are left out."""

from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from cyca.models.ops import Layer, in_blocks

Convolve = Callable[[Tensor], Tensor]


def floating_convolution(layer: Layer, device: torch.device, dtype: torch.dtype) -> Convolve:
    weight = layer.block_weight() if layer.works_in_blocks else layer.weight
    weight = weight.detach().to(device, dtype, memory_format=torch.channels_last)
    if layer.works_in_blocks:
        return lambda x: in_blocks(x.permute(0, 3, 1, 2), weight)
    return lambda x: layer.convolve(x.permute(0, 3, 1, 2), weight).permute(0, 2, 3, 1).contiguous()


class Int8Convolution:
    """Bytes in, floats out, through oneDNN: the convolution of `(byte - zeros) * steps`.

    oneDNN cannot apply a step or a zero to each channel, so steps are folded into the weights and zeros into a bias.
    """

    def __init__(self, layer: Layer, dtype: torch.dtype, kernels: ModuleType) -> None:
        self.dtype, self.kernels = dtype, kernels
        self.weight = layer.weight.detach().permute(0, 2, 3, 1).contiguous()
        self.largest = self.weight.abs().amax((1, 2))
        self.geometry = [layer.stride] * 2, [0, 0], [1, 1], 1
        self.no_zero_points = torch.zeros(layer.outputs, dtype=torch.int64)
        self.for_unit_steps = self._pack(torch.ones(layer.inputs), True)

    def _pack(self, steps: Tensor, with_sums: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        scales = (self.largest * steps).amax(1).clamp_(min=1e-20) / 127
        affine = torch.zeros(len(scales), 2, len(steps))
        torch.div(steps, scales[:, None], out=affine[:, 0])
        weight = torch.empty_like(self.weight, dtype=torch.int8)
        self.kernels.activate(self.weight, affine, 1.0, weight)
        sums = weight.sum((1, 2), dtype=torch.int16) * -scales[:, None] if with_sums else None
        typical_input = [1, len(steps), 64, 64]
        packed = torch.ops.onednn.qconv_prepack(
            weight.permute(0, 3, 1, 2), scales, 1.0, 0, *self.geometry, typical_input
        )
        return packed, scales, sums

    def prepare(self, steps: Tensor | None, zeros: Tensor | None) -> Convolve:
        packed, scales, sums = self.for_unit_steps if steps is None else self._pack(steps, zeros is not None)
        bias = None if sums is None or zeros is None else sums @ zeros
        arguments: tuple = packed, scales, self.no_zero_points, bias, *self.geometry, 1.0, 0, self.dtype, "none", [], ""

        def convolve(x: Tensor) -> Tensor:
            y = torch.ops.onednn.qconv_pointwise(x.permute(0, 3, 1, 2), 1.0, 0, *arguments)
            return y.permute(0, 2, 3, 1).contiguous()

        return convolve
