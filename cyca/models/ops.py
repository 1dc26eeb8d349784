"""The operations that generators are written in, and their plain PyTorch form.

A generator only says how its layers connect. Precision, fused kernels and tiling are other `Ops`.
"""

from typing import Literal, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cyca.io.pixels import resize_image

# "batch" uses stored statistics. "image" is batch norm's scale and shift on each image's own statistics.
Norm = Literal["instance", "batch", "image", "none"]
EPSILON = 1e-5
BLOCK = 4
DETAIL_REACH = 3  # pixels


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

    @property
    def works_in_blocks(self) -> bool:
        """Three outputs leave the vector units idle. Computing 4x4 pixels at once makes them 48."""
        return self.kernel == 7 and self.outputs <= 3 and self.norm == "none"

    def block_weight(self, rows: int = BLOCK, columns: int = BLOCK) -> Tensor:
        """For a convolution at a stride of one block, whose outputs are rows, then columns, then channels."""
        offsets = [(y, x) for y in range(rows) for x in range(columns)]
        return torch.cat([F.pad(self.weight, (x, columns - 1 - x, y, rows - 1 - y)) for y, x in offsets])

    def output_side(self, side: int) -> int:
        return 2 * side if self.transposed else (side + 2 * self.padding - self.kernel) // self.stride + 1

    def output_shape(self, shape: tuple[int, ...]) -> tuple[int, int, int, int]:
        """Both are NHWC."""
        return shape[0], self.output_side(shape[1]), self.output_side(shape[2]), self.outputs

    def inputs_for(self, start: int, stop: int) -> tuple[int, int]:
        """The rows or columns of the input that some of the output depend on. Those outside it are padding."""
        if self.transposed:
            return start // 2 + (self.padding - self.kernel + 2) // 2, (stop - 1 + self.padding) // 2 + 1
        return start * self.stride - self.padding, (stop - 1) * self.stride - self.padding + self.kernel

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """The convolution with its zero padding. Reflection is the caller's job."""
        if self.transposed:
            return F.conv_transpose2d(x, weight, bias, self.stride, self.padding, self.kernel % 2)
        return F.conv2d(x, weight, bias, self.stride, 0 if self.reflect else self.padding, groups=self.groups)


def in_blocks(x: Tensor, weight: Tensor) -> Tensor:
    """NCHW in, NHWC out."""
    y = F.conv2d(x, weight, stride=BLOCK).permute(0, 2, 3, 1)
    count, height, width, _ = y.shape
    return y.reshape(count, height, width, BLOCK, -1).transpose(2, 3).reshape(count, height * BLOCK, width * BLOCK, -1)


class Ops[Map](Protocol):
    """Operations on feature maps of some representation."""

    def conv(self, layer: Layer, *parts: Map) -> Map:
        """Apply a layer to maps that are joined on their channels."""

    def relu(self, x: Map, slope: float = 0.0) -> Map: ...

    def add(self, x: Map, y: Map) -> Map: ...

    def upsample(self, x: Map) -> Map:
        """Double the size, bilinearly."""

    def pool(self, x: Map) -> Map:
        """Halve the size, by the greatest of 3x3 values."""

    def tanh(self, x: Map) -> Map: ...

    def shrink(self, image: Map, factor: int) -> Map:
        """The network's input, averaged over squares."""

    def repaint(self, image: Map, coefficients: Map, channels: int) -> Map:
        """The network's input, with each pixel changed as a smaller map of colour `coefficients` says for its place."""


def coefficient_count(inputs: int, outputs: int) -> int:
    return (inputs + 2) * outputs + 2


def details(luma: Tensor) -> Tensor:
    """Two channels: what a 3x3 blur takes away, and what a second, wider one takes from that."""
    bands: list[Tensor] = []
    for step in 1, 2:
        wide = F.pad(luma, [step] * 4, mode="replicate")
        wide = wide[..., : -2 * step] + wide[..., step:-step] + wide[..., 2 * step :]
        blurred = (wide[..., : -2 * step, :] + wide[..., step:-step, :] + wide[..., 2 * step :, :]) / 9
        bands, luma = [*bands, luma - blurred], blurred
    return torch.cat(bands, 1)


