"""Fast `Ops` for inference.

A norm and a ReLU are not applied where they occur. They ride along with the convolution's raw output, and the next
layer applies them, pads and converts in a single pass. Every operation is stated for a band of rows, so that `tiled`
only has to decide which bands to compute and keep.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cyca.models.generators import Generator
from cyca.models.ops import BLOCK, DETAIL_REACH, EPSILON, Layer, PlainOps
from cyca.translation.runtime.convolutions import Convolve, Int8Convolution, floating_convolution
from cyca.translation.runtime.kernels import kernels_for

Rows = Callable[[int, int], Tensor]


@dataclass(frozen=True)
class Features:
    """An NHWC map whose values are `leaky_relu(rows * scale + shift, slope)`."""

    shape: tuple[int, int, int, int]
    rows: Rows
    affine: Tensor | None = None  # [N, 2, C]: scale and shift
    slope: float = 1.0
    moments: Tensor | None = None  # of `rows`, as the kernels give them
    gain: float = 1.0  # how much too large the values are; only a network's input has one

    def bounds(self) -> tuple[Tensor, Tensor]:
        """[N, C] each: the least and the greatest value of every channel. After a ReLU the least is taken as 0."""
        assert self.moments is not None and self.slope in (0, 1)
        low, high = self.moments[:, :, 2].amin(1), self.moments[:, :, 3].amax(1)
        if self.affine is not None:
            ends = torch.addcmul(self.affine[:, 1], torch.stack([low, high]), self.affine[:, 0])
            low, high = ends.amin(0), ends.amax(0)
        return (low, high) if self.slope else (torch.zeros_like(low), high.relu())


class FusedOps:
    def __init__(self, generator: Generator, device: torch.device, dtype: torch.dtype, int8: bool = False) -> None:
        self.device, self.dtype, self.int8 = device, dtype, int8 and generator.gains_from_int8
        self.kernels = kernels_for(device)
        self._floating = functools.cache(lambda layer: floating_convolution(layer, device, dtype))
        self._integer = functools.cache(lambda layer: Int8Convolution(layer, dtype, self.kernels))
        self._fixed = {layer: _fixed_affine(layer).to(device) for layer in generator.layers()}
        self._identity = torch.tensor([[[1.0], [0.0]]], device=device)

    def realise(self, lazy: Features, measure: bool) -> Features:
        """Compute a map, and its moments if asked."""
        stored = lazy.rows(0, lazy.shape[1])
        moments = self.kernels.row_moments(stored) if measure else None
        return replace(lazy, rows=lambda start, stop: stored[:, start:stop], moments=moments)

    def conv(self, layer: Layer, *parts: Features) -> Features:
        count, height, width, _ = parts[0].shape
        if self.int8 and _suits_int8(layer):
            stretched, convolution, gain = self._quantised(layer, *parts)
            parts, dtype = (stretched,), torch.uint8
        else:
            convolution, gain, dtype = self._floating(layer), parts[0].gain, self.dtype

        def convolve(start: int, stop: int) -> Tensor:
            return convolution(self._gather(parts, start, stop, layer.padding if layer.reflect else 0, dtype))

        if layer.transposed:
            lazy = Features((count, 2 * height, 2 * width, layer.outputs), _doubling(convolve, height))
        else:
            step = BLOCK if layer.works_in_blocks else layer.stride
            shape = count, height // layer.stride, width // layer.stride, layer.outputs
            lazy = Features(shape, _striding(convolve, height, layer, step))
        raw = self.realise(lazy, layer.uses_image_statistics or (self.int8 and layer.outputs > 3))
        return replace(raw, affine=self._affine(layer, raw, gain))

    def relu(self, x: Features, slope: float = 0.0) -> Features:
        return replace(x, slope=x.slope * slope)

    def add(self, x: Features, y: Features) -> Features:
        def rows(start: int, stop: int) -> Tensor:
            return self._gather([y], start, stop, skip=self._values(x, start, stop))

        return self.realise(Features(x.shape, rows), self.int8)

    def upsample(self, x: Features) -> Features:
        def interpolate(start: int, stop: int) -> Tensor:
            doubled = PlainOps().upsample(self._values(x, start, stop).permute(0, 3, 1, 2))
            return doubled.permute(0, 2, 3, 1).contiguous()

        count, height, width, channels = x.shape
        return self.realise(Features((count, 2 * height, 2 * width, channels), _doubling(interpolate, height)), False)

    def tanh(self, x: Features) -> Features:
        def rows(start: int, stop: int) -> Tensor:
            # The kernels work along channels, and here there are three at most.
            assert x.affine is not None and x.slope == 1
            scale, shift = x.affine.repeat(1, 1, x.shape[2])[:, :, None].unbind(1)
            stored = x.rows(start, stop)
            return stored.flatten(2).float().mul(scale).add_(shift).tanh_().view_as(stored)

        return Features(x.shape, rows)

    def shrink(self, image: Features, factor: int) -> Features:
        def rows(start: int, stop: int) -> Tensor:
            band = image.rows(start * factor, stop * factor).permute(0, 3, 1, 2)
            return PlainOps().shrink(band, factor).permute(0, 2, 3, 1)

        count, height, width, channels = image.shape
        return replace(image, shape=(count, height // factor, width // factor, channels), rows=rows)

    def repaint(self, image: Features, recipes: Features, channels: int) -> Features:
        (count, height, width, _), cells = image.shape, recipes.shape[1]
        factor = height // cells

        def rows(start: int, stop: int) -> Tensor:
            top, bottom = max(start - DETAIL_REACH, 0), min(stop + DETAIL_REACH, height)
            first, last = max((start - factor // 2) // factor, 0), min((stop + factor // 2) // factor + 1, cells)
            coarse = self._gather([recipes], first, last, dtype=torch.float32)
            places = ((torch.arange(start, stop, device=self.device) + 0.5) / factor - 0.5).clamp(0, cells - 1) - first
            x = image.rows(top, bottom).permute(0, 3, 1, 2).contiguous() / image.gain
            return self.kernels.repaint(x, start - top, coarse, places, channels).permute(0, 2, 3, 1)

        return Features((count, height, width, channels), rows)

    def _quantised(self, layer: Layer, x: Features) -> tuple[Features, Convolve, Tensor | float]:
        """One image stretched over the byte range, its convolution, and the gain that this leaves on the output."""
        assert x.shape[0] == 1, "each image needs its own range"
        low, high = x.bounds()
        steps = (high - low).clamp_(min=1e-6) / 255
        widest = steps.amax(1, keepdim=True)
        # Normalised features have rare, large peaks, so a step for each channel saves much noise. But its weights take
        # a fixed time to prepare: the smaller the map, the more must be saved.
        own_steps = bool(widest**2 / steps.square().mean() > min(80_000 / (x.shape[1] * x.shape[2]), 16))
        stretch = 1 / (steps if own_steps else widest)
        zeros = -low * stretch
        affine = self._affine_of(x) * stretch[:, None]
        affine[:, 1] += zeros
        convolve = self._integer(layer).prepare(steps[0] if own_steps else None, zeros[0] if x.slope else None)
        return replace(x, affine=affine), convolve, 1.0 if own_steps else stretch

    def _affine(self, layer: Layer, raw: Features, gain: Tensor | float) -> Tensor:
        """The scale and shift that turn a raw output, which is `gain` times too large, into the layer's output."""
        scale, shift = self._fixed[layer]
        if not layer.uses_image_statistics:
            return torch.stack([part.expand(raw.shape[0], -1) for part in (scale / gain, shift)], 1)
        assert raw.moments is not None
        return self.kernels.standardising_affine(raw.moments, self._fixed[layer], EPSILON * gain**2)

    def _affine_of(self, x: Features) -> Tensor:
        return self._identity.expand(x.shape[0], 2, x.shape[3]).contiguous() if x.affine is None else x.affine

    def _values(self, x: Features, start: int, stop: int) -> Tensor:
        return x.rows(start, stop) if x.affine is None and x.slope == 1 else self._gather([x], start, stop)

    def _gather(
        self,
        parts: Sequence[Features],
        start: int,
        stop: int,
        pad: int = 0,
        dtype: torch.dtype | None = None,
        skip: Tensor | None = None,
    ) -> Tensor:
        """The values of some rows, joined on channels and padded by reflection."""
        count, _, width, _ = parts[0].shape
        size = count, stop - start + 2 * pad, width + 2 * pad, sum(part.shape[3] for part in parts)
        out = torch.empty(size, dtype=dtype or self.dtype, device=self.device)
        channel = 0
        for part in parts:
            stored = part.rows(start, stop).contiguous()
            self.kernels.activate(stored, self._affine_of(part), part.slope, out, channel, skip)
            channel += part.shape[3]
        return out


