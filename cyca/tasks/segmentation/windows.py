"""A segmenter on images of any size. Inference and the ONNX graph share this, so sizes may be symbolic.

The network only ever sees its own size. An image like the frames that it knows is one window, and so is any camera
frame, if those are too. A much larger or longer one is taken for a mosaic at those frames' scale, and is cut into
overlapping windows whose middles are joined.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cyca.config.options import Windows
from cyca.models.base import Preprocessing
from cyca.models.decoder import resized
from cyca.models.small import Size

MOST_AREA, MOST_STRETCH = 13, 2  # of one window, against a known frame
# Cameras give oblong frames, from 160x120 to about 64 megapixels. Tiles of a larger sheet are nearly always square.
LEAST_CAMERA_SIDE, MOST_CAMERA_AREA = 120, 2**26
FLOATS_AT_ONCE = 2**20


def window_counts(height: Any, width: Any, frame: Size, windows: Windows) -> tuple[Any, Any]:
    """Windows overlap by a quarter."""
    most = MOST_AREA * frame[0] * frame[1]
    if min(frame) >= LEAST_CAMERA_SIDE and _is_oblong(*frame):
        most = torch.sym_max(most, MOST_CAMERA_AREA * _is_oblong(height, width))
    excess = torch.sym_max(height * width - most, 0)
    for one, other in (height * frame[1], width * frame[0]), (width * frame[0], height * frame[1]):
        excess += torch.sym_max(one - MOST_STRETCH * other, 0)
    cut = torch.sym_min(excess, 1) if windows == "auto" else int(windows == "always")
    rows, columns = (
        1 + cut * torch.sym_max((8 * side + known) // (6 * known) - 1, 0)
        for side, known in zip((height, width), frame, strict=True)
    )
    return rows, columns


def _is_oblong(height: Any, width: Any) -> Any:
    """1 where one side is over six fifths of the other, or else 0."""
    beyond = 5 * torch.sym_max(height, width) - 6 * torch.sym_min(height, width)
    return torch.sym_min(torch.sym_max(beyond, 0), 1)


def logits_of(
    pixels: Tensor, network: Callable[[Tensor], Tensor], preprocessing: Preprocessing, counts: tuple[Any, Any]
) -> Tensor:
    """An NHWC batch's logits, at some lower resolution."""
    (rows, columns), (height, width) = counts, preprocessing.size
    down, across = height * 3 // 4, width * 3 // 4
    x = preprocessing.to_unit(pixels, (height + (rows - 1) * down, width + (columns - 1) * across))
    if isinstance(rows * columns, int) and rows * columns == 1:
        return network(x)
    for axis, count, side, step in (3, columns, width, across), (2, rows, height, down):
        starts = torch.arange(count, device=x.device)[:, None] * step
        x = x.index_select(axis, (starts + torch.arange(side, device=x.device)).flatten())
    x = x.reshape(-1, x.shape[1], rows, height, columns, width).permute(0, 2, 4, 1, 3, 5)
    logits = network(x.reshape(-1, preprocessing.channels, height, width))
    _, classes, high, wide = logits.shape
    logits = logits.reshape(-1, rows, columns, classes, high, wide).permute(0, 3, 1, 4, 2, 5)
    logits = logits.reshape(-1, classes, rows * high, columns * wide)
    for axis, count, cells, spacing in (2, rows, high, down * high / height), (3, columns, wide, across * wide / width):
        logits = logits.index_select(axis, _middles(count, cells, spacing, x.device))
    return logits


def _middles(count: Any, cells: int, step: float, device: torch.device) -> Tensor:
    """For each cell of the whole, its place in the window whose middle is nearest. Windows start `step` cells apart."""
    total = cells + (count - 1) * round(step)
    last = torch.full((), count - 1, dtype=torch.float32, device=device)
    position = (torch.arange(total, device=device) + 0.5) * ((cells + last * step) / (cells + last * round(step)))
    window = torch.minimum(((position - cells / 2) / step).round().clamp(min=0), last)
    return (window * cells + (position - window * step).floor().clamp(0, cells - 1)).long()


def mask_of(logits: Tensor, size: Size) -> Tensor:
    """NHW uint8: the best class at full size. It goes by bands of rows, and only classes that win somewhere count."""
    winners = logits.max(1).indices.flatten().bincount().nonzero()[:, 0]
    (count, _, cells, _), (height, width) = logits.shape, size
    places, bands = ((torch.arange(height) + 0.5) * (cells / height) - 0.5).clamp(0, cells - 1), []
    at_once = FLOATS_AT_ONCE * (64 if logits.is_cuda else 1)
    for band in places.split(max(at_once // (count * len(winners) * width), 1)):
        first, last = int(band[0]), min(int(band[-1]) + 2, cells)
        # Widened while there are few rows. What is left is a blend of whole rows.
        coarse = logits[:, winners, first:last].contiguous(memory_format=torch.channels_last)
        wide = resized(coarse, (last - first, width)).permute(0, 2, 3, 1).flatten(2)
        blend = (1 - (band[:, None] - torch.arange(first, last)).abs()).relu().to(wide)
        bands.append(winners.byte()[(blend @ wide).unflatten(2, (width, -1)).max(3).indices])
    return torch.cat(bands, 1)
