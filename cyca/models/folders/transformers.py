"""transformers' image classifiers. Only classes of the library itself are built, from the fields that they declare."""

import dataclasses
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from cyca.errors import CycaError
from cyca.io.hub_models import CONFIG, PROCESSOR
from cyca.models.backbones import Architecture
from cyca.models.checkpoints.tensors import Tensors, check_finite
from cyca.models.folders.base import Config, Opened, Stated, check_holds
from cyca.models.folders.processors import processor_for

if TYPE_CHECKING:
    from cyca.models.checkpoints.format import ModelCard

log = logging.getLogger(__name__)


def open_network(config: Config, stated: Stated, tensors: Tensors, path: Path) -> Opened:
    offered = _classifiers(path).get(config["model_type"], ())
    name = (config.get("architectures") or offered or [config["model_type"]])[0]
    outputs = len(config.get("id2label") or ()) or config.get("num_labels", 2)
    network, kept = _network(name, config, outputs, tensors, path)
    if config.get("problem_type") not in (None, "single_label_classification"):
        log.warning("%s was trained for %s. cyca takes one class for each image.", path, config["problem_type"])
    vision = getattr(network.config, "vision_config", network.config)
    side = getattr(vision, "image_size", None) or 224
    size = (side, side) if isinstance(side, int) else (side[0], side[1])
    architecture = Architecture(library="transformers", name=name, config=kept)
    return Opened(network, architecture, getattr(vision, "num_channels", 3), outputs, size, stated)


def restore(card: ModelCard, tensors: Tensors, path: Path) -> nn.Module:
    return _network(card.architecture.name, card.architecture.config or {}, len(card.classes), tensors, path)[0]


def saved_tensors(network: Any) -> Tensors:
    """The library renames its layers from one release to the next, but not in its files."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(network, network.state_dict())


def configs(card: ModelCard, network: nn.Module) -> dict[str, Config]:
    config = (card.architecture.config or {}) | {
        "architectures": [card.architecture.name],
        "id2label": dict(enumerate(card.classes)),
        "label2id": {name: index for index, name in enumerate(card.classes)},
    }
    return {PROCESSOR: processor_for(card.preprocessing), CONFIG: config}


def _classifiers(path: Path) -> dict[str, Any]:
    """The names of the classes, by model type."""
    try:
        from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES as NAMES
    except ImportError:
        raise CycaError(f"{path} is a transformers model. Run `pip install 'cyca[transformers]'`.") from None
    # The first hands a name to timm, which may fetch it. The second holds whole models of any type.
    kinds = NAMES.keys() - {"timm_wrapper", "shieldgemma2"}
    return {kind: (NAMES[kind],) if isinstance(NAMES[kind], str) else NAMES[kind] for kind in kinds}


def _network(name: str, config: Config, outputs: int, tensors: Tensors, path: Path) -> tuple[Any, Config]:
    if name not in _classifiers(path).get(config["model_type"], ()):
        raise CycaError(
            f"{path} is a {name}, which is none of transformers' own image classifiers, and cyca runs no code from a "
            "model's folder. Name a model like ViTForImageClassification, or export this one to ONNX."
        )
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    kind = getattr(transformers, name)
    kept = _declared(kind.config_class, config)
    built = kind.config_class(**kept, num_labels=outputs)
    with torch.device("meta"):
        check_holds(kind(built), tensors, path)
    check_finite(tensors, path)
    network, notes = kind.from_pretrained(
        None,
        config=built,
        state_dict=tensors,
        dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    # The library would make these up. Files from before PyTorch 0.4.1 do not count batches.
    wrong = [*notes["missing_keys"], *(key for key, *_ in notes["mismatched_keys"])]
    if wrong := [key for key in wrong if not key.endswith("num_batches_tracked")]:
        raise CycaError(f"{path} has no weights that fit {min(wrong)}. Save a trained {name} with save_pretrained.")
    network.register_forward_hook(_logits_alone)
    return network.eval(), kept | {"model_type": config["model_type"]}


def _declared(kind: Any, config: Config) -> Config:
    """The fields of this architecture alone. Others can name attention kernels, quantisers and code to fetch."""
    from transformers import PreTrainedConfig

    own, common = ({field.name for field in dataclasses.fields(one)} for one in (kind, PreTrainedConfig))
    wanted = {key for key in own - common if not key.startswith("_")} | kind.attribute_map.keys()
    return {
        key: _declared(kind.sub_configs[key], value) if key in kind.sub_configs and value else value
        for key, value in config.items()
        if key in wanted
    }


def _logits_alone(network: nn.Module, inputs: tuple, output: Any) -> Tensor:
    return output.logits
