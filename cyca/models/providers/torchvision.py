"""torchvision's classifiers, and its segmenters. They come from users' files, and are never downloaded."""

import math
from pathlib import Path
from typing import Any

from torch import nn

from cyca.errors import UsageError
from cyca.models.backbones import Architecture, UsualInput
from cyca.models.base import Preprocessing
from cyca.models.borrowed import LrasppSegmenter, TorchvisionSegmenter
from cyca.models.checkpoints.recognition import Recognised
from cyca.models.checkpoints.tensors import Tensors, under
from cyca.models.segmenter import Segmenter, scaled
from cyca.models.small import Size

PRETRAINED = True
CLASSIFIERS = {
    "features.denseblock1.denselayer1.conv1.weight": "densenet{121|161|169|201}",
    "classifier.6.weight": "vgg{11|13|16|19}{|_bn} alexnet",
    "features.0.0.weight": "mobilenet_v{2|3_small|3_large} efficientnet_{b0|b1|b2|b3|b4|b5|b6|b7|v2_s|v2_m|v2_l} "
    "convnext_{tiny|small|base|large} swin_{|v2_}{t|s|b}",
    "stage2.0.branch1.0.weight": "shufflenet_v2_x{0_5|1_0|1_5|2_0}",
    "class_token": "vit_{b|l}_{16|32}",
}
_FIRST_LAYERS = "backbone.conv1.weight", "backbone.0.0.weight"  # of a segmenter's ResNet, and of its MobileNet
_LAST_LAYERS = "classifier.4.weight", "classifier.high_classifier.weight"  # of FCN and DeepLabV3, and of LRASPP
_PARTS = "backbone.", "classifier.", "aux_classifier."


def _models() -> Any:
    import torchvision

    return torchvision.models


def knows(name: str) -> bool:
    return name in _models().list_models()


def usual_input(name: str) -> UsualInput:
    return UsualInput((224, 224))


def input_size(name: str, native: Size) -> Size:
    side = round(min(max(max(native), 112), 224) / 32) * 32
    return side, side


def window_size(name: str, frame: Size, most_pixels: int, wanted: Size | None = None) -> Size:
    return wanted or scaled(frame, min(math.prod(frame), most_pixels), 1)


def build(name: str, classes: int, channels: int, size: Size, weights: bool | Path = False) -> nn.Module:
    if weights:
        raise UsageError("--arch: pretrained backbones come from timm. Drop 'torchvision:' from the name.")
    if name not in _models().list_models(_models()):  # its other models would download a backbone
        raise UsageError(f"--arch: {name} (torchvision) is no classifier. Choose another.")
    return _models().get_model(name, num_classes=classes)


def segmenter(name: str, preprocessing: Preprocessing, classes: int, weights: bool | Path) -> Segmenter:
    if weights or not name.startswith(("fcn_", "deeplabv3_", "lraspp_")):
        raise UsageError(f"--arch: {name} makes no new segmenter. Choose compact, or a timm name like resnet18.")
    network = _models().get_model(name, num_classes=classes, weights_backbone=None, aux_loss=False)
    if (channels := preprocessing.channels) != 3:
        first = next(module for module in network.modules() if isinstance(module, nn.Conv2d))
        first.in_channels, first.weight = (
            channels,
            nn.Parameter(first.weight.detach().sum(1, keepdim=True).repeat(1, channels, 1, 1) / channels),
        )
    return (LrasppSegmenter if name.startswith("lraspp_") else TorchvisionSegmenter)(network, preprocessing)


def segmenters_in(tensors: Tensors) -> dict[str, Tensors]:
    found = {}
    for prefix in [name.removesuffix(first) for name in tensors for first in _FIRST_LAYERS if name.endswith(first)]:
        own = {name: tensor for name, tensor in under(tensors, prefix).items() if name.startswith(_PARTS)}
        if any(last in own and own[last].ndim == 4 for last in _LAST_LAYERS):
            found[prefix] = own
    return found


def recognise(tensors: Tensors, given: str | None) -> list[Recognised]:
    """Loading confirms it."""
    head = "deeplabv3" if "classifier.0.project.0.weight" in tensors else "fcn"
    body = "resnet101" if "backbone.layer3.22.conv1.weight" in tensors else "resnet50"
    if _FIRST_LAYERS[1] in tensors:
        head, body = "lraspp" if _LAST_LAYERS[1] in tensors else "deeplabv3", "mobilenet_v3_large"
    first, last = (next(tensors[key] for key in keys if key in tensors) for keys in (_FIRST_LAYERS, _LAST_LAYERS))
    architecture = Architecture(library="torchvision", name=f"{head}_{body}")
    found = Recognised(architecture, 1 if first.shape[1:2] == (1,) else 3, len(last), None, tensors, {})
    return [found] if given in (None, architecture.name) else []
