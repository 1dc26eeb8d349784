"""The compiled forms of a convolution. A layer gets the first that supports it."""

import torch

from cyca.models.compiled.convolution import Convolution
from cyca.models.compiled.depthwise import Depthwise
from cyca.models.compiled.direct import Direct
from cyca.models.compiled.winograd import Winograd
from cyca.models.ops import Layer

FORMS: list[type[Convolution]] = [Winograd, Direct, Depthwise]


def compiled(layer: Layer, dtype: torch.dtype) -> Convolution:
    return next(form for form in FORMS if form.supports(layer))(layer, dtype)
