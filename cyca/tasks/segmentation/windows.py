"""A segmenter on images of any size. Inference and the ONNX graph share this, so sizes may be symbolic.

The network only ever sees its own size. An image like the frames that it knows is one window, and so is any camera
frame, if those are too. A much larger or longer one is taken for a mosaic at those frames' scale, and is cut into
overlapping windows that are blended.
"""

from collections.abc import Callable, Sequence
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
type Network = Callable[[Tensor], Tensor]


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


def logits_of(pixels: Tensor, network: Network, preprocessing: Preprocessing, counts: tuple[Any, Any]) -> Tensor:
    """An NHWC batch's logits, at the network's resolution."""
    return joined(_fitted(pixels, preprocessing, counts), network, preprocessing.size, counts)


def masks_of(pixels: Tensor, network: Network, preprocessing: Preprocessing, counts: tuple[int, int]) -> Tensor:
    """NHW uint8: the best classes of `logits_of`, at full size. It holds only two rows of windows at a time."""
    (rows, columns), side, (height, width) = counts, preprocessing.size[0], pixels.shape[1:3]
    x, above, parts = _fitted(pixels, preprocessing, counts), None, []
    for row in range(rows):
        strip = logits = joined(x.narrow(2, row * _stride(side), side), network, preprocessing.size, (1, columns))
        cells, step = strip.shape[2], round(_stride(side) * strip.shape[2] / side)
        if above is not None:
            logits = _blended(torch.cat([above, strip], 2), 2, 2, cells, step)
        total = cells + (rows - 1) * step
        places = ((torch.arange(height) + 0.5) * (total / height) - 0.5).clamp(0, total - 1)
        if (own := ((places.long() + 1) // step).clamp(max=rows - 1) == row).any():
            parts.append(_best(logits, places[own] - max(row - 1, 0) * step, width))
        above = strip
    return torch.cat(parts, 1)


def _stride(side: int) -> int:
    return side * 3 // 4


def size_of_windows(size: Size, counts: tuple[Any, Any]) -> tuple[Any, Any]:
    height, width = (side + (count - 1) * _stride(side) for side, count in zip(size, counts, strict=True))
    return height, width


def counts_to_cover(image: Sequence[int], size: Size) -> tuple[int, int]:
    rows, columns = (1 + max(-((side - whole) // _stride(side)), 0) for whole, side in zip(image, size, strict=True))
    return rows, columns


def _fitted(pixels: Tensor, preprocessing: Preprocessing, counts: tuple[Any, Any]) -> Tensor:
    return preprocessing.to_unit(pixels, size_of_windows(preprocessing.size, counts))


def joined(x: Tensor, network: Network, size: Size, counts: tuple[Any, Any]) -> Tensor:
    (rows, columns), (height, width), channels = counts, size, x.shape[1]
    if isinstance(rows * columns, int) and rows * columns == 1:
        return network(x)
    for axis, count, side in (3, columns, width), (2, rows, height):
        starts = torch.arange(count, device=x.device)[:, None] * _stride(side)
        x = x.index_select(axis, (starts + torch.arange(side, device=x.device)).flatten())
    x = x.reshape(-1, channels, rows, height, columns, width).permute(0, 2, 4, 1, 3, 5)
    logits = network(x.reshape(-1, channels, height, width))
    _, classes, high, wide = logits.shape
    logits = logits.reshape(-1, rows, columns, classes, high, wide).permute(0, 3, 1, 4, 2, 5)
    logits = logits.reshape(-1, classes, rows * high, columns * wide)
    for axis, count, cells, side in (2, rows, high, height), (3, columns, wide, width):
        if not isinstance(count, int) or count > 1:
            logits = _blended(logits, axis, count, cells, round(_stride(side) * cells / side))
    return logits


def _blended(logits: Tensor, axis: int, count: Any, cells: int, step: int) -> Tensor:
    """Windows lie end to end along `axis`, and belong `step` cells apart. Where two overlap, one fades out."""
    position = torch.arange(cells + (count - 1) * step, device=logits.device).float()
    last = torch.full((), count - 1, dtype=torch.float32, device=logits.device)
    window = torch.minimum(((position + 0.5) / step).floor(), last)
    within = position - window * step
    fading = (1 - (within + 0.5) / max(cells - step, 0.5)).clamp(min=0) * window.clamp(max=1)
    own = window * cells + within
    later, earlier = (logits.index_select(axis, one.long()) for one in (own, (own - cells + step).clamp(min=0)))
    return later + (earlier - later) * (fading[:, None] if axis == 2 else fading)


def _best(logits: Tensor, places: Tensor, width: int) -> Tensor:
    """At these `places` among the rows of logits. It goes by bands, and only classes that win somewhere count."""
    winners = logits.max(1).indices.flatten().bincount().nonzero()[:, 0]
    (count, _, cells, _), bands = logits.shape, []
    at_once = FLOATS_AT_ONCE * (64 if logits.is_cuda else 1)
    for band in places.split(max(at_once // (count * len(winners) * width), 1)):
        first, last = int(band[0]), min(int(band[-1]) + 2, cells)
        # Widened while there are few rows. What is left is a blend of whole rows.
        coarse = logits[:, winners, first:last].contiguous(memory_format=torch.channels_last)
        wide = resized(coarse, (last - first, width)).permute(0, 2, 3, 1).flatten(2)
        blend = (1 - (band[:, None] - torch.arange(first, last)).abs()).relu().to(wide)
        bands.append(winners.byte()[(blend @ wide).unflatten(2, (width, -1)).max(3).indices])
    return torch.cat(bands, 1)
