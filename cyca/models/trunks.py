"""ResNet-18 up to its third stage, in a generator's operations, so that every fast path can run it."""

import itertools
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from cyca.models.ops import Layer, Ops

WIDTH = 64  # of the pretrained one


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = Layer(inputs, outputs, 3, stride=stride, reflect=True, bias=True)
        self.second = Layer(outputs, outputs, 3, reflect=True, bias=True)
        self.skip = Layer(inputs, outputs, 1, stride=stride, bias=True) if stride > 1 else None

    def run[Map](self, ops: Ops[Map], x: Map) -> Map:
        change = ops.conv(self.second, ops.relu(ops.conv(self.first, x)))
        return ops.relu(ops.add(x if self.skip is None else ops.conv(self.skip, x), change))


class Trunk(nn.Module):
    """For colour images in -1..1. It is never trained, and it mirrors borders, where zeros would draw a frame."""

    def __init__(self, width: int = WIDTH) -> None:
        super().__init__()
        self.widths = width, width, 2 * width, 4 * width
        self.stem = Layer(3, width, 7, stride=2, reflect=True, bias=True)
        self.stages: Any = nn.ModuleList(
            nn.ModuleList([_Block(inputs, outputs), _Block(outputs, outputs)])
            for inputs, outputs in itertools.pairwise(self.widths)
        )
        self.requires_grad_(False)

    def run[Map](self, ops: Ops[Map], x: Map) -> list[Map]:
        """Maps at a half, a quarter, an eighth and a sixteenth of the size."""
        maps = [ops.relu(ops.conv(self.stem, x))]
        x = ops.pool(maps[0])
        for first, second in self.stages:
            maps.append(x := second.run(ops, first.run(ops, x)))
        return maps

    @torch.no_grad()
    def load(self, weights: bool | Path) -> None:
        """With the batch norms and ImageNet's normalisation folded in."""
        from cyca.models.backbones import IMAGENET_MEAN, IMAGENET_STD
        from cyca.models.textures import resnet18

        network = resnet18(weights)
        pairs = [(self.stem, network.conv1, network.bn1)]
        theirs = (*network.layer1, *network.layer2, *network.layer3)
        for ours, block in zip(itertools.chain(*self.stages), theirs, strict=True):
            pairs += [(ours.first, block.conv1, block.bn1), (ours.second, block.conv2, block.bn2)]
            pairs += [(ours.skip, *block.downsample)] if ours.skip else []
        for layer, conv, norm in pairs:
            statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            weight, bias = fuse_conv_bn_weights(conv.weight, None, *statistics)
            if layer is self.stem:
                mean, std = (torch.tensor(one).view(3, 1, 1) for one in (IMAGENET_MEAN, IMAGENET_STD))
                weight, bias = weight / (2 * std), bias + (weight * (0.5 - mean) / std).sum((1, 2, 3))  # type: ignore[assignment]
            layer.load_state_dict({"weight": weight, "bias": bias})
