"""cyca's own small networks, which learn from nothing."""

import math
from pathlib import Path

from torch import Tensor, nn

from cyca.errors import UsageError
from cyca.models.backbones import SMALL_SIDE, UsualInput
from cyca.models.base import Preprocessing
from cyca.models.decoder import CompactBackbone
from cyca.models.segmenter import DecodedBackbone, Segmenter, scaled
from cyca.models.small import SMALL_NETWORKS, Size

PRETRAINED = False
CLASSIFIERS: dict[str, str] = {}
knows = SMALL_NETWORKS.__contains__


def usual_input(name: str) -> UsualInput:
    small = SMALL_NETWORKS[name]
    return UsualInput(small.size, (small.mean,) * small.channels, (small.std,) * small.channels)


def input_size(name: str, native: Size) -> Size:
    scale = min(max(max(native), 32), SMALL_SIDE) / max(native)
    height, width = (max(round(side * scale / 8), 1) * 8 for side in native)
    return SMALL_NETWORKS[name].size or (height, width)


def window_size(name: str, frame: Size, most_pixels: int, wanted: Size | None = None) -> Size:
    size = wanted or scaled(frame, min(math.prod(frame), most_pixels), 1)
    return scaled(size, math.prod(size), 32 if max(size) > 120 else 16, 2)


def build(name: str, classes: int, channels: int, size: Size, weights: bool | Path = False) -> nn.Module:
    return SMALL_NETWORKS[name].build(classes, channels, size)


def segmenter(name: str, preprocessing: Preprocessing, classes: int, weights: bool | Path) -> Segmenter:
    if name != "compact":
        raise UsageError(f"--arch: {name} makes no new segmenter. Choose compact, or a timm name like resnet18.")
    return DecodedBackbone(CompactBackbone(preprocessing.channels, preprocessing.size), preprocessing, classes, False)


def segmenters_in(tensors: dict[str, Tensor]) -> dict:
    return {}
