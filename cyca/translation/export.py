"""A generator as an ONNX graph."""

import torch
from torch import Tensor, nn

from cyca.inference.onnx_graphs import (
    IMAGE_AXES,
    Graph,
    InRange,
    channel_order,
    examples_in,
    signed_examples,
    values_in,
)
from cyca.io.levels import AnyRange, ends, for_bands, is_per_band, shown
from cyca.io.pixels import Range, from_signed, levels_of, pad_for, to_signed
from cyca.models.checkpoints.format import GeneratorCheckpoint
from cyca.models.generators import Generator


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


class _ScanToScan(nn.Module):
    """As `translate` does, it keeps what lies beyond the range, and the gaps."""

    def __init__(self, inner: nn.Module, given: AnyRange, made: AnyRange) -> None:
        super().__init__()
        self.inner, self.given, self.made = inner, InRange(given), InRange(made)
        self.span = ends(made)[1]

    def forward(self, image: Tensor) -> Tensor:
        unit = self.given(image)
        y = self.inner(seen := unit.clamp(0, 1))
        if y.shape[3] != image.shape[3]:
            return self.made.restored(y)
        return torch.where(image.isnan(), image, self.made.restored(y + (unit - seen)))


def generator_graph(checkpoint: GeneratorCheckpoint, bare: bool) -> Graph:
    generator, intensities = checkpoint.network, checkpoint.card.preprocessing
    channels, multiple = generator.shape.in_channels, generator.multiple
    metadata = {"channel_order": channel_order(channels)}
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
    given, made = intensities.input_range, intensities.output_range
    if channels not in (1, 3):
        given = for_bands(given or (0, 255), channels)
    sizes = (2, 2 * unit + 5, 3 * unit + 6), (1, 64, 64), (3, 45, unit + 39)
    example, *checks = (examples_in(given, channels, size) for size in sizes)
    module: nn.Module = _ImageToImage(generator, *(levels_of(example.dtype, one) for one in (given, made)))
    if given and is_per_band(given):
        module, out = _ScanToScan(module, given, made or given), shown(made or given)
    else:
        out = "{} to {}".format(*levels_of(example.dtype, made))
    metadata |= {"layout": "NHWC", "values": f"{values_in(given)} in, {out} out", "sizes": "any"}
    return Graph(module, example, IMAGE_AXES, ("image", "translated"), checks, metadata)
