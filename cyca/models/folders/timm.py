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
    size, says = stated.preprocessing["size"], {"fixed_input_size": data["fixed_input_size"]}
    tensors = {key.removeprefix("timm_model."): tensor for key, tensor in tensors.items()}  # as transformers saves it
    says |= {"num_classes": outputs, "input_size": (channels, *size)}
    network = _network(name, options, says, tensors, path)
    if (built := timm.models.get_model_input_config(network))["fixed_input_size"]:
        stated |= Stated({"size": (size := tuple(built["input_size"][1:]))})
    architecture = Architecture(library="timm", name=name, config=options | _built_size(network))
    return Opened(network, architecture, channels, outputs, size, stated, built["fixed_input_size"])


def restore(card: ModelCard, tensors: Tensors, path: Path) -> nn.Module:
    name, options, fed = card.architecture.name, card.architecture.config or {}, card.preprocessing
    says = {"num_classes": len(card.classes), "input_size": (fed.channels, *fed.size)}
    return _network(name, options, says, tensors, path)


def saved_tensors(network: nn.Module) -> Tensors:
    return network.state_dict()


def configs(card: ModelCard, network: Any) -> dict[str, Config]:
    fed = card.preprocessing
    data = timm.models.get_model_input_config(network) | {
        "classifier": network.pretrained_cfg.get("classifier"),
        "input_size": [fed.channels, *fed.size],
        "interpolation": fed.interpolation,
        "crop_pct": fed.crop or 1.0,
        "crop_mode": "squash" if fed.crop is None or fed.crop_mode == "squash" else "center",
        "mean": fed.mean,
        "std": fed.std,
        "num_classes": len(card.classes),
    }
    options = (card.architecture.config or {}) | _built_size(network)
    config = {
        "architecture": card.architecture.name.partition(".")[0],
        "num_classes": len(card.classes),
        "label_names": card.classes,
        "model_args": options | ({} if fed.channels == 3 else {"in_chans": fed.channels}),
        "pretrained_cfg": data,
    }
    return {CONFIG: config}


def _built_size(network: nn.Module) -> Config:
    """A transformer's positions are for one size, even if it is fed another. timm would resample them to fit."""
    return {key: value for key, value in timm.models.get_model_args(network).items() if key == "img_size"}


def _data_config(config: Config) -> Config:
    """Early files have it all at the top. Where a file is silent, timm's defaults hold."""
    data = timm.models.PretrainedCfg().to_dict() | config.get("pretrained_cfg", config)
    return data | {"num_classes": config.get("num_classes", len(config.get("id2label") or ()) or data["num_classes"])}


def _network(name: str, options: Config, says: Config, tensors: Tensors, path: Path) -> Any:
    """`says` are the fields of timm's pretrained_cfg that shape the network."""
    if not re.fullmatch(NAME, name) or not knows(name):
        raise CycaError(f"{path} needs {name!r}, which is none of timm's networks. Upgrade timm.")
    for key, value in options.items():
        if key in _LOADING or re.search(r"\w:|/", json.dumps(value)):
            raise CycaError(f"{path} sets {key} in its model_args, which could load other files. Remove that entry.")
    check_finite(tensors, path)
    # With a first_conv, timm would fit that layer to a grey network's channel, and these weights fit already.
    source = says | {"state_dict": tensors, "custom_load": False, "label_offset": 0, "first_conv": None}
    options = options | {"in_chans": says["input_size"][0], "pretrained_cfg_overlay": source}
    options |= {"num_classes": says["num_classes"]}
    with torch.device("meta"):
        outline = timm.create_model(name, **options)
    check_holds(outline, tensors, path)
    network: Any = timm.create_model(name, True, **options)  # timm's loader knows the keys of its earlier releases
    del network.pretrained_cfg["state_dict"]
    return network.eval()
