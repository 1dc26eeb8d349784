"""Which routes are fastest for a wide generator on this processor."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from cyca.inference.speeds import CPU, Way, fastest_first, usual_ways
from cyca.models.ops import Layer
from cyca.translation.runtime.convolutions import backend_for
from cyca.translation.runtime.features import Features
from cyca.translation.runtime.kernels import plain
from cyca.translation.runtime.routes import Route

TRIAL_SHAPE = 1, 48, 48, 256  # a residual layer of a 192x192 image: a few milliseconds


@torch.inference_mode()
def measured_ways() -> list[Way]:
    return fastest_first("a residual layer", usual_ways(CPU, True), _trial)


def _trial(way: Way) -> Callable[[], Tensor]:
    layer, random = Layer(TRIAL_SHAPE[3], TRIAL_SHAPE[3], 3, reflect=True), torch.Generator().manual_seed(0)
    layer.weight.normal_(generator=random)
    route = Route(CPU, way.precision, plain, way.compiled)
    stored = torch.randn(TRIAL_SHAPE, generator=random).to(route.dtype)
    x = Features.of(stored, plain.row_moments(stored))
    return functools.partial(backend_for(layer, route)(x).rows, 0, TRIAL_SHAPE[1])
