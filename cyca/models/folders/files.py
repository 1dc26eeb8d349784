"""Reading a model's folder, and the files of one to write."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from cyca.errors import CycaError, explain, is_out_of_memory
from cyca.io.files import is_model_folder, weight_files
from cyca.io.hub_models import CONFIG, PROCESSOR, WEIGHTS
from cyca.models.backbones import SMP_CLASS
from cyca.models.checkpoints.tensors import Tensors, read_tensors, to_safetensors
from cyca.models.folders.base import SMP_NAMES, Config, Opened, Stated, distinct_names, form_of
from cyca.models.folders.processors import read_processor

if TYPE_CHECKING:
    from cyca.models.checkpoints.format import ModelCheckpoint

DENSE_SUFFIX = "ForSemanticSegmentation"  # of the names of transformers' classes


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    """A library can raise anything at a config that it does not expect."""
    try:
        yield
    except Exception as error:
        if isinstance(error, CycaError) or is_out_of_memory(error):
            raise
        reason = f"it has no {error}" if isinstance(error, KeyError) else explain(error)[:200]
        reason = first_fault(error) if isinstance(error, ValidationError) else reason
        raise CycaError(f"{path} describes no model that cyca can build ({reason}). Save it again.") from None


def first_fault(error: ValidationError) -> str:
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"


def library_of(folder: Path) -> str:
    if not is_model_folder(folder):
        inside = min(
            (file for suffix in ("onnx", "safetensors", "pth") for file in folder.glob(f"*.{suffix}")), default=0
        )
        remedy = f"Name a file, such as {inside}" if inside else "Name a model's folder, or a checkpoint's file"
        raise CycaError(f"{folder} is a folder without both a {CONFIG} and a {WEIGHTS}. {remedy}.")
    config = _read_json(folder / CONFIG)
    if SMP_CLASS in config:
        return "smp"
    if "architecture" not in config and "model_type" not in config:
        raise CycaError(f"{folder / CONFIG} is neither transformers' nor timm's. Name the weights' file instead.")
    return "timm" if _is_timm(config) else "transformers"


def kind_in(folder: Path) -> str:
    is_dense = library_of(folder) == "smp" or DENSE_SUFFIX in str(_read_json(folder / CONFIG).get("architectures"))
    return "segmenter" if is_dense else "classifier"


def open_folder(folder: Path) -> Opened:
    form, tensors = form_of(library_of(folder)), Tensors()
    for file in weight_files(folder):
        tensors |= read_tensors(file, unwrap=False).tensors
    with blaming(folder):
        return form.open_network(_read_json(folder / CONFIG), stated_in(folder), tensors, folder)


def stated_in(folder: Path) -> Stated:
    """By the configs that it has, if any."""
    config, processor = (_read_json(folder / name) for name in (CONFIG, PROCESSOR))
    with blaming(folder / CONFIG):
        if _is_timm(config):
            from cyca.models.folders import timm

            return timm.stated_in(config).checked()
        classes = distinct_names(config.get("id2label", config.get(SMP_NAMES)))
    with blaming(folder / PROCESSOR):
        return Stated(read_processor(processor) if processor else {}, classes).checked()


def folder_files(checkpoint: ModelCheckpoint) -> dict[str, bytes]:
    """By name. The config comes last, since it is what makes a folder a model."""
    form, network = form_of(checkpoint.card.architecture.library), checkpoint.network.network
    configs = {name: json_bytes(config) for name, config in form.configs(checkpoint.card, network).items()}
    return {WEIGHTS: to_safetensors(form.saved_tensors(network), {"format": "pt"})} | configs


def json_bytes(config: Config) -> bytes:
    return f"{json.dumps(config, indent=2)}\n".encode()


def _is_timm(config: Config) -> bool:
    return "architecture" in config and ("pretrained_cfg" in config or "input_size" in config)


def _read_json(file: Path) -> Config:
    try:
        return {**json.loads(file.read_bytes())} if file.is_file() else {}
    except (ValueError, TypeError, RecursionError) as error:
        raise CycaError(f"{file} is not a JSON object ({explain(error)}). Mend it, or save the model again.") from None
