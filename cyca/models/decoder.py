"""The light decoder that turns any backbone's maps into a segmentation."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cyca.models.small import Size, conv_block

DETAIL_WIDTH = 32
SNAPPING_STEPS, SNAPPING_SOFTNESS = (4, 2, 1, 1), 0.25


def resized(x: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(x, list(size), mode="bilinear")


def pooled(x: Tensor, size: Sequence[int]) -> Tensor:
    """Averaged onto a grid. Apple's GPUs do that only where the cells divide the map."""
    uneven = x.is_mps and any(side % cells for side, cells in zip(x.shape[2:], size, strict=True))
    return F.adaptive_avg_pool2d(x.cpu() if uneven else x, (size[0], size[1])).to(x.device)


class Decoder(nn.Module):
    """The maps say what is where, on a coarse grid. The image's fine detail then says where the borders run.

    That detail has its local mean removed, so it carries edges and little of a domain's colours.
    """

    def __init__(self, widths: Sequence[int], channels: int, classes: int, width: int, dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout2d(dropout)
        self.laterals = nn.ModuleList(
            nn.Sequential(nn.Conv2d(inputs, width, 1, bias=False), nn.BatchNorm2d(width)) for inputs in widths
        )
        self.mix = conv_block(width, width, 1)
        self.coarse = nn.Conv2d(width, classes + DETAIL_WIDTH, 1)
        self.edges = nn.Sequential(
            nn.Conv2d(channels, DETAIL_WIDTH, 4, 2, 1), nn.ReLU(True), nn.Conv2d(DETAIL_WIDTH, DETAIL_WIDTH, 3, 1, 1)
        )
        self.fine = nn.Sequential(
            nn.ReLU(True),
            nn.Conv2d(DETAIL_WIDTH, DETAIL_WIDTH, 3, 1, 1),
            nn.ReLU(True),
            nn.Conv2d(DETAIL_WIDTH, classes, 1),
        )

    def forward(self, maps: Sequence[Tensor], image: Tensor) -> tuple[Tensor, Tensor]:
        """Features on the first map's grid, and logits at half the size of `image`."""
        first, *others = (lateral(self.dropout(one)) for lateral, one in zip(self.laterals, maps, strict=True))
        for other in others:
            first = first + (other if other.shape == first.shape else resized(other, first.shape[2:]))
        features = F.relu(first)
        features = features + self.mix(features)
        edges = self.edges(2 * (image - resized(F.avg_pool2d(image, 8, ceil_mode=True), image.shape[2:])))
        coarse = resized(self.coarse(features), edges.shape[2:])
        return features, (coarse[:, DETAIL_WIDTH:] + self.fine(edges + coarse[:, :DETAIL_WIDTH])).float()


def snapped(logits: Tensor, image: Tensor) -> Tensor:
    """Log-probabilities, averaged over neighbours of a like colour, so that borders follow the image's edges."""
    guide, shares = F.avg_pool2d(image.float(), 2).contiguous(), logits.contiguous().softmax(1)
    for step in SNAPPING_STEPS:
        gaps = torch.cat([(other - guide).abs().mean(1, keepdim=True) for other in _neighbours(guide, step)], 1)
        weights = (gaps / (-SNAPPING_SOFTNESS * gaps.mean(1, keepdim=True) - 0.01)).softmax(1).split(1, 1)
        neighbours = _neighbours(shares, step)
        shares = neighbours[0] * weights[0]
        for other, weight in zip(neighbours[1:], weights[1:], strict=True):
            shares = shares.addcmul_(other, weight)
    return (shares + 1e-8).log()


def _neighbours(x: Tensor, step: int) -> list[Tensor]:
    height, width = x.shape[2:]
    padded, offsets = F.pad(x, [step] * 4, mode="replicate"), (0, step, 2 * step)
    return [padded[:, :, top : top + height, left : left + width] for top in offsets for left in offsets]


class CompactBackbone(nn.Module):
    """Learns from nothing. It keeps more resolution in a small image."""

    widths, takes_crops = (48, 64, 96), True

    def __init__(self, channels: int, size: Size) -> None:
        super().__init__()
        stride = 2 if max(size) > 128 else 1
        self.strides = 4 * stride, 8 * stride, 16 * stride
        self.stem = nn.Sequential(conv_block(channels, 16, 3, stride), conv_block(16, 32, 3, 2))
        self.stages = nn.ModuleList(
            nn.Sequential(conv_block(inputs, outputs, 3, 2), conv_block(outputs, outputs))
            for inputs, outputs in zip((32, *self.widths), self.widths, strict=False)
        )

    def forward(self, x: Tensor) -> list[Tensor]:
        maps = [self.stem(x)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]
