"""cyca's checkpoint: one safetensors file whose metadata says how to rebuild and feed its network."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
import torch
from pydantic import BaseModel, Field, ValidationError

from cyca.checkpoints.foreign_generators import generator_prefixes, import_generator
from cyca.checkpoints.tensors import Tensors, fill, read_tensors
from cyca.errors import CycaError, UsageError, explain
from cyca.nets.backbones import Architecture, build_network, is_known
from cyca.nets.classifier import Classifier
from cyca.nets.generators import Generator, GeneratorShape, build_generator
from cyca.nets.models import Preprocessing, TaskModel
from cyca.nets.pixels import Levels
from cyca.settings import BatchNormStatistics, parse_range

FORMAT_VERSION = 1
MAX_CLASSES = 100_000
METADATA_KEY = "cyca"


class Intensities(BaseModel, frozen=True, extra="forbid"):
    """Which values of a 16-bit file are black and white. Unset for a network that was trained on 8-bit files."""

    input_range: Levels | None = None
    output_range: Levels | None = None


class GeneratorCard(BaseModel, frozen=True, extra="forbid"):
    format_version: int = FORMAT_VERSION
    kind: Literal["generator"] = "generator"
    architecture: GeneratorShape
    preprocessing: Intensities = Intensities()
    recipe: dict[str, Any] = Field(default_factory=dict)


@dataclass(frozen=True)
class GeneratorCheckpoint:
    network: Generator
    card: GeneratorCard

    def to_bytes(self) -> bytes:
        return pack(self.network.state_dict(), self.card)


class ModelCard(BaseModel, frozen=True, extra="forbid"):
    format_version: int = FORMAT_VERSION
    kind: Literal["classifier"] = "classifier"
    architecture: Architecture
    preprocessing: Preprocessing
    classes: list[str] = Field(min_length=2, max_length=MAX_CLASSES)
    # An imported network is stored under the keys that it came with, so that it loads in its owner's code.
    original_names: dict[str, str] = Field(default_factory=dict)
    recipe: dict[str, Any] = Field(default_factory=dict)


@dataclass(frozen=True)
class ModelCheckpoint:
    network: TaskModel
    card: ModelCard

    def to_bytes(self) -> bytes:
        names, tensors = self.card.original_names, self.network.network.state_dict()
        return pack({names.get(name, name): tensor for name, tensor in tensors.items()}, self.card)

    def with_card(self, **changes: Any) -> "ModelCheckpoint":
        card = self.card.model_copy(update=changes)
        self.network.preprocess_as(card.preprocessing)
        return ModelCheckpoint(self.network, card)


Card = GeneratorCard | ModelCard


def pack(tensors: Tensors, card: BaseModel) -> bytes:
    plain = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    return safetensors.torch.save(plain, {METADATA_KEY: card.model_dump_json()})


def read_card(metadata: dict[str, str], path: Path) -> Card:
    try:
        stated = json.loads(metadata[METADATA_KEY])
        version = stated["format_version"]
        if version > FORMAT_VERSION:
            raise CycaError(f"{path} has format version {version}, which is newer than this cyca. Upgrade cyca.")
        return (GeneratorCard if stated.get("kind") == "generator" else ModelCard).model_validate(stated)
    except ValidationError as error:
        first = error.errors()[0]
        reason = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    except (ValueError, TypeError, KeyError, RecursionError):
        reason = "it is not a JSON object with a format_version"
    raise CycaError(f"{path} has metadata that cyca cannot use ({reason}). Copy or export it again.")


def kind_of(path: Path) -> str:
    """Which of the loaders a checkpoint or an exported file is for."""
    if path.suffix.lower() == ".onnx":
        return read_card(read_onnx_metadata(path), path).kind
    tensors, metadata, _ = read_tensors(path)
    return (
        read_card(metadata, path).kind
        if METADATA_KEY in metadata
        else "generator"
        if generator_prefixes(tensors)
        else "foreign"
    )


def read_onnx_metadata(path: Path) -> dict[str, str]:
    import onnx

    try:
        metadata = {
            entry.key: entry.value for entry in onnx.load(path, "protobuf", load_external_data=False).metadata_props
        }
    except Exception as error:
        raise CycaError(f"{path} is not a whole ONNX file ({explain(error)}). Export it again.") from None
    if METADATA_KEY not in metadata:
        raise CycaError(f"{path} was not exported by cyca, so it does not describe itself. Use `cyca export`.")
    return metadata


def load_generator(
    path: Path, key: str | None = None, batch_norm: BatchNormStatistics | None = None, levels: str | None = None
) -> GeneratorCheckpoint:
    """Read our own or a foreign generator. The other arguments are what a foreign file cannot say."""
    tensors, metadata, _ = read_tensors(path)
    if METADATA_KEY in metadata:
        card = read_card(metadata, path)
        if not isinstance(card, GeneratorCard):
            raise CycaError(f"{path} is a {card.kind}, and this needs a generator. Try `cyca predict`.")
    else:
        imported = import_generator(tensors, path, key)
        tensors, card = imported.state_dict(), GeneratorCard(architecture=imported.shape, recipe={"name": "imported"})
    if batch_norm is not None:
        if card.architecture.norm not in ("batch", "image") or batch_norm not in ("stored", "image"):
            raise UsageError(
                f"--batch-norm is stored or image, and needs batch norm. {path} has {card.architecture.norm} norm."
            )
        shape = card.architecture.model_copy(update={"norm": "batch" if batch_norm == "stored" else "image"})
        card = card.model_copy(update={"architecture": shape})
    if levels is not None:
        given = parse_range(str(levels))
        intensities = Intensities(input_range=given, output_range=card.preprocessing.output_range or given)
        card = card.model_copy(update={"preprocessing": intensities})
    with torch.device("meta"):
        network = build_generator(card.architecture)
    fill(network, tensors, path)
    return GeneratorCheckpoint(network, card)


def build_model(card: ModelCard, weights: bool | Path = False) -> TaskModel:
    preprocessing = card.preprocessing
    network = build_network(card.architecture, len(card.classes), preprocessing.channels, preprocessing.size, weights)
    return Classifier(network, preprocessing)


def restore_model(card: ModelCard, tensors: Tensors, path: Path) -> ModelCheckpoint:
    """`tensors` are under the network's own names."""
    if not is_known(card.architecture):
        raise CycaError(f"{path} needs {card.architecture}, which is not installed. Upgrade cyca and that library.")
    with torch.device("meta"):
        outline = build_model(card).network
    fill(outline, tensors, path)
    model = build_model(card)  # again, because networks have buffers that no file holds
    model.network.load_state_dict(outline.state_dict())
    return ModelCheckpoint(model.eval(), card)


def load_own_model(path: Path) -> ModelCheckpoint | None:
    """None for a file that cyca did not write."""
    if path.suffix.lower() == ".onnx":
        raise CycaError(f"{path} is an ONNX file, which can only be run. Use the .safetensors file that it came from.")
    tensors, metadata, _ = read_tensors(path, unwrap=False)
    if METADATA_KEY not in metadata:
        return None
    card = read_card(metadata, path)
    if not isinstance(card, ModelCard):
        raise CycaError(f"{path} is a generator, and this needs a classifier. Generators are for `cyca translate`.")
    own = {original: name for name, original in card.original_names.items()}
    return restore_model(card, {own.get(name, name): tensor for name, tensor in tensors.items()}, path)
