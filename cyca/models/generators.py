"""Image-to-image networks. Each takes and returns values in [-1, 1]."""

import collections
import functools
import itertools
from collections.abc import Iterator
from typing import Any, Literal

import torch
from pydantic import BaseModel, Field, model_validator
from torch import Tensor, nn

from cyca.config.options import MAX_BANDS
from cyca.models.ops import CountingOps, Layer, Norm, Ops, PlainOps, coefficient_count
from cyca.models.trunks import Trunk


class GeneratorShape(BaseModel, frozen=True, extra="forbid"):
    """All that is needed to build a generator."""

    family: Literal["resnet", "unet", "light", "redraw"] = "resnet"
    in_channels: int = Field(default=3, ge=1, le=MAX_BANDS)
    out_channels: int = Field(default=3, ge=1, le=MAX_BANDS)
    width: int = Field(64, ge=1, le=1024)
    depth: int = Field(9, ge=0, le=64)  # residual blocks, or a U-Net's levels
    norm: Norm = "instance"
    blur_down: bool = False  # CUT's anti-aliased resampling
    blur_up: bool = False
    shrink: int = Field(default=1, ge=1, le=16)  # how many times smaller a light or redraw generator looks at an image

    @model_validator(mode="after")
    def _check_levels(self) -> GeneratorShape:
        if self.family == "unet" and not 5 <= self.depth <= 10:
            raise ValueError("a U-Net has 5 to 10 levels")
        if self.family == "redraw" and (self.in_channels != 3 or self.width % 2):
            raise ValueError("a redraw generator takes colour, and has an even width")
        return self

    def __str__(self) -> str:
        if self.family in ("light", "redraw"):
            return f"{self.family}, {self.in_channels} to {self.out_channels} channels"
        if self.family == "unet":
            name = f"U-Net, {self.depth} levels"
        else:
            name = f"{'CUT ' if self.blur_down or self.blur_up else ''}ResNet, {self.depth} blocks"
        return f"{name}, width {self.width}, {self.norm} norm, {self.in_channels} to {self.out_channels} channels"


class Generator(nn.Module):
    multiple: int  # sides must be multiples of this
    smallest: int  # and at least this long
    values_per_pixel: int  # in memory at once, at the peak of a forward pass
    is_wide = True  # enough for PyTorch's convolutions in int8 or on matrix units to pay

    def __init__(self, shape: GeneratorShape) -> None:
        super().__init__()
        self.shape = shape

    def run[Map](self, ops: Ops[Map], x: Map) -> Map:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return self.run(PlainOps(), x)

    def layers(self) -> Iterator[Layer]:
        return (module for module in self.modules() if isinstance(module, Layer))

    @functools.cached_property
    def macs_per_pixel(self) -> float:
        counting = CountingOps()
        self.run(counting, 1.0)
        return counting.macs

    def initialise(self, seed: int) -> Generator:
        """Draw the weights as CycleGAN does before training."""
        random = torch.Generator().manual_seed(seed)
        for layer in self.layers():
            if layer.weight.requires_grad:
                nn.init.normal_(layer.weight, std=0.02, generator=random)
        return self

    def _layer(self, inputs: int, outputs: int, kernel: int, **options: Any) -> Layer:
        defaults: dict[str, Any] = {"norm": self.shape.norm, "bias": self.shape.norm == "instance"}
        return Layer(inputs, outputs, kernel, **(defaults | options))


