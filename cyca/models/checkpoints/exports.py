"""A model's weights in the forms that other libraries load."""

import io
import logging
from pathlib import Path

import torch

from cyca.errors import UsageError
from cyca.models.checkpoints.format import ModelCheckpoint
from cyca.models.checkpoints.tensors import plain
from cyca.models.folders.files import folder_files, json_bytes

log = logging.getLogger(__name__)
TORCH_SUFFIXES = ".pth", ".pt", ".bin"


def exported_files(checkpoint: ModelCheckpoint, format: str, out: Path) -> dict[Path, bytes]:
    """`format` is original, pytorch, or the name of a library with folders."""
    card, architecture = checkpoint.card, checkpoint.card.architecture
    if format == "original":
        format = architecture.library if architecture.came_in_folder else "pytorch"
    if format == "pytorch":
        return _state_dict(checkpoint, out)
    if format != architecture.library or (format, card.kind) == ("timm", "segmenter"):
        raise UsageError(f"--format: {format} cannot load a {card.kind} made of {architecture}. Choose original.")
    if out.is_file() or out.suffix.lower() in (*TORCH_SUFFIXES, ".safetensors", ".onnx"):
        raise UsageError(f"--out: {out} is a file's name, and {format} keeps a model in a folder. Name a folder.")
    if levels := card.preprocessing.input_range:
        log.warning("%s has no setting for 16-bit images. Scale %d:%d to 0:255 before it gets them.", format, *levels)
    return {out / name: data for name, data in folder_files(checkpoint).items()}


def _state_dict(checkpoint: ModelCheckpoint, out: Path) -> dict[Path, bytes]:
    if out.suffix.lower() == ".safetensors":  # cyca's own file is such a state dict
        return {out: checkpoint.to_bytes()}
    if out.suffix.lower() not in TORCH_SUFFIXES:
        raise UsageError(f"--out: {out} must end in {', '.join(TORCH_SUFFIXES)} or .safetensors, for a state dict.")
    torch.save(plain(checkpoint.tensors()), buffer := io.BytesIO())
    described = checkpoint.card.model_dump(mode="json", include={"architecture", "classes", "preprocessing", "sigmoid"})
    return {out.with_name(f"{out.name}.json"): json_bytes(described), out: buffer.getvalue()}
