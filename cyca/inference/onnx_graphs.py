"""What an exported file computes, with what it says of itself and the shapes at which it is checked."""

import json
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cyca.config.options import Windows
from cyca.inference.precision import probe_image
from cyca.io.pixels import FULL_RANGE, Range, from_signed, pad_for, to_signed, with_channels
from cyca.models.base import TaskModel
from cyca.models.checkpoints.format import GeneratorCheckpoint, ModelCheckpoint, SegmenterCard
from cyca.models.decoder import resized
from cyca.models.generators import Generator
from cyca.models.segmenter import Segmenter
from cyca.models.windows import logits_of, window_counts

_IMAGE_AXES = {0: "batch", 1: "height", 2: "width"}


@dataclass(frozen=True)
class Graph:
    module: nn.Module
    example: Tensor
    axes: dict[int, str]
    names: tuple[str, str]
    checks: list[Tensor]
    metadata: dict[str, str]


class _ImageToImage(nn.Module):
    def __init__(self, generator: Generator, levels: Range, out_levels: Range) -> None:
        super().__init__()
        self.generator, self.levels, self.out_levels = generator, levels, out_levels

    def forward(self, image: Tensor) -> Tensor:
        x = pad_for(to_signed(image, self.levels), self.generator.multiple, self.generator.smallest)
        y = self.generator(x.permute(0, 3, 1, 2))
        for axis in 1, 2:
            y = y.index_select(axis + 1, torch.arange(image.shape[axis]))
        return from_signed(y.permute(0, 2, 3, 1), self.out_levels, image.dtype)


def signed_examples(channels: int, count: int, height: int, width: int) -> Tensor:
    """Different NHWC pictures in [-1, 1]."""
    tall = with_channels(to_signed(probe_image(count * height, width), (0, 255)), channels)
    noise = torch.rand(tall.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
    return (0.9 * tall + 0.1 * noise).reshape(count, height, width, channels)


def generator_graph(checkpoint: GeneratorCheckpoint, bare: bool) -> Graph:
    generator, intensities = checkpoint.network, checkpoint.card.preprocessing
    channels, multiple = generator.shape.in_channels, generator.multiple
    metadata = {"channel_order": "RGB" if channels == 3 else "grey"}
    unit = max(multiple, 32)
    if bare:
        sizes = (2, 2 * unit, 3 * unit), (1, unit, unit), (3, unit + multiple, unit + 3 * multiple * (multiple < 32))
        example, *checks = (signed_examples(channels, *size).permute(0, 3, 1, 2).contiguous() for size in sizes)
        metadata |= {
            "layout": "NCHW",
            "values": "float32 from -1 to 1, in and out",
            "sizes": f"height and width are multiples of {multiple}, and at least {generator.smallest}",
        }
        return Graph(generator, example, {0: "batch", 2: "height", 3: "width"}, ("input", "output"), checks, metadata)
    dtype = torch.uint8 if intensities.input_range is None else torch.uint16
    levels, out_levels = intensities.input_range or FULL_RANGE[dtype], intensities.output_range or FULL_RANGE[dtype]
    sizes = (2, 2 * unit + 5, 3 * unit + 6), (1, 64, 64), (3, 45, unit + 39)
    example, *checks = (from_signed(signed_examples(channels, *size), levels, dtype) for size in sizes)
    metadata |= {
        "layout": "NHWC",
        "values": "uint{}, {} to {} in, {} to {} out".format(8 * dtype.itemsize, *levels, *out_levels),
        "sizes": "any",
    }
    module = _ImageToImage(generator, levels, out_levels)
    return Graph(module, example, _IMAGE_AXES, ("image", "translated"), checks, metadata)


class _ImageToClasses(nn.Module):
    def __init__(self, model: TaskModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: Tensor) -> Tensor:
        return self.model(self.model.preprocessing.to_unit(image)).softmax(1)


class _ImageToMask(nn.Module):
    def __init__(self, model: TaskModel, frame: tuple[int, int], windows: Windows) -> None:
        super().__init__()
        self.model, self.frame, self.windows = model, frame, windows

    def forward(self, image: Tensor) -> Tensor:
        size = image.shape[1:3]
        logits = logits_of(
            image, self.model, self.model.preprocessing, window_counts(size[0], size[1], self.frame, self.windows)
        )
        return resized(logits, size).argmax(1).byte()


class _BareSegmenter(nn.Module):
    def __init__(self, model: Segmenter) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return resized(self.model.decode(self.model.encode(x))[1], x.shape[2:])


def model_graph(checkpoint: ModelCheckpoint, bare: bool, windows: Windows = "auto") -> Graph:
    model, card = checkpoint.network.eval(), checkpoint.card
    preprocessing = card.preprocessing
    channels, (height, width) = preprocessing.channels, preprocessing.size
    metadata = {"channel_order": "RGB" if channels == 3 else "grey", "classes": json.dumps(card.classes)}
    if bare:
        example, *checks = (
            signed_examples(channels, n, height, width).permute(0, 3, 1, 2).contiguous() for n in (2, 1, 3)
        )
        values = f"float32: (pixel / white - {list(preprocessing.mean)}) / {list(preprocessing.std)} in, logits out"
        metadata |= {"layout": "NCHW", "values": values, "sizes": f"height {height}, width {width}"}
        if not preprocessing.resizes_plainly:
            metadata["resizing"] = str(preprocessing)
        network = _BareSegmenter(model) if isinstance(model, Segmenter) else model.network
        return Graph(network, example, {0: "batch"}, ("input", "logits"), checks, metadata)
    dtype = torch.uint8 if preprocessing.input_range is None else torch.uint16
    levels = preprocessing.input_range or FULL_RANGE[dtype]
    sizes = (2, height + 9, width + 14), (1, height, width), (3, 2 * height + 7, width // 2 + 1)
    module: nn.Module = _ImageToClasses(model)
    output, meaning = "probabilities", "class probabilities"
    if isinstance(card, SegmenterCard):
        high, wide = card.frame
        # Traced where there are several windows each way, since one is a special case to the tracer.
        sizes = (2, 3 * high // 2 + 1, 15 * wide // 4), (1, high, wide), (1, high * 2 // 3 + 1, 2 * wide + 3)
        module, output, meaning = _ImageToMask(model, card.frame, windows), "mask", "uint8 class indices"
        metadata |= {"colours": json.dumps(card.colours), "windows": windows}
    example, *checks = (from_signed(signed_examples(channels, *size), levels, dtype) for size in sizes)
    values = "uint{}, {} to {} in, {} out".format(8 * dtype.itemsize, *levels, meaning)
    metadata |= {"layout": "NHWC", "values": values, "sizes": "any"}
    return Graph(module, example, _IMAGE_AXES, ("image", output), checks, metadata)
