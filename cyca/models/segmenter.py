"""Segmenters as `TaskModel`s: our decoder over a backbone, or torchvision's FCN and DeepLabV3."""

import math
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cyca.errors import UsageError
from cyca.models.attention import fast_attention
from cyca.models.backbones import Architecture, build_network, timm_config
from cyca.models.base import Preprocessing, TaskModel, trace_work
from cyca.models.decoder import CompactBackbone, Decoder, resized, snapped
from cyca.models.small import Size

TORCHVISION_SEGMENTERS = (
    "fcn_resnet50",
    "fcn_resnet101",
    "deeplabv3_resnet50",
    "deeplabv3_resnet101",
    "deeplabv3_mobilenet_v3_large",
)


class Segmenter(TaskModel):
    """Gives maps of features and logits that are smaller than the image. It is frozen up to its head, or not at all."""

    takes_crops = True
    snaps = False
    unit = 32  # of such crops' sides

    def encode(self, x: Tensor) -> list[Tensor]:
        raise NotImplementedError

    def decode(self, maps: list[Tensor]) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def read(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.decode(self.encode(self.standardise(x)))

    def forward(self, x: Tensor) -> Tensor:
        return self.read(x)[1]

    def for_crops(self, size: Size) -> Segmenter:
        """Make this model take small crops, and give its plain logits, which have useful gradients."""
        inner: Any = None if self.takes_crops else self.network.get_submodule("backbone.model")
        if inner is None or hasattr(inner, "set_input_size"):
            size = _scaled(size, math.prod(size), self.unit, 2)
            if inner is not None:
                inner.set_input_size(size)
            self.preprocess_as(self.preprocessing.model_copy(update={"size": size}))
        self.snaps = False
        return self.requires_grad_(False)

    def macs(self) -> float:
        if self.takes_crops:  # a small crop says the same sooner
            side, (height, width) = 2 * self.unit, self.preprocessing.size
            return (
                trace_work(self, self.example(1)[..., :side, :side])[-1][1]
                * max(height / side, 1)
                * max(width / side, 1)
            )
        return trace_work(self, self.example(1))[-1][1]

    def freeze(self, trained_macs: float) -> None:
        if (macs := self.macs()) > trained_macs:
            head = set(self.head.modules())
            self._frozen = [module for module in self.network.modules() if module not in head]
            self.network.requires_grad_(False)
            self.head.requires_grad_(True)
            self.frozen_macs = macs
            self.train(self.training)
            with torch.no_grad():
                maps = self.encode(self.standardise(self.example(1)))
            rows = min(one.shape[2] for one in maps)
            self._folds = [(one.shape[1], round(one.shape[2] / rows)) for one in maps]

    def frozen_forward(self, x: Tensor) -> Tensor:
        """The maps in one tensor: each is folded onto the coarsest grid, where its pixels become channels."""
        if not self.frozen_macs:
            return x
        with torch.no_grad():
            maps = self.encode(self.standardise(x))
        rows, columns = min(one.shape[2:] for one in maps)
        fitted = [
            one if one.shape[2:] == (fold * rows, fold * columns) else resized(one, (fold * rows, fold * columns))
            for one, (_, fold) in zip(maps, self._folds, strict=True)
        ]
        parts = [F.pixel_unshuffle(one, fold) for one, (_, fold) in zip(fitted, self._folds, strict=True)]
        return torch.cat(parts, 1).contiguous(memory_format=torch.channels_last)

    def maps(self, x: Tensor) -> list[Tensor]:
        """The encoder's maps, from what `frozen_forward` gave."""
        if not self.frozen_macs:
            return self.encode(self.standardise(x))
        parts = x.split([channels * fold**2 for channels, fold in self._folds], 1)
        maps = (part.contiguous(memory_format=torch.channels_last) for part in parts)
        return [
            F.pixel_shuffle(one, fold) if fold > 1 else one for one, (_, fold) in zip(maps, self._folds, strict=True)
        ]

    def trained_forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.decode(self.maps(x))


class TimmBackbone(nn.Module):
    """The last three stages of a pyramid, or two late blocks of a plain transformer."""

    def __init__(self, architecture: Architecture, channels: int, size: Size, weights: bool | Path) -> None:
        super().__init__()
        self.model: Any = build_network(architecture, 0, channels, size, weights)
        if not hasattr(self.model, "feature_info"):
            raise UsageError(f"--arch: {architecture} gives no feature maps. Choose another backbone.")
        described: Any = self.model.feature_info
        stages, count = list(described), len(described)
        plain = stages[0]["reduction"] == stages[-1]["reduction"]
        self.taps = [-1 - max(count // 4, 1), -1] if plain else [-3, -2, -1][-count:]
        self.widths, self.strides = ([stages[tap][name] for tap in self.taps] for name in ("num_chs", "reduction"))
        if not hasattr(self.model, "forward_intermediates"):
            self.model = build_network(
                architecture, 0, channels, size, weights, features_only=True, out_indices=self.taps
            )

    def forward(self, x: Tensor) -> list[Tensor]:
        if not hasattr(self.model, "forward_intermediates"):
            return self.model(x)
        with fast_attention(x):
            return self.model.forward_intermediates(x, indices=self.taps, norm=True, intermediates_only=True)


class DecodedBackbone(Segmenter):
    network: Any

    def __init__(
        self, architecture: Architecture, preprocessing: Preprocessing, classes: int, weights: bool | Path
    ) -> None:
        channels, size, pretrained = preprocessing.channels, preprocessing.size, architecture.library == "timm"
        backbone: Any = (
            TimmBackbone(architecture, channels, size, weights) if pretrained else CompactBackbone(channels, size)
        )
        width, dropout = (160, 0.15) if pretrained else (64, 0.0)
        decoder = Decoder(backbone.widths, channels, classes, width, dropout)
        super().__init__(nn.ModuleDict({"backbone": backbone, "decoder": decoder}), preprocessing)
        self.takes_crops = not (pretrained and timm_config(architecture).fixed_input_size)
        self.unit, self.snaps = backbone.strides[-1], pretrained
        self._detail = 8 if backbone.strides[0] > 8 else 4  # pixels of the decoder's image for each cell

    @property
    def head(self) -> nn.Module:
        return self.network.decoder

    def encode(self, x: Tensor) -> list[Tensor]:
        maps = self.network.backbone(x)
        size = [side * self._detail for side in maps[0].shape[2:]]
        return [*maps, F.interpolate(x, size, mode="bilinear", antialias=True)]

    def decode(self, maps: list[Tensor]) -> tuple[Tensor, Tensor]:
        features, logits = self.network.decoder(maps[:-1], maps[-1])
        return features, snapped(logits, maps[-1]) if self.snaps and not self.training else logits


class TorchvisionSegmenter(Segmenter):
    """Under its own keys. The first layer of its head is most of that head's work, so it counts as the backbone's."""

    network: Any

    def __init__(self, architecture: Architecture, preprocessing: Preprocessing, classes: int) -> None:
        network = build_network(architecture, classes, 3, preprocessing.size, weights_backbone=None, aux_loss=False)
        super().__init__(network, preprocessing)

    @property
    def head(self) -> nn.Module:
        return nn.Sequential(*list(self.network.classifier)[1:])

    def encode(self, x: Tensor) -> list[Tensor]:
        return [self.network.classifier[0](self.network.backbone(x)["out"])]

    def decode(self, maps: list[Tensor]) -> tuple[Tensor, Tensor]:
        features = nn.Sequential(*list(self.network.classifier)[1:-1])(maps[0])
        return features, self.network.classifier[-1](features).float()


def build_segmenter(
    architecture: Architecture, preprocessing: Preprocessing, classes: int, weights: bool | Path
) -> Segmenter:
    if architecture.library == "timm" or str(architecture) == "compact":
        return DecodedBackbone(architecture, preprocessing, classes, weights)
    if architecture.name in TORCHVISION_SEGMENTERS and not weights:
        return TorchvisionSegmenter(architecture, preprocessing, classes)
    raise UsageError(f"--arch: {architecture} makes no new segmenter. Choose compact, or a timm name like resnet18.")


def window_size(architecture: Architecture, frame: Size, most_pixels: int, wanted: Size | None = None) -> Size:
    """The size at which a network sees a frame: in its shape, near its own size, and in whole cells."""
    if architecture.library == "torchvision":
        return wanted or _scaled(frame, min(math.prod(frame), most_pixels), 1)
    if architecture.library == "cyca":
        size = wanted or _scaled(frame, min(math.prod(frame), most_pixels), 1)
        return _scaled(size, math.prod(size), 32 if max(size) > 120 else 16, 2)
    patch = re.search(r"_patch(\d+)", architecture.name)
    unit = int(patch[1]) if patch and int(patch[1]) > 4 else 32
    area = math.prod(wanted) if wanted else min(max(math.prod(frame), 224**2), most_pixels)
    return _scaled(wanted or frame, area, unit, 2)


def _scaled(size: Size, area: float, unit: int, least: int = 16) -> Size:
    scale = math.sqrt(area / math.prod(size)) / unit
    height, width = (min(max(round(side * scale), least), 4096 // unit) * unit for side in size)
    return height, width
