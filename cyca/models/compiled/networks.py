"""Any network on the compiled convolutions. Its calls are answered as they come, so the network stays as it is."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from cyca.models.compiled.convolution import Convolution
from cyca.models.compiled.forms import FORMS
from cyca.models.compiled.maps import Part, Source
from cyca.models.ops import Layer

LEAST_PIXELS = 16  # a head or a gate sees one, and would leave most of a product's rows idle


class CompiledLayers(TorchFunctionMode):
    """While it is entered, convolutions and linear layers have their products in `dtype`. Not for use with autograd.

    The kernels check nothing, so every call that is not plainly theirs is left to PyTorch.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._prepared = functools.cache(functools.partial(_prepared, dtype))
        self._answers: dict[Callable, Callable] = {F.conv2d: self._conv2d, F.linear: self._linear}

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        answer = None if kwargs else self._answers.get(function)
        y = answer(*args) if answer else None
        return function(*args, **kwargs or {}) if y is None else y

    def _conv2d(self, x: Tensor, weight: Tensor, bias: Tensor | None = None, *geometry: Any) -> Tensor | None:
        sides = [set(one) if isinstance(one, tuple | list) else {one} for one in (weight.shape[2:], *geometry)]
        match [side for one in sides for side in one]:
            case [_, int(stride), int(padding), 1, int(groups)] if x.ndim == 4 and len(sides) == 5:
                y = self._run(x.permute(0, 2, 3, 1), weight, bias, stride, padding, groups)
                return None if y is None else y.permute(0, 3, 1, 2)
        return None

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        y = self._run(x.flatten(1, -2)[:, None], weight, bias, 1, 0, 1) if x.ndim > 2 else None
        return None if y is None else y.view(*x.shape[:-1], -1)

    def _run(self, x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: int) -> Tensor | None:
        """Of NHWC maps. Weights that are computed for each call would have to be prepared for each."""
        _, height, width, channels = x.shape
        fixed = isinstance(weight, nn.Parameter) and isinstance(bias, nn.Parameter | None)
        if not fixed or height * width < LEAST_PIXELS or x.dtype != torch.float32:
            return None
        if (convolution := self._prepared(weight, bias, *geometry)) is None:
            return None
        rows, columns = map(convolution.layer.output_side, (height, width))
        if channels != convolution.layer.inputs or min(len(x), rows, columns) < 1:
            return None
        return convolution(Source(height, width, Part(x.contiguous().numpy())), 0, rows)[0]


def _prepared(
    dtype: torch.dtype, weight: Tensor, bias: Tensor | None, stride: int, padding: int, groups: int
) -> Convolution | None:
    taps = weight.detach() if weight.ndim == 4 else weight.detach()[..., None, None]
    layer = Layer(taps.shape[1] * groups, len(taps), taps.shape[2], stride=stride, groups=groups)
    layer.weight, layer.padding = nn.Parameter(taps, requires_grad=False), padding
    convolution = next((form(layer, dtype) for form in FORMS if form.supports(layer)), None)
    if convolution and bias is not None:
        convolution.bias[: len(bias)] = bias.detach().numpy()
    return convolution
