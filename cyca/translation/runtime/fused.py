"""Fast `Ops` for inference.

A norm and a ReLU are not applied where they occur. They ride along with the convolution's raw output, and the next
layer applies them, pads and converts in a single pass. Sums and upsampling wait for their reader too. Every operation
is stated for a band of rows, so that `tiled` only has to decide which bands to compute and keep.
"""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from cyca.models.generators import Generator
from cyca.models.ops import DETAIL_REACH, EPSILON, Layer, PlainOps
from cyca.translation.runtime.convolutions import backend_for
from cyca.translation.runtime.features import Features, Sum, doubling
from cyca.translation.runtime.kernels import plain
from cyca.translation.runtime.routes import Route


class RunningNorms:
    """Each norm's scale and shift, as a moving average over frames."""

    def __init__(self) -> None:
        self.share = 1.0  # of the next frame
        self._affines: dict[Layer, Tensor] = {}

    def blended(self, layer: Layer, affine: Tensor, gain: Tensor | float) -> Tensor:
        """`affine` is for values that are `gain` times too large, and that may differ from frame to frame."""
        own = torch.stack([affine[:, 0] * gain, affine[:, 1]], 1)
        self._affines[layer] = kept = self._affines.get(layer, own).lerp(own, self.share)
        return _scaled_affine(kept, len(kept), gain)


class FusedOps:
    norms: RunningNorms | None = None

    def __init__(self, generator: Generator, route: Route) -> None:
        self.route, self.device, self.kernels = route, route.device, route.kernels
        self._needs_bounds = route.precision == "int8"
        self._backend = functools.cache(lambda layer: backend_for(layer, route))
        self._fixed = {layer: _fixed_affine(layer).to(self.device) for layer in generator.layers()}
        self._kept_affine = functools.lru_cache(4 * len(self._fixed))(_scaled_affine)

    def realise(self, lazy: Features, measure: bool) -> Features:
        """Compute a map, and its moments if asked."""
        return Features.of(*self._band(lazy, 0, lazy.shape[1], measure))

    def conv(self, layer: Layer, *parts: Features) -> Features:
        lazy = self._backend(layer)(*parts)
        measure = layer.uses_image_statistics or (self._needs_bounds and layer.outputs > 3)
        raw = self.realise(lazy, measure) if measure or self._is_worth_keeping(layer) else lazy
        return Features(raw.shape, raw.rows, self._affine(layer, raw, lazy.gain), moments=raw.moments)

    def relu(self, x: Features, slope: float = 0.0) -> Features:
        return replace(x, slope=x.slope * slope)

    def add(self, x: Features, y: Features) -> Features:
        if self._needs_bounds:
            return self._added_now(x, y)
        return Features(x.shape, Sum((x, y), functools.partial(self.route.added, band=(0, x.shape[1]))))

    def upsample(self, x: Features) -> Features:
        def interpolate(start: int, stop: int) -> Tensor:
            doubled = PlainOps().upsample(self.route.values(x, (start, stop)).permute(0, 3, 1, 2))
            return doubled.permute(0, 2, 3, 1).contiguous()

        count, height, width, channels = x.shape
        return Features((count, 2 * height, 2 * width, channels), doubling(interpolate, height), doubles=x)

    def pool(self, x: Features) -> Features:
        def rows(start: int, stop: int) -> Tensor:
            first = max(start - 1, 0)
            band = self.route.values(x, (2 * first, 2 * stop)).permute(0, 3, 1, 2)
            return PlainOps().pool(band).permute(0, 2, 3, 1)[:, start - first :].contiguous()

        count, height, width, channels = x.shape
        return self.realise(Features((count, height // 2, width // 2, channels), rows), self._needs_bounds)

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

    def repaint(self, image: Features, coefficients: Features, channels: int) -> Features:
        (count, height, width, _), cells = image.shape, coefficients.shape[1]
        factor = height // cells

        def rows(start: int, stop: int) -> Tensor:
            top, bottom = max(start - DETAIL_REACH, 0), min(stop + DETAIL_REACH, height)
            first, last = max((start - factor // 2) // factor, 0), min((stop + factor // 2) // factor + 1, cells)
            coarse = self.route.gather([coefficients], (first, last), dtype=torch.float32)
            places = ((torch.arange(start, stop, device=self.device) + 0.5) / factor - 0.5).clamp(0, cells - 1) - first
            x = image.rows(top, bottom).permute(0, 3, 1, 2)
            kernels = self.kernels if {x.shape[1], channels} <= {1, 3} else plain  # the others know grey and colour
            return kernels.repaint(x, start - top, coarse, places, channels, image.gain).permute(0, 2, 3, 1)

        return Features((count, height, width, channels), rows)

    def _is_worth_keeping(self, layer: Layer) -> bool:
        return True

    def _band(self, lazy: Features, start: int, stop: int, measure: bool) -> tuple[Tensor, Tensor | None]:
        if measure and lazy.measured:
            return lazy.measured(start, stop)
        rows = lazy.rows(start, stop).contiguous()
        return rows, self.kernels.row_moments(rows) if measure else None

    def _added_now(self, x: Features, y: Features) -> Features:
        return self.realise(Features(x.shape, lambda *band: self.route.added(x, y, band)), self._needs_bounds)

    def _affine(self, layer: Layer, raw: Features, gain: Tensor | float) -> Tensor:
        """The scale and shift that turn a raw output, which is `gain` times too large, into the layer's output."""
        if layer.uses_image_statistics:
            assert raw.moments is not None
            affine = self.kernels.standardising_affine(raw.moments, self._fixed[layer], EPSILON * gain**2)
            return affine if self.norms is None else self.norms.blended(layer, affine, gain)
        scaled = self._kept_affine if isinstance(gain, float) else _scaled_affine
        return scaled(self._fixed[layer], raw.shape[0], gain)


def _scaled_affine(fixed: Tensor, count: int, gain: Tensor | float) -> Tensor:
    scale, shift = fixed.expand(count, -1, -1).unbind(1)
    return torch.stack([scale / gain, shift], 1)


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
