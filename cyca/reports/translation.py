"""Sample sheets: images beside what was made of them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from cyca.io.images import Image, encode
from cyca.io.pixels import resize_image

SHEET_WIDTH = 1440


def sheet(rows: Sequence[Tensor]) -> Tensor:
    """One CHW uint8 image of batches in 0..1, one below the other. Small images are enlarged without smoothing."""
    height, width = rows[0].shape[2:]
    across = min(max(SHEET_WIDTH // max(width, 90), 3), *map(len, rows))
    scale = SHEET_WIDTH / max(across, 3) / width
    size = (round(height * scale), round(width * scale)) if scale < 1 else (height * int(scale), width * int(scale))
    lines = []
    for row in rows:
        x = resize_image(row[:across].float().cpu(), 3, size if scale < 1 else (height, width))
        lines.append(torch.cat(list(F.pad(F.interpolate(x, size), (0, 2, 0, 2), value=1)), 2))
    return (torch.cat(lines, 1).nan_to_num().clamp(0, 1) * 255).round().byte()


def as_png(x: Tensor) -> bytes:
    return encode(Image(x.permute(1, 2, 0).contiguous().numpy()), "png")
