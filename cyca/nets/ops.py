"""The operations that generators are written in, and their plain PyTorch form.

A generator only says how its layers connect. Precision, fused kernels and tiling are other `Ops`.
"""

from typing import Literal, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# "batch" uses stored statistics. "image" is batch norm's scale and shift on each image's own statistics.
Norm = Literal["instance", "batch", "image", "none"]
EPSILON = 1e-5
Map = TypeVar("Map")


class Layer(nn.Module):
    """Padding, a convolution and a norm. A transposed layer doubles the size."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int,
        *,
        stride: int = 1,
        reflect: bool = False,
        transposed: bool = False,
        groups: int = 1,
        norm: Norm = "none",
        bias: bool = False,
    ) -> None:
        super().__init__()
        self.inputs, self.outputs, self.kernel, self.groups = inputs, outputs, kernel, groups
        self.stride = 2 if transposed else stride
        self.padding = (kernel - 1) // 2
        self.reflect, self.transposed, self.norm = reflect, transposed, norm
        channels = (inputs, outputs) if transposed else (outputs, inputs // groups)
        self.weight = nn.Parameter(torch.empty(*channels, kernel, kernel))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None
        affine = norm in ("batch", "image")
        self.scale = nn.Parameter(torch.ones(outputs)) if affine else None
        self.shift = nn.Parameter(torch.zeros(outputs)) if affine else None
        if affine:
            self.register_buffer("running_mean", torch.zeros(outputs))
            self.register_buffer("running_var", torch.ones(outputs))

    @property
    def uses_image_statistics(self) -> bool:
        return self.norm in ("instance", "image")

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """The convolution with its zero padding. Reflection is the caller's job."""
        if self.transposed:
            return F.conv_transpose2d(x, weight, bias, self.stride, self.padding, self.kernel % 2)
        return F.conv2d(x, weight, bias, self.stride, 0 if self.reflect else self.padding, groups=self.groups)


class Ops(Protocol[Map]):
    """Operations on feature maps of some representation."""

    def conv(self, layer: Layer, *parts: Map) -> Map:
        """Apply a layer to maps that are joined on their channels."""

    def relu(self, x: Map, slope: float = 0.0) -> Map: ...

    def add(self, x: Map, y: Map) -> Map: ...

    def upsample(self, x: Map) -> Map:
        """Double the size, bilinearly."""

    def tanh(self, x: Map) -> Map: ...


class PlainOps:
    """NCHW tensors with autograd: the reference for every other `Ops`, and what ONNX export traces."""

    def conv(self, layer: Layer, *parts: Tensor) -> Tensor:
        x = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        if layer.reflect:
            x = F.pad(x, [layer.padding] * 4, mode="reflect")
        x = layer.convolve(x, layer.weight, layer.bias)
        if layer.uses_image_statistics:
            return F.instance_norm(x, weight=layer.scale, bias=layer.shift, eps=EPSILON)
        if layer.norm == "batch":
            return F.batch_norm(x, layer.running_mean, layer.running_var, layer.scale, layer.shift, eps=EPSILON)
        return x

    def relu(self, x: Tensor, slope: float = 0.0) -> Tensor:
        return F.leaky_relu(x, slope) if slope else F.relu(x)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def upsample(self, x: Tensor) -> Tensor:
        return F.interpolate(x, scale_factor=2, mode="bilinear")

    def tanh(self, x: Tensor) -> Tensor:
        return torch.tanh(x)
