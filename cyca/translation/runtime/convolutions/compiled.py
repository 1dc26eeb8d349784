"""cyca's own convolutions on a CPU, which apply norms, ReLUs, sums, upsampling and padding as they read."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from cyca.models.ops import Layer
from cyca.translation.runtime.features import Features, Sum
from cyca.translation.runtime.routes import Route

if TYPE_CHECKING:  # importing Numba takes as long as a small job
    from cyca.models.compiled.maps import Part


class Compiled:
    def __init__(self, layer: Layer, route: Route) -> None:
        from cyca.models.compiled.forms import compiled

        self.layer, self.convolution = layer, compiled(layer, getattr(torch, route.precision))

    @staticmethod
    def supports(layer: Layer, route: Route) -> bool:
        return route.compiled

    def __call__(self, *parts: Features) -> Features:
        def rows(start: int, stop: int) -> Tensor:
            odd = start % 2 * self.layer.transposed
            y = self._convolve(parts, start - odd, stop, False)[0]
            return y[:, 1:] if odd else y

        def measured(start: int, stop: int) -> tuple[Tensor, Tensor]:
            y, moments = self._convolve(parts, start, stop, True)
            return y, moments[:, None].expand(-1, stop - start, -1, -1)  # the band's, for each of its rows

        return Features(self.layer.output_shape(parts[0].shape), rows, gain=parts[0].gain, measured=measured)

    def _convolve(self, parts: tuple[Features, ...], start: int, stop: int, measure: bool) -> tuple[Tensor, Tensor]:
        from cyca.models.compiled.launch import aligned
        from cyca.models.compiled.maps import NO_PART, Source

        (first, last), x = self.layer.inputs_for(start, stop), parts[0]
        _, height, width, _ = x.shape
        first, last = max(first, 0), min(last, height)
        if len(parts) == 1 and last - first == height and (pending := _pending_sum(x)):
            total, (one, other) = aligned(x.shape), (_part(term, 0, height) for term in pending.terms)
            result = self.convolution(Source(height, width, one, other, total), start, stop, measure)
            pending.settle(torch.from_numpy(total))
            return result
        second = _part(parts[1], first, last) if len(parts) > 1 else NO_PART
        return self.convolution(Source(height, width, _part(x, first, last), second), start, stop, measure)


def _pending_sum(x: Features) -> Sum | None:
    return x.rows if isinstance(x.rows, Sum) and x.rows.terms and x.slope == 1 else None


def _part(x: Features, first: int, last: int) -> Part:
    from cyca.models.compiled.maps import NO_AFFINE, Part

    if x.doubles is not None and x.slope == 1:
        half = _part(x.doubles, max((first - 1) // 2, 0), min(last // 2 + 1, x.doubles.shape[1]))
        return half._replace(doubled=True)
    affine = NO_AFFINE if x.affine is None and x.slope == 1 else x.affine_or_identity(torch.device("cpu")).numpy()
    return Part(x.rows(first, last).contiguous().numpy(), affine, x.slope, first)
