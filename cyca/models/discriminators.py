"""The discriminator of an image GAN."""

import itertools

import torch
from torch import Tensor, nn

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
