"""Classifiers for small images. They need no download."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cyca.models.tiny_convolutions import TinyConv2d

Size = tuple[int, int]


def conv_block(
    inputs: int, outputs: int, kernel: int = 3, stride: int = 1, padding: int | None = None
) -> nn.Sequential:
    conv = TinyConv2d(inputs, outputs, kernel, stride, kernel // 2 if padding is None else padding, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def _pooled(block: nn.Sequential) -> tuple[nn.Module, nn.Module]:
    """The ReLU comes after the pooling, which gives the same for a quarter of the work."""
    return block[:2], nn.Sequential(nn.MaxPool2d(2, ceil_mode=True), nn.ReLU())


class Compact(nn.Module):
    """Sees each image standardised, which it learns from several times faster. What that removes, the mean colour and
    the contrast, joins the features later, because classes may differ by it."""

    def __init__(self, classes: int, channels: int, size: Size) -> None:
        super().__init__()
        stride = max(round(max(size) / 16), 2)
        self.body = nn.Sequential(
            conv_block(channels, 32, 2 * stride + 1, stride),
            *_pooled(conv_block(32, 64)),
            conv_block(64, 96),
            *_pooled(conv_block(96, 96)),
            nn.Flatten(),
        )
        cells = -(-size[0] // (4 * stride)) * -(-size[1] // (4 * stride))
        self.shape = nn.Linear(96 * cells, 192, bias=False)
        self.tone = nn.Linear(channels + 1, 192, bias=False)
        self.head = nn.Sequential(nn.BatchNorm1d(192), nn.ReLU(), nn.Linear(192, classes))

    def forward(self, x: Tensor) -> Tensor:
        mean = x.mean((2, 3), keepdim=True)
        contrast = ((x - mean).square().mean((1, 2, 3), keepdim=True) + 1e-3).sqrt()
        tone = torch.cat([mean, contrast], 1).flatten(1)
        return self.head(self.shape(self.body((x - mean) / contrast)) + self.tone(tone))


def _two_convolutions(channels: int, widths: Size, size: Size) -> tuple[list[nn.Module], int]:
    layers: list[nn.Module] = []
    for inputs, outputs in (channels, widths[0]), widths:
        layers += [nn.Conv2d(inputs, outputs, 5), nn.MaxPool2d(2), nn.ReLU()]
    height, width = (((side - 4) // 2 - 4) // 2 for side in size)
    return [*layers, nn.Flatten()], widths[1] * height * width


def _lenet(classes: int, channels: int, size: Size) -> nn.Module:
    layers, width = _two_convolutions(channels, (20, 50), size)
    return nn.Sequential(*layers, nn.Linear(width, 500), nn.ReLU(), nn.Dropout(), nn.Linear(500, classes))


def _convnet(classes: int, channels: int, size: Size) -> nn.Module:
    layers, width = _two_convolutions(channels, (64, 128), size)
    layers += [nn.Linear(width, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(1024, classes))


def _dtn(classes: int, channels: int, size: Size) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs, dropout in (channels, 64, 0.1), (64, 128, 0.3), (128, 256, 0.5):
        layers += [nn.Conv2d(inputs, outputs, 5, 2, 2), nn.BatchNorm2d(outputs), nn.Dropout2d(dropout), nn.ReLU()]
    width = 256 * -(-size[0] // 8) * -(-size[1] // 8)
    layers += [nn.Flatten(), nn.Linear(width, 512), nn.BatchNorm1d(512), nn.ReLU(), nn.Dropout()]
    return nn.Sequential(*layers, nn.Linear(512, classes))


class SmallNetwork(NamedTuple):
    build: Callable[[int, int, Size], nn.Module]
    channels: int = 3
    size: Size | None = None  # the paper's; None follows the data
    mean: float = 0.5
    std: float = 0.5


SMALL_NETWORKS = {
    "compact": SmallNetwork(Compact),
    "lenet": SmallNetwork(_lenet, 1, (28, 28)),  # ADDA's and CyCADA's, for MNIST and USPS
    "dtn": SmallNetwork(_dtn, 3, (32, 32)),  # CyCADA's, for SVHN
    "convnet": SmallNetwork(_convnet, 3, (32, 32), 0.0, 1.0),  # M-ADA's
}
