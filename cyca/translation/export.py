"""A generator as an ONNX graph."""

import torch
from torch import Tensor, nn

from cyca.inference.onnx_graphs import IMAGE_AXES, Graph, signed_examples
from cyca.io.pixels import FULL_RANGE, Range, from_signed, pad_for, to_signed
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
    return Graph(module, example, IMAGE_AXES, ("image", "translated"), checks, metadata)