def _suits_int8(layer: Layer) -> bool:
    """The residual blocks, which are most of the work. The layers around them lose too much in 8 bits."""
    return layer.reflect and layer.groups == 1 and min(layer.inputs, layer.outputs) >= 32


def _striding(convolve: Rows, height: int, layer: Layer, step: int) -> Rows:
    """Convolve a slightly larger band as if it were the image, and drop the rows that saw its false edges."""

    def rows(start: int, stop: int) -> Tensor:
        first = max((start * layer.stride - layer.padding) // step * step, 0)
        last = min(-((-stop * layer.stride - layer.padding) // step) * step, height)
        offset = first // layer.stride
        return convolve(first, last)[:, start - offset : stop - offset]

    return rows


def _doubling(double: Rows, height: int) -> Rows:
    def rows(start: int, stop: int) -> Tensor:
        first, last = max(start // 2 - 1, 0), min((stop + 1) // 2 + 1, height)
        return double(first, last)[:, start - 2 * first : stop - 2 * first]

    return rows


@torch.no_grad()
def _fixed_affine(layer: Layer) -> Tensor:
    """[2, C]: the part of a layer's bias and norm that is the same for every image."""
    scale = torch.ones(layer.outputs) if layer.scale is None else layer.scale
    shift = torch.zeros(layer.outputs) if layer.shift is None else layer.shift
    if layer.norm == "batch":
        scale = scale * (layer.running_var + EPSILON).rsqrt()
        shift = shift - layer.running_mean * scale
    if layer.bias is not None and not layer.uses_image_statistics:  # otherwise it cancels with the mean
        shift = shift + layer.bias * scale
    return torch.stack([scale, shift])
