"""What an exported file computes, with what it says of itself and the shapes at which it is checked."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cyca.inference.precision import probe_image
from cyca.io.levels import AnyRange, ends, is_per_band, shown
from cyca.io.pixels import from_signed, levels_of, to_signed, type_for, with_channels
from cyca.models.checkpoints.format import ModelCard

IMAGE_AXES = {0: "batch", 1: "height", 2: "width"}


@dataclass(frozen=True)
class Graph:
    module: nn.Module
    example: Tensor
    axes: dict[int, str]
    names: tuple[str, str]
    checks: list[Tensor]
    metadata: dict[str, str]


def signed_examples(channels: int, count: int, height: int, width: int) -> Tensor:
    """Different NHWC images in [-1, 1]."""
    tall = with_channels(to_signed(probe_image(count * height, width), (0, 255)), channels)
    noise = torch.rand(tall.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
    return (0.9 * tall + 0.1 * noise).reshape(count, height, width, channels)


def channel_order(channels: int) -> str:
    return {1: "grey", 3: "RGB"}.get(channels, f"{channels} bands, as in the files")


def _described(card: ModelCard, layout: str, values: str, sizes: str) -> dict[str, str]:
    return {
        "channel_order": channel_order(card.preprocessing.channels),
        "classes": json.dumps(card.classes),
        "layout": layout,
        "values": values,
        "sizes": sizes,
    }


def bare_graph(card: ModelCard, network: nn.Module) -> Graph:
    """Standardised floats at the network's own size, to logits."""
    preprocessing, (height, width) = card.preprocessing, card.preprocessing.size
    example, *checks = (
        signed_examples(preprocessing.channels, n, height, width).permute(0, 3, 1, 2).contiguous() for n in (2, 1, 3)
    )
    values = f"float32: (pixel / white - {list(preprocessing.mean)}) / {list(preprocessing.std)} in, logits out"
    metadata = _described(card, "NCHW", values, f"height {height}, width {width}")
    metadata |= {} if preprocessing.resizes_plainly else {"resizing": str(preprocessing)}
    metadata |= {"channel_order": "BGR"} if preprocessing.bgr else {}
    return Graph(network, example, {0: "batch"}, ("input", "logits"), checks, metadata)


def image_graph(
    card: ModelCard, module: nn.Module, shapes: Sequence[tuple[int, ...]], output: str, meaning: str
) -> Graph:
    """Decoded images of any size in. It is traced at the first count, height and width, and checked at the others."""
    preprocessing = card.preprocessing
    levels, dtype = preprocessing.input_range, type_for(preprocessing.input_range)
    example, *checks = (examples_in(levels, preprocessing.channels, one) for one in shapes)
    if levels and dtype.is_floating_point:
        module = nn.Sequential(InRange(levels), module)
    described = _described(card, "NHWC", f"{values_in(levels)} in, {meaning} out", "any")
    return Graph(module, example, IMAGE_AXES, ("image", output), checks, described)


def examples_in(levels: AnyRange | None, channels: int, shape: tuple[int, ...]) -> Tensor:
    """Of a count, a height and a width, in the type that a graph with this range takes."""
    pixels = from_signed(signed_examples(channels, *shape), levels_of(dtype := type_for(levels), levels), dtype)
    return InRange(levels).restored(pixels) if levels and dtype.is_floating_point else pixels


def values_in(levels: AnyRange | None) -> str:
    if levels and is_per_band(levels):
        return f"float32, {shown(levels)}"
    return "uint{}, {} to {}".format(16 if levels else 8, *levels or (0, 255))


class InRange(nn.Module):
    """A scan's values, with each band's range at 0 to 1. NaN, which marks a gap, comes to lie in the middle."""

    low: Tensor
    span: Tensor

    def __init__(self, levels: AnyRange) -> None:
        super().__init__()
        for name, values in zip(("low", "span"), ends(levels), strict=True):
            self.register_buffer(name, torch.from_numpy(values))

    def forward(self, image: Tensor) -> Tensor:
        return torch.where(image.isnan(), 0.5, (image - self.low) / self.span)

    def restored(self, unit: Tensor) -> Tensor:
        return unit * self.span + self.low
