"""Other libraries' segmenters as `Segmenter`s. Each network is left as it is, under its own keys."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from cyca.models.base import Preprocessing
from cyca.models.hooks import before, input_of
from cyca.models.segmenter import Segmenter
from cyca.models.small import Size


def class_logits(outputs: Tensor) -> Tensor:
    """A lone output is the second of two classes. The softmax of these logits is its sigmoid."""
    outputs = outputs.float()
    return torch.cat([-outputs, outputs], 1) / 2 if outputs.shape[1] == 1 else outputs


class TorchvisionSegmenter(Segmenter):
    """FCN and DeepLabV3. The first layer of the head is most of that head's work, so it counts as the backbone's."""

    network: Any

    @property
    def head(self) -> nn.Module:
        return nn.Sequential(*list(self.network.classifier)[1:])

    def encode(self, x: Tensor) -> list[Tensor]:
        return [self.network.classifier[0](self.network.backbone(x)["out"])]

    def decode(self, maps: list[Tensor]) -> tuple[Tensor, Tensor]:
        features = nn.Sequential(*list(self.network.classifier)[1:-1])(maps[0])
        return features, class_logits(self.network.classifier[-1](features))


class LrasppSegmenter(Segmenter):
    network: Any

    @property
    def head(self) -> nn.Module:
        return self.network.classifier

    def encode(self, x: Tensor) -> list[Tensor]:
        maps = self.network.backbone(x)
        return [maps["low"], maps["high"]]

    def decode(self, maps: list[Tensor]) -> tuple[Tensor, Tensor]:
        return _through(self.head, self.network.classifier.high_classifier, {"low": maps[0], "high": maps[1]})


class SmpSegmenter(Segmenter):
    """Its last activation and any classification head are not run."""

    network: Any

    @property
    def head(self) -> nn.Module:
        return nn.ModuleList([self.network.decoder, self.network.segmentation_head])

    def encode(self, x: Tensor) -> list[Tensor]:
        return [one for one in self.network.encoder(x) if one.shape[1]]

    def decode(self, maps: list[Tensor]) -> tuple[Tensor, Tensor]:
        maps = list(maps)
        if self.network.encoder.out_channels[1] == 0:  # an encoder that starts at a quarter has an empty map at half
            count, _, height, width = maps[0].shape
            maps.insert(1, maps[1].new_empty(count, 0, height // 2, width // 2))
        features, (convolution, upsampling, _) = self.network.decoder(maps), self.network.segmentation_head
        return features, class_logits(upsampling(convolution(features).float()))


class TransformersSegmenter(Segmenter):
    """The maps are whatever its head is given. An auxiliary head is not run."""

    def __init__(self, network: nn.Module, preprocessing: Preprocessing, head: str, takes_crops: bool) -> None:
        super().__init__(network, preprocessing)
        self._head, self.takes_crops = head, takes_crops

    @property
    def head(self) -> nn.Module:
        return self.network.get_submodule(self._head)

    def encode(self, x: Tensor) -> list[Tensor]:
        maps = input_of(self.head, lambda: self.network(x))
        return [maps] if isinstance(maps, Tensor) else list(maps)

    def decode(self, maps: list[Tensor]) -> tuple[Tensor, Tensor]:
        convolutions = [module for module in self.head.modules() if isinstance(module, nn.Conv2d)]
        last = getattr(self.head, "classifier", convolutions[-1])
        return _through(self.head, last, maps if len(maps) > 1 else maps[0])

    def for_crops(self, size: Size) -> Segmenter:
        return super().for_crops(size) if self.takes_crops else copy.deepcopy(self).requires_grad_(False)


def _through(head: nn.Module, last: nn.Module, maps: Any) -> tuple[Tensor, Tensor]:
    """What the head's `last` layer gets, and the logits."""
    features: list[Tensor] = []
    with before(last, lambda _, inputs: features.append(inputs[0])):
        outputs = head(maps)
    return features[-1], class_logits(outputs)
