"""Early features of a pretrained network, which answer to edges and textures and know little of objects."""

from pathlib import Path

import torch
from torch import Tensor, nn

from cyca.io.pixels import resize_image
from cyca.models.backbones import IMAGENET_MEAN, IMAGENET_STD
from cyca.models.providers import timm

NETWORK = "resnet18.a1_in1k"


class EarlyFeatures(nn.Module):
    """ResNet-18's first stage, for images in 0..1."""

    width = 64
    mean: Tensor
    std: Tensor

    def __init__(self, weights: bool | Path = True) -> None:
        super().__init__()
        network = timm.build(NETWORK, 0, 3, (224, 224), weights)
        self.layers = nn.Sequential(network.conv1, network.bn1, network.act1, network.maxpool, network.layer1)
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(IMAGENET_STD).view(3, 1, 1))
        self.eval().requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        x = (resize_image(x, 3, x.shape[2:]) - self.mean) / self.std
        return self.layers(x.contiguous(memory_format=torch.channels_last))
