"""Segmenters as `TaskModel`s, and our decoder over any backbone."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cyca.io.pixels import turned
from cyca.models.base import Preprocessing, TaskModel, trace_work
from cyca.models.decoder import Decoder, resized, snapped
from cyca.models.detail import DetailDecoder, detail_of
from cyca.models.small import Size

DECODERS = {True: (160, 0.15), False: (64, 0.0)}  # width and dropout, by whether the backbone is pretrained


class Segmenter(TaskModel):
    """Gives maps of features and logits that are smaller than the image. It is frozen up to its head, or not at all."""

    takes_crops = is_dense = True
    snaps = False
    sees_every_pixel = False  # and so learns from crops of its frozen layers' output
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
        """A copy that takes small crops, and gives its plain logits, which have useful gradients."""
        twin = copy.deepcopy(self)
        inner: Any = None if twin.takes_crops else twin.network.get_submodule("backbone.model")
        if inner is None or hasattr(inner, "set_input_size"):
            size = scaled(size, math.prod(size), self.unit, 2)
            if inner is not None:
                inner.set_input_size(size)
            twin.preprocess_as(self.preprocessing.model_copy(update={"size": size, "backbone_size": None}))
        twin.snaps = False
        return twin.requires_grad_(False)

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

    def turned_cells(self, x: Tensor, way: int) -> Tensor:
        """One image's `frozen_forward`, with the pixels that are folded into each cell turned along with the cells."""
        parts = zip(x.split([channels * fold**2 for channels, fold in self._folds]), self._folds, strict=True)
        cells = [turned(part.unflatten(0, (-1, fold, fold)), way, (1, 2)).flatten(0, 2) for part, (_, fold) in parts]
        return turned(torch.cat(cells), way)

    def trained_forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.decode(self.maps(x))


class DecodedBackbone(Segmenter):
    network: Any

    def __init__(self, backbone: Any, preprocessing: Preprocessing, classes: int, pretrained: bool) -> None:
        decoder = Decoder(backbone.widths, preprocessing.channels, classes, *DECODERS[pretrained])
        super().__init__(nn.ModuleDict({"backbone": backbone, "decoder": decoder}), preprocessing)
        self.takes_crops, self.unit, self.snaps = backbone.takes_crops, backbone.strides[-1], pretrained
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


class DetailedBackbone(Segmenter):
    """A plain transformer, on the image or a smaller copy of it, under the decoder that sees every pixel."""

    network: Any
    takes_crops, sees_every_pixel = False, True

    def __init__(self, backbone: Any, preprocessing: Preprocessing, classes: int) -> None:
        decoder = DetailDecoder(backbone.widths, preprocessing.channels, classes)
        super().__init__(nn.ModuleDict({"backbone": backbone, "decoder": decoder}), preprocessing)
        self.unit = backbone.strides[-1]

    @property
    def head(self) -> nn.Module:
        return self.network.decoder

    def encode(self, x: Tensor) -> list[Tensor]:
        size = self.preprocessing.backbone_size or self.preprocessing.size
        seen = x if size == self.preprocessing.size else F.interpolate(x, size, mode="bilinear", antialias=True)
        return [*self.network.backbone(seen), detail_of(x)]

    def decode(self, maps: list[Tensor]) -> tuple[Tensor, Tensor]:
        return self.network.decoder(maps[:-1], maps[-1])


def scaled(size: Size, area: float, unit: int, least: int = 16) -> Size:
    scale = math.sqrt(area / math.prod(size)) / unit
    height, width = (min(max(round(side * scale), least), 4096 // unit) * unit for side in size)
    return height, width
