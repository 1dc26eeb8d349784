"""timm's networks, with pretrained weights from Hugging Face."""

import logging
import math
import os
import re
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from cyca.errors import CycaError, UsageError, explain
from cyca.models.attention import fast_attention
from cyca.models.backbones import UsualInput
from cyca.models.base import Preprocessing
from cyca.models.providers.builtin import segmenters_in as segmenters_in
from cyca.models.segmenter import DecodedBackbone, DetailedBackbone, Segmenter, scaled
from cyca.models.small import Size

PRETRAINED = True
CLASSIFIERS = {
    "layer1.0.conv1.weight": "resnet{18|34|50|101|152|26|18d|34d|50d} resnext{50_32x4d|101_32x8d|101_64x4d} "
    "wide_resnet{50|101}_2 seresnet50",
    "pre_logits.fc1.weight": "vgg{11|13|16|19}{|_bn}",
    "conv_stem.weight": "{|tf_}efficientnet_b{0|1|2|3|4|5} {|tf_}efficientnetv2_{s|m} "
    "mobilenetv{2_100|3_small_050|3_small_100|3_large_100|4_conv_small|4_conv_medium}",
    "cls_token": "vit_{tiny|small|base|large}_patch16_224 "
    "vit_{small|base}_patch{32_224|8_224|14_dinov2|14_reg4_dinov2}",
    "stages.0.blocks.0.conv_dw.weight": "convnext{|v2}_{atto|femto|pico|nano|tiny|small|base|large}",
    "layers.0.blocks.0.attn.relative_position_bias_table": "swin_{tiny|small|base}_patch4_window7_224",
    "Mixed_5b.branch1x1.conv.weight": "inception_v3",
}


def _config(name: str) -> Any:
    import timm

    return timm.get_pretrained_cfg(name)


def knows(name: str) -> bool:
    import timm

    try:
        return timm.is_model(name) and _config(name) is not None
    except RuntimeError:  # an unknown tag
        return False


def usual_input(name: str) -> UsualInput:
    config = _config(name)
    resizing = min(config.crop_pct, 1), "bicubic" if config.interpolation == "bicubic" else "bilinear"
    return UsualInput(config.input_size[1:], config.mean, config.std, resizing)


def input_size(name: str, native: Size) -> Size:
    usual, patch = _config(name).input_size[1:], re.search(r"^vit_.*_patch(\d+)", name)
    if not patch and _config(name).fixed_input_size:
        return usual
    unit = int(patch[1]) if patch else 32
    side = round(min(max(max(native), 112), 224 if patch else usual[0]) / unit) * unit
    return side, side


def window_size(name: str, frame: Size, most_pixels: int, wanted: Size | None = None) -> Size:
    patch = re.search(r"_patch(\d+)", name)
    area = math.prod(wanted) if wanted else min(max(math.prod(frame), 224**2), most_pixels)
    return scaled(wanted or frame, area, int(patch[1]) if patch and int(patch[1]) > 4 else 32, 2)


def patch_of(name: str) -> int | None:
    """Of a plain transformer."""
    patch = re.search(r"^vit_.*_patch(\d+)", name)
    return int(patch[1]) if patch and _config(name).fixed_input_size else None


def _downloaded(name: str) -> str | None:
    """An earlier download, so that a run depends on the connection only once."""
    from huggingface_hub import try_to_load_from_cache

    repository = _config(name).hf_hub_id
    file = repository and try_to_load_from_cache(repository, _config(name).hf_hub_filename or "model.safetensors")
    return file if isinstance(file, str) else None


def build(name: str, classes: int, channels: int, size: Size, weights: bool | Path = False, **options: Any) -> Any:
    import timm

    options |= {"img_size": size} if _config(name).fixed_input_size else {}
    if file := weights if isinstance(weights, Path) else weights and _downloaded(name):
        options["pretrained_cfg_overlay"] = {"file": os.fspath(file), "custom_load": False}
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        return timm.create_model(name, bool(weights), num_classes=classes, in_chans=channels, **options)
    except Exception as error:
        reason = explain(error)
    if not weights:
        raise CycaError(f"{name} (timm) cannot be built for {size[1]}x{size[0]} images: {reason}")
    if isinstance(weights, Path):
        raise CycaError(f"--weights: {weights} does not hold timm's weights for {name}: {reason}")
    raise CycaError(
        f"Cannot download the weights of {name} ({reason}). Fetch model.safetensors from "
        f"https://huggingface.co/{_config(name).hf_hub_id or 'timm'} and add --weights model.safetensors, "
        "or use --arch compact, which needs no download."
    )


def segmenter(name: str, preprocessing: Preprocessing, classes: int, weights: bool | Path) -> Segmenter:
    backbone = TimmBackbone(name, preprocessing.channels, preprocessing.backbone_size or preprocessing.size, weights)
    if preprocessing.backbone_size:
        return DetailedBackbone(backbone, preprocessing, classes)
    return DecodedBackbone(backbone, preprocessing, classes, True)


class TimmBackbone(nn.Module):
    """The last three stages of a pyramid, or two late blocks of a plain transformer."""

    def __init__(self, name: str, channels: int, size: Size, weights: bool | Path) -> None:
        super().__init__()
        self.takes_crops = not _config(name).fixed_input_size
        self.model = build(name, 0, channels, size, weights)
        if not hasattr(self.model, "feature_info"):
            raise UsageError(f"--arch: {name} gives no feature maps. Choose another backbone.")
        described: Any = self.model.feature_info
        stages, count = list(described), len(described)
        plain = stages[0]["reduction"] == stages[-1]["reduction"]
        self.taps = [-1 - max(count // 4, 1), -1] if plain else [-3, -2, -1][-count:]
        self.widths, self.strides = ([stages[tap][key] for tap in self.taps] for key in ("num_chs", "reduction"))
        if not hasattr(self.model, "forward_intermediates"):
            self.model = build(name, 0, channels, size, weights, features_only=True, out_indices=self.taps)

    def forward(self, x: Tensor) -> list[Tensor]:
        if not hasattr(self.model, "forward_intermediates"):
            return self.model(x)
        with fast_attention(x):
            return self.model.forward_intermediates(x, indices=self.taps, norm=True, intermediates_only=True)