class ResnetGenerator(Generator):
    """Johnson et al.'s network as CycleGAN and CyCADA use it, optionally with CUT's resampling."""

    multiple, smallest = 4, 8

    def __init__(self, shape: GeneratorShape) -> None:
        super().__init__(shape)
        width, stride = shape.width, 1 if shape.blur_down else 2
        self.values_per_pixel = (6 if shape.blur_down or shape.blur_up else 3) * width + 16
        self.stem = self._layer(shape.in_channels, width, 7, reflect=True)
        self.down: Any = nn.ModuleList(self._layer(n, 2 * n, 3, stride=stride) for n in (width, 2 * width))
        self.blur: Any = nn.ModuleList(_blur(n) for n in (2 * width, 4 * width) if shape.blur_down)
        self.blocks: Any = nn.ModuleList(
            nn.ModuleList(self._layer(4 * width, 4 * width, 3, reflect=True) for _ in range(2))
            for _ in range(shape.depth)
        )
        self.up: Any = nn.ModuleList(self._layer(2 * n, n, 3, transposed=not shape.blur_up) for n in (2 * width, width))
        self.head = Layer(width, shape.out_channels, 7, reflect=True, bias=True)

    def encoding[Map](self, ops: Ops[Map], x: Map) -> Iterator[Map]:
        """The map after each halving and after each residual block."""
        x = ops.relu(ops.conv(self.stem, x))
        for level, layer in enumerate(self.down):
            x = ops.relu(ops.conv(layer, x))
            yield (x := ops.conv(self.blur[level], x) if self.shape.blur_down else x)
        for first, second in self.blocks:
            yield (x := ops.add(x, ops.conv(second, ops.relu(ops.conv(first, x)))))

    def run[Map](self, ops: Ops[Map], x: Map) -> Map:
        x = collections.deque(self.encoding(ops, x), 1).pop()
        for layer in self.up:
            x = ops.relu(ops.conv(layer, ops.upsample(x) if self.shape.blur_up else x))
        return ops.tanh(ops.conv(self.head, x))


class UnetGenerator(Generator):
    """pix2pix's network. Level 0 is the outermost."""

    def __init__(self, shape: GeneratorShape) -> None:
        super().__init__(shape)
        self.multiple = self.smallest = 2**shape.depth
        self.values_per_pixel = 2 * shape.width + 16
        widths = [shape.in_channels, *(shape.width * min(2**level, 8) for level in range(shape.depth))]
        self.down: Any = nn.ModuleList()
        self.up: Any = nn.ModuleList()
        for level in range(shape.depth):
            outer, inner, innermost = widths[level], widths[level + 1], level == shape.depth - 1
            norm = "none" if level == 0 or innermost else shape.norm
            self.down.append(self._layer(outer, inner, 4, stride=2, norm=norm))
            if level == 0:
                self.up.append(Layer(2 * inner, shape.out_channels, 4, transposed=True, bias=True))
            else:
                self.up.append(self._layer(inner if innermost else 2 * inner, outer, 4, transposed=True))

    def run[Map](self, ops: Ops[Map], x: Map) -> Map:
        skips = [ops.conv(self.down[0], x)]
        for layer in self.down[1:]:
            skips.append(ops.conv(layer, ops.relu(skips[-1], 0.2)))
        x = ops.conv(self.up[-1], ops.relu(skips.pop()))
        for layer in reversed(self.up[:-1]):
            x = ops.conv(layer, ops.relu(skips.pop()), ops.relu(x))
        return ops.tanh(x)


class LightGenerator(Generator):
    """A small network looks at the image and says, place by place, how to recolour and sharpen it.

    Only those colour coefficients are upsampled. The pixels stay where they are, so no edge can move and no pattern
    can appear.
    """

    is_wide, values_per_pixel = False, 24

    def __init__(self, shape: GeneratorShape) -> None:
        super().__init__(shape)
        self.multiple, self.smallest = 16 * shape.shrink, 32 * shape.shrink
        if max(shape.in_channels, shape.out_channels) > 3:
            self.values_per_pixel += coefficient_count(shape.in_channels, shape.out_channels) // 8
        quarter, eighth, sixteenth = (shape.width * times for times in (2, 3, 4))
        layer = functools.partial(Layer, reflect=True, bias=True)
        self.stem = layer(shape.in_channels, quarter, 6, stride=4)
        self.down: Any = nn.ModuleList([layer(quarter, eighth, 4, stride=2), layer(eighth, sixteenth, 4, stride=2)])
        self.blocks: Any = nn.ModuleList(
            nn.ModuleList(layer(sixteenth, sixteenth, 3) for _ in range(2)) for _ in range(shape.depth)
        )
        self.up: Any = nn.ModuleList(
            [layer(sixteenth + eighth, quarter, 3), layer(2 * quarter, quarter, 1, reflect=False)]
        )
        self.head = layer(quarter, coefficient_count(shape.in_channels, shape.out_channels), 1, reflect=False)

    def initialise(self, seed: int) -> Generator:
        """It starts as the identity."""
        random = torch.Generator().manual_seed(seed)
        for layer in self.layers():
            nn.init.kaiming_normal_(layer.weight, generator=random)
        for layer in self.head, *(second for _, second in self.blocks):
            nn.init.zeros_(layer.weight)
        return self

    def run[Map](self, ops: Ops[Map], x: Map) -> Map:
        skips = [ops.relu(ops.conv(self.stem, ops.shrink(x, self.shape.shrink)), 0.1)]
        for layer in self.down:
            skips.append(ops.relu(ops.conv(layer, skips[-1]), 0.1))
        y = skips.pop()
        for first, second in self.blocks:
            y = ops.add(y, ops.conv(second, ops.relu(ops.conv(first, y), 0.1)))
        for layer in self.up:
            y = ops.relu(ops.conv(layer, ops.upsample(y), skips.pop()), 0.1)
        return ops.repaint(x, ops.conv(self.head, y), self.shape.out_channels)


