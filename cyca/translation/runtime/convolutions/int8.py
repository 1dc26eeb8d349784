"""oneDNN's 8-bit convolutions, for the residual blocks."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from cyca.models.ops import Layer
from cyca.translation.runtime.convolutions.floating import banded
from cyca.translation.runtime.features import Features
from cyca.translation.runtime.routes import Route

# Normalised features have rare, large peaks, so a step for each channel saves much noise. But its weights take a fixed
# time to prepare, so the noise that is saved must be this many pixels over the map's area, or at most this factor.
PIXELS_FOR_OWN_STEPS, SAVING_FOR_OWN_STEPS = 80_000, 16


class Int8:
    """Bytes in, floats out, through oneDNN: the convolution of `(byte - zeros) * steps`.

    oneDNN cannot apply a step or a zero to each channel, so steps are folded into the weights and zeros into a bias.
    """

    def __init__(self, layer: Layer, route: Route) -> None:
        self.layer, self.route = layer, route
        self.weight = layer.weight.detach().permute(0, 2, 3, 1).contiguous()
        self.largest = self.weight.abs().amax((1, 2))
        self.geometry = [layer.stride] * 2, [0, 0], [1, 1], 1
        self.no_zero_points = torch.zeros(layer.outputs, dtype=torch.int64)
        self.for_unit_steps = self._pack(torch.ones(layer.inputs), True)

    @staticmethod
    def supports(layer: Layer, route: Route) -> bool:
        """The residual blocks are most of the work. The layers around them lose too much in 8 bits."""
        residual = layer.reflect and layer.groups == 1 and min(layer.inputs, layer.outputs) >= 32
        return route.precision == "int8" and residual

    def __call__(self, *parts: Features) -> Features:
        """One image is stretched over the byte range, which may leave a gain on the output."""
        (x,), layer = parts, self.layer
        assert x.shape[0] == 1, "each image needs its own range"
        low, high = _bounds(x)
        if 0 < x.slope < 1:  # a leaky ReLU must be applied before the zero is moved
            x = Features(x.shape, functools.partial(self._values, x))
        steps = (high - low).clamp_(min=1e-6) / 255
        widest, needed = steps.amax(1, keepdim=True), PIXELS_FOR_OWN_STEPS / (x.shape[1] * x.shape[2])
        own_steps = bool(widest**2 / steps.square().mean() > min(needed, SAVING_FOR_OWN_STEPS))
        stretch = 1 / (steps if own_steps else widest)
        zeros = -low * stretch
        affine = x.affine_or_identity(self.route.device) * stretch[:, None]
        affine[:, 1] += zeros
        convolution = self._prepare(steps[0] if own_steps else None, zeros[0] if x.slope else None)

        def convolve(start: int, stop: int) -> Tensor:
            return convolution(
                self.route.gather([replace(x, affine=affine)], (start, stop), layer.padding, torch.uint8)
            )

        rows = banded(convolve, x.shape[1], layer)
        return Features(layer.output_shape(x.shape), rows, gain=1.0 if own_steps else stretch)

    def _values(self, x: Features, start: int, stop: int) -> Tensor:
        return self.route.values(x, (start, stop))

    def _pack(self, steps: Tensor, with_sums: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        scales = (self.largest * steps).amax(1).clamp_(min=1e-20) / 127
        affine = torch.zeros(len(scales), 2, len(steps))
        torch.div(steps, scales[:, None], out=affine[:, 0])
        weight = torch.empty_like(self.weight, dtype=torch.int8)
        self.route.kernels.activate(self.weight, affine, 1.0, weight)
        sums = weight.sum((1, 2), dtype=torch.int16) * -scales[:, None] if with_sums else None
        typical_input = [1, len(steps), 64, 64]
        packed = torch.ops.onednn.qconv_prepack(
            weight.permute(0, 3, 1, 2), scales, 1.0, 0, *self.geometry, typical_input
        )
        return packed, scales, sums

    def _prepare(self, steps: Tensor | None, zeros: Tensor | None) -> Callable[[Tensor], Tensor]:
        packed, scales, sums = self.for_unit_steps if steps is None else self._pack(steps, zeros is not None)
        bias = None if sums is None or zeros is None else sums @ zeros
        arguments: tuple = packed, scales, self.no_zero_points, bias, *self.geometry, 1.0, 0, self.route.dtype

        def convolve(x: Tensor) -> Tensor:
            y = torch.ops.onednn.qconv_pointwise(x.permute(0, 3, 1, 2), 1.0, 0, *arguments, "none", [], "")
            return y.permute(0, 2, 3, 1).contiguous()

        return convolve


def _bounds(x: Features) -> tuple[Tensor, Tensor]:
    """[N, C] each: the least and the greatest value of every channel. After a ReLU the least is taken as 0."""
    assert x.moments is not None
    low, high = x.moments[:, :, 2].amin(1), x.moments[:, :, 3].amax(1)
    if x.affine is not None:
        ends = torch.addcmul(x.affine[:, 1], torch.stack([low, high]), x.affine[:, 0])
        low, high = ends.amin(0), ends.amax(0)
    return F.leaky_relu(low, x.slope) if x.slope else torch.zeros_like(low), F.leaky_relu(high, x.slope)
