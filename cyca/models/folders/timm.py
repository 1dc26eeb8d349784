"""timm's hub form. The network is built by its name, and nothing in the config may say where weights come from."""

import inspect
import json
import logging
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import timm
import torch
from timm.data import ImageNetInfo, infer_imagenet_subset
from torch import nn

from cyca.errors import CycaError
from cyca.io.hub_models import CONFIG
from cyca.models.backbones import NAME, Architecture
from cyca.models.checkpoints.tensors import Tensors, check_finite
from cyca.models.folders.base import Config, Opened, Stated, check_holds, distinct_names
from cyca.models.providers.timm import knows
from cyca.models.small import Size

if TYPE_CHECKING:
    from cyca.models.checkpoints.format import ModelCard

log = logging.getLogger(__name__)
_LOADING = {"features_only", "pretrained_model_args"}.union(
    *(inspect.signature(one).parameters for one in (timm.create_model, timm.models.build_model_with_cfg))
)


def stated_in(config: Config) -> Stated:
    data = _data_config(config)
    crop, mode = min(data["crop_pct"], 1), data["crop_mode"]
    interpolation = "bilinear" if data["interpolation"] == "bilinear" else "bicubic"
    if mode == "border" or data["crop_pct"] > 1 or interpolation != data["interpolation"]:
        log.warning("cyca does not pad or resize as this model's config says. It takes a %s crop.", interpolation)
    preprocessing = {name: data[name] for name in ("mean", "std")} | {
        "size": tuple(data["input_size"][1:]),
        "interpolation": interpolation,
        "crop": None if (mode, crop) == ("squash", 1) else crop,
        "crop_mode": "squash" if mode == "squash" else "center",
    }
    names = config.get("label_names") or data.get("label_names") or data.get("labels") or config.get("id2label")
    if not names and (subset := infer_imagenet_subset(data)):  # timm's own models leave these out
        names = ImageNetInfo(subset).label_descriptions()
    return Stated(preprocessing, distinct_names(names))


def open_network(config: Config, stated: Stated, tensors: Tensors, path: Path) -> Opened:
    data, name, options = _data_config(config), config["architecture"], dict(config.get("model_args") or {})
    outputs, channels = data["num_classes"], options.pop("in_chans", data["input_size"][0])
    options.pop("num_classes", None)
    size = stated.preprocessing["size"]
    tensors = {key.removeprefix("timm_model."): tensor for key, tensor in tensors.items()}  # as transformers saves it
    network = _network(name, options, outputs, channels, size, tensors, path)
    architecture = Architecture(library="timm", name=name, config=options)
    return Opened(network, architecture, channels, outputs, size, stated, network.pretrained_cfg["fixed_input_size"])


def restore(card: ModelCard, tensors: Tensors, path: Path) -> nn.Module:
    name, options, fed = card.architecture.name, card.architecture.config or {}, card.preprocessing
    return _network(name, options, len(card.classes), fed.channels, fed.size, tensors, path)


def saved_tensors(network: nn.Module) -> Tensors:
    return network.state_dict()


def configs(card: ModelCard, network: Any) -> dict[str, Config]:
    fed = card.preprocessing
    data = {name: network.pretrained_cfg.get(name) for name in ("fixed_input_size", "first_conv", "classifier")} | {
        "input_size": [fed.channels, *fed.size],
        "interpolation": fed.interpolation,
        "crop_pct": fed.crop or 1.0,
        "crop_mode": "squash" if fed.crop is None or fed.crop_mode == "squash" else "center",
        "mean": fed.mean,
        "std": fed.std,
        "num_classes": len(card.classes),
    }
    config = {
        "architecture": card.architecture.name.partition(".")[0],
        "num_classes": len(card.classes),
        "label_names": card.classes,
        "model_args": (card.architecture.config or {}) | ({} if fed.channels == 3 else {"in_chans": fed.channels}),
        "pretrained_cfg": data,
    }
    return {CONFIG: config}


def _data_config(config: Config) -> Config:
    """Early files have it all at the top. Where a file is silent, timm's defaults hold."""
    data = timm.models.PretrainedCfg().to_dict() | config.get("pretrained_cfg", config)
    return data | {"num_classes": config.get("num_classes", len(config.get("id2label") or ()) or data["num_classes"])}


def _network(name: str, options: Config, outputs: int, channels: int, size: Size, tensors: Tensors, path: Path) -> Any:
    if not re.fullmatch(NAME, name) or not knows(name):
        raise CycaError(f"{path} needs {name!r}, which is none of timm's networks. Upgrade timm.")
    for key, value in options.items():
        if key in _LOADING or re.search(r"\w:|/", json.dumps(value)):
            raise CycaError(f"{path} sets {key} in its model_args, which could load other files. Remove that entry.")
    check_finite(tensors, path)
    source = {"state_dict": tensors, "custom_load": False, "label_offset": 0, "num_classes": outputs}
    # timm would fit a colour network's first layer to other channels, and these weights fit already.
    source |= {"input_size": (channels, *size), "first_conv": None} if channels != 3 else {"input_size": (3, *size)}
    options = options | {"num_classes": outputs, "in_chans": channels, "pretrained_cfg_overlay": source}
    with torch.device("meta"):
        outline = timm.create_model(name, **options)
    check_holds(outline, tensors, path)
    network: Any = timm.create_model(name, True, **options)  # timm's loader knows the keys of its earlier releases
    del network.pretrained_cfg["state_dict"]
    return network.eval()
