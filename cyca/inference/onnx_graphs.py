"""What an exported file computes, with what it says of itself and the shapes at which it is checked."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cyca.inference.precision import probe_image
from cyca.io.pixels import FULL_RANGE, from_signed, to_signed, with_channels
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


def _described(card: ModelCard, layout: str, values: str, sizes: str) -> dict[str, str]:
    order = "RGB" if card.preprocessing.channels == 3 else "grey"
    return {
        "channel_order": order,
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
    dtype = torch.uint8 if preprocessing.input_range is None else torch.uint16
    levels = preprocessing.input_range or FULL_RANGE[dtype]
    example, *checks = (from_signed(signed_examples(preprocessing.channels, *one), levels, dtype) for one in shapes)
    values = "uint{}, {} to {} in, {} out".format(8 * dtype.itemsize, *levels, meaning)
    return Graph(module, example, IMAGE_AXES, ("image", output), checks, _described(card, "NHWC", values, "any"))