def detail_gains(sharpening: Tensor) -> Tensor:
    """From a third of the detail to nearly three times."""
    return (3 * sharpening).tanh().exp() - 1


def repainted(x: Tensor, coefficients: Tensor, channels: int) -> Tensor:
    """A colour matrix, an offset, a tone curve and sharpening, for NCHW maps of one size. All zeros change nothing."""
    luma = resize_image(x, 1, x.shape[2:])
    colours, sharpening = coefficients.tensor_split([-2], 1)
    *columns, offset = colours.split(channels, 1)
    y = resize_image(x, channels, x.shape[2:]) + offset
    y = y + (detail_gains(sharpening) * details(luma)).sum(1, keepdim=True)
    for column, term in zip(columns, [*x.split(1, 1), luma * luma], strict=True):
        y = torch.addcmul(y, column, term)
    return y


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

    def pool(self, x: Tensor) -> Tensor:
        return F.max_pool2d(x, 3, 2, 1)

    def tanh(self, x: Tensor) -> Tensor:
        return torch.tanh(x)

    def shrink(self, image: Tensor, factor: int) -> Tensor:
        return F.avg_pool2d(image, factor) if factor > 1 else image

    def repaint(self, image: Tensor, coefficients: Tensor, channels: int) -> Tensor:
        coefficients = F.interpolate(coefficients.float().contiguous(), image.shape[2:], mode="bilinear")
        return self.clipped(repainted(image.contiguous(), coefficients, channels))

    def clipped(self, x: Tensor) -> Tensor:
        return x.clamp(-1, 1)


class TrainingOps(PlainOps):
    """The same arithmetic, in forms that keep maps channels-last and the vector units busy."""

    def clipped(self, x: Tensor) -> Tensor:
        """What is clipped keeps a gradient, or nothing could bring it back. Highlights keep little: skies do clip."""
        capped = torch.lerp(x.clamp(max=1), x, 0.02)
        return capped + (x.clamp(-1, 1) - capped).detach()

    def conv(self, layer: Layer, *parts: Tensor) -> Tensor:
        if layer.scale is not None:
            return super().conv(layer, *parts)
        x = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        if layer.reflect:
            with torch.autocast(x.device.type, enabled=False):  # or a CPU would pad in float32
                x = F.pad(x, [layer.padding] * 4, mode="reflect")
        x = x.contiguous(memory_format=torch.channels_last)
        if layer.works_in_blocks:
            y = in_blocks(x, layer.block_weight()).permute(0, 3, 1, 2)
            return y if layer.bias is None else y + layer.bias[:, None, None]
        if not layer.uses_image_statistics:
            return layer.convolve(x, layer.weight, layer.bias)
        # As a batch norm over positions, instance norm is ten times as fast in this layout.
        columns = layer.convolve(x, layer.weight).permute(2, 3, 0, 1)
        normed = F.batch_norm(columns.flatten(2).flatten(0, 1), None, None, training=True, eps=EPSILON)
        return normed.view(columns.shape).permute(2, 0, 1, 3).contiguous().permute(0, 3, 1, 2)


class CountingOps:
    """A map is just its area, and the convolutions' multiply-adds are summed."""

    macs = 0.0

    def conv(self, layer: Layer, *parts: float) -> float:
        area = parts[0] * 4 if layer.transposed else parts[0] / layer.stride**2
        self.macs += min(area, parts[0]) * layer.weight.numel()
        return area

    def relu(self, x: float, slope: float = 0.0) -> float:
        return x

    def add(self, x: float, y: float) -> float:
        return x

    def upsample(self, x: float) -> float:
        return 4 * x

    def pool(self, x: float) -> float:
        return x / 4

    def tanh(self, x: float) -> float:
        return x

    def shrink(self, image: float, factor: int) -> float:
        return image / factor**2

    def repaint(self, image: float, coefficients: float, channels: int) -> float:
        return image
