"""Features of a pretrained network. The early ones answer to edges and textures, and the last to objects."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cyca.io.pixels import resize_image
from cyca.models.backbones import IMAGENET_MEAN, IMAGENET_STD
from cyca.models.providers import timm

NETWORK = "resnet18.a1_in1k"


def resnet18(weights: bool | Path) -> Any:
    return timm.build(NETWORK, 0, 3, (224, 224), weights).eval()


class EarlyFeatures(nn.Module):
    """ResNet-18's first stage, for images in 0..1."""

    width = 64
    mean: Tensor
    std: Tensor

    def __init__(self, weights: bool | Path = True) -> None:
        super().__init__()
        self.layers = self._layers_of(resnet18(weights))
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(IMAGENET_STD).view(3, 1, 1))
        self.eval().requires_grad_(False)

    def _layers_of(self, network: Any) -> nn.Module:
        return nn.Sequential(network.conv1, network.bn1, network.act1, network.maxpool, network.layer1)

    def forward(self, x: Tensor) -> Tensor:
        x = (resize_image(x, 3, x.shape[2:]) - self.mean) / self.std
        return self.layers(x.contiguous(memory_format=torch.channels_last))


class Semantics(EarlyFeatures):
    """One vector for each image."""

    def _layers_of(self, network: Any) -> nn.Module:
        return network
