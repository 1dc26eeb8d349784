"""transformers' preprocessor_config.json, to and from `Preprocessing`. ONNX files have one too, so it is read here
without that library."""

import logging
import re
from typing import Any

from cyca.models.base import Preprocessing
from cyca.models.folders.base import Config, crop_fraction

log = logging.getLogger(__name__)
_BILINEAR, _BICUBIC = 2, 3  # Pillow's numbers
_SHORTER = {"default_to_square": False}  # a bare number is the shorter side
_CROPPING = {"do_center_crop": True, "resample": _BICUBIC}
# The processors whose steps are known, with what each does where its file is silent.
_PROCESSORS: dict[str, Config] = {
    "ViT": {"image_mean": 0.5, "image_std": 0.5},
    **{name: {} for name in ("", "Beit", "DeiT", "DINOv3ViT", "DPT", "Pvt", "Segformer", "Siglip")},
    **dict.fromkeys(("Bit", "CLIP", "MobileNetV1", "MobileNetV2"), _SHORTER | _CROPPING),
    "ConvNext": _SHORTER | {"crop_pct": 0.875},
    "EfficientNet": {"include_top": True},
    "Levit": _SHORTER | _CROPPING | {"crop_pct": 0.875},
    "MobileViT": _SHORTER | _CROPPING | {"do_flip_channel_order": True, "do_normalize": False},
    "PoolFormer": _SHORTER | _CROPPING | {"crop_pct": 0.9},
}
CONVNEXT_WHOLE_SIDE = 384  # from here up, its processor does not crop


def read_processor(config: Config) -> dict[str, Any]:
    kind = config.get("image_processor_type") or config.get("feature_extractor_type") or ""
    kind = kind or "ConvNext" * ("crop_pct" in config)  # early files do not name theirs
    name = re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", kind)
    if name not in _PROCESSORS:
        log.warning("cyca does not know the steps of %s, so it goes by the options.", kind)
        return {}
    config = _PROCESSORS[name] | {key: value for key, value in config.items() if value is not None}
    return _normalisation(config, name) | (_resizing(config, name) if "size" in config else {})


def _normalisation(config: Config, name: str) -> dict[str, Any]:
    mean, std = (config.get("image_mean"), config.get("image_std")) if config.get("do_normalize", True) else (0.0, 1.0)
    if mean is None or std is None:
        return {}
    mean, std = (one if isinstance(one, list) else [one] for one in (mean, std))
    white = 255 * (config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1)
    offset, power = (bool(name == "EfficientNet" and config.get(key)) for key in ("rescale_offset", "include_top"))
    return {
        "mean": [(one + offset) / white for one in mean],
        "std": [one ** (1 + power) / white for one in std],  # that processor divides twice
        "bgr": name == "MobileViT" and config["do_flip_channel_order"],
    }


def _resizing(config: Config, name: str) -> dict[str, Any]:
    size, window = _sides(config["size"]), _sides(config.get("crop_size", config["size"]))
    square = config.get("default_to_square", True)
    keeps_shape = "shortest_edge" in config["size"] if isinstance(config["size"], dict) else not square
    crops = config.get("do_center_crop", False)
    if name == "ConvNext":
        window, crops = size, (keeps_shape := size[0] < CONVNEXT_WHOLE_SIDE)
    if name in ("ConvNext", "Levit", "PoolFormer") and (keeps_shape or name == "PoolFormer"):
        size, keeps_shape = (int(size[0] / config["crop_pct"]), int(size[1] / config["crop_pct"])), True
    resample = config.get("resample", _BILINEAR)
    interpolation = "bilinear" if resample in (0, _BILINEAR) else "bicubic"
    fields: Config = {"size": size, "crop": None, "interpolation": interpolation}
    if resample not in (_BILINEAR, _BICUBIC):
        log.warning("The model resizes with Pillow's filter %s. cyca uses %s.", resample, interpolation)
    if keeps_shape or (crops and window != size):
        window = window if crops else size
        crop = min(crop_fraction(window[0], size[0]), 1)
        fields |= {"size": window, "crop": crop, "crop_mode": "floor" if keeps_shape else "squash"}
    return fields


def _sides(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        size = size.get("shortest_edge") or (size["height"], size["width"])
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def processor_for(preprocessing: Preprocessing, dense: bool = False) -> Config:
    """For a `dense` model, one that can also turn logits into masks."""
    height, width = preprocessing.size
    high, wide = (preprocessing.side_before_crop(side, preprocessing.crop or 1) for side in preprocessing.size)
    keeps_shape = preprocessing.crop is not None and preprocessing.crop_mode != "squash"
    name = "MobileViT" if preprocessing.bgr else "Bit" if keeps_shape else "Segformer" if dense else "ViT"
    if (keeps_shape and height != width) or (preprocessing.bgr and any(preprocessing.mean)):
        log.warning("No processor of transformers does just this: %s. Prepare the images yourself.", preprocessing)
    return {
        "image_processor_type": f"{name}ImageProcessor",
        "do_convert_rgb": preprocessing.channels == 3,
        "do_resize": True,
        "size": {"shortest_edge": max(high, wide)} if keeps_shape else {"height": high, "width": wide},
        "resample": _BICUBIC if preprocessing.interpolation == "bicubic" else _BILINEAR,
        "do_center_crop": preprocessing.crop is not None,
        "crop_size": {"height": height, "width": width},
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": not preprocessing.bgr,
        "image_mean": preprocessing.mean,
        "image_std": preprocessing.std,
    }
