"""The discriminators of image GANs."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from cyca.models.ops import Layer, TrainingOps


class PatchDiscriminator(nn.Module):
    """Isola et al.'s PatchGAN. At width 64 with three halvings, each output judges 70x70 pixels."""

    def __init__(self, channels: int, outputs: int, width: int, halvings: int, normed: bool) -> None:
        super().__init__()
        widths = [channels, *(width * min(2**level, 8) for level in range(halvings + 1))]
        self.layers = nn.ModuleList(
            Layer(*pair, 4, stride=1 + (level < halvings), norm="instance" if normed and level else "none", bias=True)
            for level, pair in enumerate(itertools.pairwise(widths))
        )
        self.head = Layer(widths[-1], outputs, 4, bias=True)
        for layer in *self.layers, self.head:
            assert isinstance(layer, Layer)
            # Without norms, the usual small weights would let the signal fade layer by layer.
            nn.init.normal_(layer.weight, std=0.02 if normed else layer.weight[0].numel() ** -0.5)
        self.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        ops = TrainingOps()
        for layer in self.layers:
            assert isinstance(layer, Layer)
            x = ops.relu(ops.conv(layer, x), 0.2)
        return ops.conv(self.head, x).float()


class FeatureDiscriminator(nn.Module):
    """A small head on each of a frozen network's maps. Spectral norms keep it from outrunning the generator."""

    def __init__(self, samples: Sequence[Tensor], outputs: int = 1, width: int = 96) -> None:
        """The `samples` of each map set its scale."""
        super().__init__()
        self.heads = nn.ModuleList()
        for level, sample in enumerate(samples):
            first = nn.Conv2d(sample.shape[1], width, 3, 1 if level else 2, 1)
            layers = first, nn.Conv2d(width, width, 3, 1, 1), nn.Conv2d(width, outputs, 1)
            one, two, last = map(spectral_norm, layers)
            self.heads.append(
                nn.Sequential(_Standardised(sample), one, nn.LeakyReLU(0.2), two, nn.LeakyReLU(0.2), last)
            )

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        return [head(one).float() for head, one in zip(self.heads, maps, strict=True)]


class _Standardised(nn.Module):
    scale: Tensor
    shift: Tensor

    def __init__(self, sample: Tensor) -> None:
        super().__init__()
        spread, mean = torch.std_mean(sample.float(), (0, 2, 3), keepdim=True)
        self.register_buffer("scale", 1 / (spread + 0.2 * spread.mean() + 1e-6))
        self.register_buffer("shift", -mean * self.scale)

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.shift, x, self.scale)
