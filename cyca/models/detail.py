"""The decoder that sees every pixel: a backbone's maps say what is where, and a light U-Net draws it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cyca.models.decoder import resized
from cyca.models.small import conv_block

WIDTH, DROPOUT = 160, 0.15  # on the backbone's grid
HALF, QUARTER, EIGHTH = 32, 48, 64  # widths, at these fractions of the image's size
BLUR = 8  # pixels of the cells whose neighbourhood gives the local mean
LEAST_CONTRAST = 0.02  # so that a blank image is not stretched into noise
JITTER, DIMMING = 0.1, 1.4  # logarithms of contrast. Shadows and the rim of a lens dim parts of an image.


def detail_of(x: Tensor) -> Tensor:
    """An image less its local mean, at unit contrast. It carries edges, and little of a domain's light and colours."""
    x = x.float()
    mean = F.avg_pool2d(F.pad(F.avg_pool2d(x, BLUR), [1] * 4, mode="replicate"), 3, 1)
    x = x - resized(mean, x.shape[2:])
    return x / (2 * x.abs().mean((2, 3), keepdim=True) + LEAST_CONTRAST)


class DetailDecoder(nn.Module):
    """Its first layer folds 2x2 pixels into channels and its last unfolds them, which is what keeps it light."""

    def __init__(self, widths: Sequence[int], channels: int, classes: int) -> None:
        super().__init__()
        self.dropout = nn.Dropout2d(DROPOUT)
        self.lateral = conv_block(sum(widths), WIDTH, 1)
        self.mix = conv_block(WIDTH, WIDTH, 1)
        self.coarse = nn.Conv2d(WIDTH, classes + QUARTER, 1)
        self.to_half = nn.Sequential(
            nn.Conv2d(channels, HALF, 4, 2, 1, bias=False), nn.BatchNorm2d(HALF), nn.ReLU(True), conv_block(HALF, HALF)
        )
        self.to_quarter = conv_block(HALF, QUARTER, 3, 2)
        self.at_eighth = nn.Sequential(
            conv_block(QUARTER, EIGHTH, 3, 2), conv_block(EIGHTH, EIGHTH), nn.Conv2d(EIGHTH, QUARTER, 1)
        )
        self.from_quarter = nn.Sequential(conv_block(QUARTER, QUARTER), nn.Conv2d(QUARTER, HALF, 1))
        self.from_half = nn.Sequential(conv_block(HALF, HALF), nn.Conv2d(HALF, 4 * classes, 1), nn.PixelShuffle(2))

    def forward(self, maps: Sequence[Tensor], detail: Tensor) -> tuple[Tensor, Tensor]:
        """Features on the maps' grid, and logits at the size of `detail`, whose sides are even."""
        features = self.lateral(self.dropout(torch.cat(list(maps), 1)))
        features = features + self.mix(features)
        coarse = self.coarse(features)
        half = self.to_half(_jittered(detail) if self.training else detail)
        quarter = self.to_quarter(half)
        size = quarter.shape[2:]
        quarter = quarter + resized(self.at_eighth(quarter), size) + resized(coarse[:, :QUARTER], size)
        fine = self.from_half(half + resized(self.from_quarter(quarter), half.shape[2:]))
        return features, (fine + resized(coarse[:, QUARTER:], fine.shape[2:])).float()


def _jittered(detail: Tensor) -> Tensor:
    """In other colours, at another contrast and with noise, since a cache holds only a few views of each image."""
    count, channels, height, width = detail.shape
    mixing = torch.eye(channels, device=detail.device) + JITTER * detail.new_empty(count, channels, channels).normal_()
    dimming = DIMMING * detail.new_empty(count, 1, 1).uniform_() ** 2
    mixing = mixing * (JITTER * detail.new_empty(count, 1, 1).normal_() - dimming).exp()
    noise = detail.new_empty(count, height * width, 1).normal_() * detail.new_empty(count, 1, 1).uniform_(0, JITTER / 2)
    rows = detail.permute(0, 2, 3, 1).flatten(1, 2) @ mixing + noise
    return rows.unflatten(1, (height, width)).permute(0, 3, 1, 2)
