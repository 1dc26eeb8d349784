"""A layer's convolution, prepared for a device and a number type. Tensors are NHWC, and biases are left out."""

from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor
from torch.nn import functional as F

from cyca.nets.ops import Layer

BLOCK = 4
Convolve = Callable[[Tensor], Tensor]


def works_in_blocks(layer: Layer) -> bool:
    """Three outputs leave the vector units idle. Computing 4x4 pixels at once makes them 48."""
    return layer.kernel == 7 and layer.outputs <= 3


def floating_convolution(layer: Layer, device: torch.device, dtype: torch.dtype) -> Convolve:
    weight = layer.weight.detach()
    if works_in_blocks(layer):
        offsets = [(y, x) for y in range(BLOCK) for x in range(BLOCK)]
        weight = torch.cat([F.pad(weight, (x, BLOCK - 1 - x, y, BLOCK - 1 - y)) for y, x in offsets])
    weight = weight.to(device, dtype, memory_format=torch.channels_last)

    def plainly(x: Tensor) -> Tensor:
        return layer.convolve(x.permute(0, 3, 1, 2), weight).permute(0, 2, 3, 1).contiguous()

    def in_blocks(x: Tensor) -> Tensor:
        y = F.conv2d(x.permute(0, 3, 1, 2), weight, stride=BLOCK).permute(0, 2, 3, 1)
        count, height, width, _ = y.shape
        y = y.reshape(count, height, width, BLOCK, -1).transpose(2, 3)
        return y.reshape(count, height * BLOCK, width * BLOCK, -1)

    return in_blocks if works_in_blocks(layer) else plainly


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
