"""The kernels in plain PyTorch, for any device."""

import torch
from torch import Tensor
from torch.nn import functional as F

from cyca.io.pixels import Range, from_signed
from cyca.models.ops import repainted


def from_pixels(pixels: Tensor, beyond: Tensor, centre: Tensor | float, scale: float) -> Tensor:
    """`(pixels - centre) * scale` in float32, with the columns that `beyond` names added on the right."""
    if len(beyond):
        # PyTorch cannot index uint16, so it is moved as int16.
        moved = pixels.view(torch.int16) if pixels.dtype == torch.uint16 else pixels
        pixels = torch.cat([moved, moved.index_select(2, beyond)], 2).view(pixels.dtype)
    return pixels.float().sub_(centre).mul_(scale)


def to_pixels(y: Tensor, levels: Range, out: Tensor, start: int) -> None:
    """Write values from -1 to 1 to the rows of `out` from `start` on, less the columns that it lacks."""
    out[:, start : start + y.shape[1]] = from_signed(y[:, :, : out.shape[2]], levels, out.dtype)


def row_moments(x: Tensor) -> Tensor:
    """[N, H, 4, C]: the mean, variance, minimum and maximum of each row and channel.

    Rows can be merged later, so an image has the same statistics whole and in tiles.
    """
    mean = x.mean(2, keepdim=True, dtype=torch.float32)
    variance = (x - mean).square_().mean(2)
    return torch.stack([mean[:, :, 0], variance, x.amin(2).float(), x.amax(2).float()], 2)


def standardising_affine(moments: Tensor, learned: Tensor, epsilon: float | Tensor) -> Tensor:
    """[N, 2, C]: the scale and shift that standardise each image, then apply a `learned` [2, C] scale and shift."""
    mean, within = moments[:, :, 0].mean(1), moments[:, :, 1].mean(1)
    between = (moments[:, :, 0] - mean[:, None]).square_().mean(1)
    scale = learned[0] * (within + between + epsilon).rsqrt_()
    return torch.stack([scale, learned[1] - mean * scale], 1)


def activate(
    x: Tensor, affine: Tensor, slope: float, out: Tensor, channel: int = 0, skip: Tensor | None = None
) -> None:
    """Write `leaky_relu(x * affine[:, 0] + affine[:, 1], slope) + skip` to `out`, from `channel` on.

    Where `out` is larger than `x`, the border is filled by reflection. An 8-bit `out` is rounded to nearest.
    """
    y = F.leaky_relu_(torch.addcmul(affine[:, None, None, 1], x, affine[:, None, None, 0]), slope)
    if skip is not None:
        y += skip
    if not out.is_floating_point():
        y.round_().clamp_(torch.iinfo(out.dtype).min, torch.iinfo(out.dtype).max)
    pad = (out.shape[1] - x.shape[1]) // 2
    height, width, channels = x.shape[1:]
    out = out[..., channel : channel + channels]
    out[:, pad : pad + height, pad : pad + width] = y
    if pad:
        out[:, :, :pad] = out[:, :, pad + 1 : 2 * pad + 1].flip(2)
        out[:, :, -pad:] = out[:, :, -2 * pad - 1 : -pad - 1].flip(2)
        out[:, :pad] = out[:, pad + 1 : 2 * pad + 1].flip(1)
        out[:, -pad:] = out[:, -2 * pad - 1 : -pad - 1].flip(1)


def repaint(x: Tensor, above: int, coefficients: Tensor, places: Tensor, channels: int, gain: float = 1) -> Tensor:
    """The light generator's output for rows of `x / gain` from `above` on, each at its place in the `coefficients`.

    `x` and the result are NCHW, since they have few channels.
    """
    cells, below = coefficients.shape[1], x.shape[2] - above - len(places)
    # Widened while there are few rows. What is left is a blend of whole rows.
    wide = F.interpolate(coefficients.permute(0, 3, 1, 2).contiguous(), (cells, x.shape[3]), mode="bilinear")
    blend = (1 - (places[:, None] - torch.arange(cells, device=x.device)).abs()).relu()
    y = repainted((x / gain).contiguous(), F.pad(blend, (0, 0, above, below)) @ wide, channels)
    return y[:, :, above : above + len(places)].clamp_(-1, 1)