class RedrawGenerator(Generator):
    """A pretrained trunk says what is where, and a light decoder draws the change, at half of the image's size.

    Transposed layers give it a phase to draw patterns by, even on smooth ground. The change is then enlarged smoothly
    and laid over the input's own pixels, so what it leaves alone stays sharp.
    """

    def __init__(self, shape: GeneratorShape) -> None:
        super().__init__(shape)
        self.multiple, self.smallest = 16 * shape.shrink, 32 * shape.shrink
        self.values_per_pixel = 24 + shape.width // shape.shrink**2
        self.trunk, widths = Trunk(shape.width), [shape.width * halves // 2 for halves in (1, 2, 3, 4)]
        layer = functools.partial(Layer, norm=shape.norm, bias=True)
        self.laterals: Any = nn.ModuleList(layer(*pair, 1) for pair in zip(self.trunk.widths, widths, strict=True))
        self.blocks: Any = nn.ModuleList(
            nn.ModuleList(layer(widths[-1], widths[-1], 3, reflect=True) for _ in range(2)) for _ in range(shape.depth)
        )
        self.up: Any = nn.ModuleList(
            layer(wide, narrow, 3, transposed=True) for narrow, wide in itertools.pairwise(widths)
        )
        self.mix: Any = nn.ModuleList(
            nn.ModuleList(layer(width, width, 3, reflect=True) for _ in range(2)) for width in widths[:-1]
        )
        self.head = Layer(widths[0], coefficient_count(3, shape.out_channels), 1, bias=True)

    def initialise(self, seed: int) -> Generator:
        """It starts as the identity. The trunk's weights are left to `Trunk.load`."""
        random = torch.Generator().manual_seed(seed)
        for layer in self.layers():
            nn.init.kaiming_normal_(
                layer.weight, nonlinearity="relu" if layer.kernel > 1 else "linear", generator=random
            )
        for layer in self.head, *(second for _, second in self.blocks if self.shape.norm == "none"):
            nn.init.zeros_(layer.weight)
        return self

    def run[Map](self, ops: Ops[Map], x: Map) -> Map:
        return self.draw(ops, x, self.trunk.run(ops, ops.shrink(x, self.shape.shrink)))

    def draw[Map](self, ops: Ops[Map], x: Map, maps: list[Map]) -> Map:
        """From the trunk's `maps`, which are used up."""
        relu = functools.partial(ops.relu, slope=0.2)  # plain ones die while the best thing to do is nothing
        y = relu(ops.conv(self.laterals[-1], maps.pop()))
        for first, second in self.blocks:
            y = ops.add(y, ops.conv(second, relu(ops.conv(first, y))))
        for level in reversed(range(len(maps))):
            y = relu(ops.add(ops.conv(self.up[level], y), ops.conv(self.laterals[level], maps.pop())))
            for layer in self.mix[level]:
                y = relu(ops.conv(layer, y))
        return ops.repaint(x, ops.conv(self.head, y), self.shape.out_channels)


def _blur(channels: int) -> Layer:
    layer = Layer(channels, channels, 3, stride=2, reflect=True, groups=channels)
    taps = torch.tensor([1.0, 2.0, 1.0], device="cpu") / 4
    layer.weight = nn.Parameter(torch.outer(taps, taps).repeat(channels, 1, 1, 1), requires_grad=False)
    return layer


def build_generator(shape: GeneratorShape) -> Generator:
    """A generator whose weights are yet to be loaded or initialised."""
    families = {"resnet": ResnetGenerator, "unet": UnetGenerator, "light": LightGenerator, "redraw": RedrawGenerator}
    return families[shape.family](shape)
