"""cyca's checkpoint: one safetensors file whose metadata says how to rebuild and feed its network."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import BaseModel, Field, PositiveInt, ValidationError, field_serializer, model_validator

from cyca.config.options import BatchNormStatistics, parse_range
from cyca.errors import CycaError, UsageError, explain
from cyca.io.levels import as_stated, is_per_band
from cyca.io.pixels import Levels
from cyca.models.backbones import Architecture, architecture_named
from cyca.models.base import Preprocessing, TaskModel
from cyca.models.checkpoints.foreign_classifiers import classifiers_in
from cyca.models.checkpoints.foreign_generators import generator_prefixes, import_generator
from cyca.models.checkpoints.foreign_segmenters import KNOWN_SEGMENTERS, segmenters_in
from cyca.models.checkpoints.onnx_facts import output_shapes, read_onnx_metadata
from cyca.models.checkpoints.tensors import Tensors, describe, fill, read_metadata, read_tensors, to_safetensors
from cyca.models.checkpoints.torch_files import program_in
from cyca.models.classifier import Classifier
from cyca.models.folders.base import form_of
from cyca.models.folders.files import blaming, first_fault, kind_in
from cyca.models.generators import Generator, GeneratorShape, build_generator

FORMAT_VERSION = 6  # the newest; a file gets the oldest that can describe it, so that earlier releases open it
MAX_CLASSES = 100_000
METADATA_KEY = "cyca"
AUXILIARY = "aux_classifier."  # torchvision's second head, which only its training loss reads
_DENSE_HEAD = re.compile(r"seg\w*_head|decode_head|decoder|aspp|(^|\.)up(conv|s|sample)?_?\d*\.")
Byte = Annotated[int, Field(ge=0, le=255)]


class Intensities(BaseModel, frozen=True, extra="forbid"):
    """Which values of a 16-bit file or a scan are black and white. Unset for a network of 8-bit files."""

    input_range: Levels | None = None
    output_range: Levels | None = None


class GeneratorCard(BaseModel, frozen=True, extra="forbid"):
    format_version: int = 1
    kind: Literal["generator"] = "generator"
    architecture: GeneratorShape
    preprocessing: Intensities = Intensities()
    recipe: dict[str, Any] = Field(default_factory=dict)

    @field_serializer("format_version")
    def _version(self, stated: int) -> int:
        shape, levels = self.architecture, self.preprocessing
        if (
            is_per_band(levels.input_range)
            or is_per_band(levels.output_range)
            or {shape.in_channels, shape.out_channels} - {1, 3}
        ):
            return 6
        return 5 if self.architecture.family == "redraw" else 1


@dataclass(frozen=True)
class GeneratorCheckpoint:
    network: Generator
    card: GeneratorCard

    def to_bytes(self) -> bytes:
        return pack(self.network.state_dict(), self.card)


class ModelCard(BaseModel, frozen=True, extra="forbid"):
    format_version: int = 1
    kind: Literal["classifier", "segmenter"] = "classifier"
    architecture: Architecture
    preprocessing: Preprocessing
    classes: list[str] = Field(min_length=2, max_length=MAX_CLASSES)
    # An imported network is stored under the keys that it came with, so that it loads in its owner's code.
    original_names: dict[str, str] = Field(default_factory=dict)
    recipe: dict[str, Any] = Field(default_factory=dict)

    @property
    def output_names(self) -> list[str]:
        """The classes for which the network has an output."""
        return self.classes

    @field_serializer("format_version")
    def _version(self, stated: int) -> int:
        is_for_scans = is_per_band(self.preprocessing.input_range) or self.preprocessing.channels not in (1, 3)
        return 6 if is_for_scans else self._version_needed()

    def _version_needed(self) -> int:
        if self.architecture.config is not None or self.preprocessing.crop_mode != "center" or self.preprocessing.bgr:
            return 3
        return 1 if self.preprocessing.resizes_plainly else 2


class StoredValues(BaseModel, frozen=True, extra="forbid"):
    """How mask files hold each class: as a grey level, as a colour, or with both, as an entry of a palette."""

    levels: list[Annotated[int, Field(ge=0, le=65_535)]] | None = None
    colours: list[tuple[Byte, Byte, Byte]] | None = None

    def suits(self, classes: int) -> bool:
        lengths = {len(part) for part in (self.levels, self.colours) if part is not None}
        return lengths == {classes} and not (self.levels and self.colours and max(self.levels) > 255)


class SegmenterCard(ModelCard, frozen=True):
    kind: Literal["segmenter"] = "segmenter"
    classes: list[str] = Field(min_length=2, max_length=255)
    colours: list[tuple[Byte, Byte, Byte]]
    frame: tuple[PositiveInt, PositiveInt]  # the usual height and width of the files that it was made for
    ignore: list[str] = Field(default_factory=list)  # mask values or classes, besides 255
    # Format version 4. `sigmoid` says that the network has one output, which is for the second of two classes.
    sigmoid: bool = Field(default=False, exclude_if=lambda sigmoid: not sigmoid)
    mask_values: StoredValues | None = Field(default=None, exclude_if=lambda values: values is None)  # of its source

    @property
    def output_names(self) -> list[str]:
        return self.classes[1:] if self.sigmoid else self.classes

    def _version_needed(self) -> int:
        library, name = self.architecture.library, self.architecture.name
        is_new = library == "torchvision" and (name.startswith("lraspp_") or self.preprocessing.channels == 1)
        if is_new or library in ("smp", "transformers") or self.sigmoid or self.mask_values:
            return 4
        if self.preprocessing.backbone_size:
            return 4
        return super()._version_needed()

    @model_validator(mode="after")
    def _check_colours(self) -> SegmenterCard:
        if len(self.colours) != len(self.classes):
            raise ValueError("each class needs one colour")
        if self.mask_values and not self.mask_values.suits(len(self.classes)):
            raise ValueError("each class needs one mask value")
        if self.sigmoid and (len(self.classes) != 2 or self.architecture.library in ("cyca", "timm")):
            raise ValueError("one output is for two classes, in another library's segmenter")
        if self.preprocessing.crop:
            raise ValueError("a segmenter sees the whole image, not a crop")
        return self


@dataclass(frozen=True)
class ModelCheckpoint:
    network: TaskModel
    card: ModelCard
    unused: Tensors = field(default_factory=dict)  # kept so that the file still loads in its owner's code

    def tensors(self) -> Tensors:
        """Under the keys that they came with."""
        architecture, names, network = self.card.architecture, self.card.original_names, self.network.network
        is_plain = architecture.config is None
        tensors = network.state_dict() if is_plain else form_of(architecture.library).saved_tensors(network)
        return {names.get(name, name): tensor for name, tensor in tensors.items()} | self.unused

    def to_bytes(self) -> bytes:
        return pack(self.tensors(), self.card)

    def with_card(self, **changes: Any) -> ModelCheckpoint:
        card = self.card.model_copy(update=changes)
        self.network.preprocess_as(card.preprocessing)
        return ModelCheckpoint(self.network, card, self.unused)


Card = GeneratorCard | ModelCard
_CARDS: dict[str, type[Card]] = {"generator": GeneratorCard, "segmenter": SegmenterCard}


def pack(tensors: Tensors, card: BaseModel) -> bytes:
    return to_safetensors(tensors, {METADATA_KEY: card.model_dump_json()})


def read_card(metadata: dict[str, str], path: Path) -> Card:
    try:
        stated = json.loads(metadata[METADATA_KEY])
        version = stated["format_version"]
        if version > FORMAT_VERSION:
            raise CycaError(f"{path} has format version {version}, which is newer than this cyca. Upgrade cyca.")
        return _CARDS.get(stated.get("kind"), ModelCard).model_validate(stated)
    except ValidationError as error:
        reason = first_fault(error)
    except ValueError, TypeError, KeyError, RecursionError:
        reason = "it is not a JSON object with a format_version"
    raise CycaError(f"{path} has metadata that cyca cannot use ({reason}). Copy or export it again.")


def kind_of(path: Path, arch: str | None = None, key: str | None = None) -> str:
    """generator, classifier or segmenter: what a file says that it is, or else what it looks like.

    A file that looks like none of them is refused here, before a guess at its kind can put the blame on the data.
    """
    if path.is_dir():
        return kind_in(path)
    is_onnx = path.suffix.lower() == ".onnx"
    if METADATA_KEY in (metadata := read_onnx_metadata(path) if is_onnx else read_metadata(path)):
        return read_card(metadata, path).kind
    if is_onnx:
        return kind_by_outputs(output_shapes(path), key)
    if program_in(path):  # only running it would tell, as `kind_of_model` does
        return "classifier"
    stored = read_tensors(path)
    if generator_prefixes(stored.tensors):
        return "generator"
    if segmenters_in(stored.tensors):
        return "segmenter"
    if _may_classify(stored.tensors) or classifiers_in(stored, architecture_named(arch) if arch else None):
        return "classifier"
    raise CycaError(
        f"{path} is no segmenter, classifier or generator that cyca knows. It has {describe(stored.tensors)}. "
        f"{KNOWN_SEGMENTERS} Train one on your images and masks with `cyca train model`."
    )


def kind_by_outputs(shapes: Mapping[str, Sequence[int]], key: str | None) -> str:
    """Of a black box. A segmenter gives maps alone, since a classifier may give some beside its scores."""
    chosen = [shapes[key]] if key is not None and key in shapes else shapes.values()
    return "segmenter" if chosen and all(map(is_map, chosen)) else "classifier"


def is_map(shape: Sequence[int]) -> bool:
    return len(shape) <= 4 and sum(side != 1 for side in shape[1:]) >= 2


def _may_classify(tensors: Tensors) -> bool:
    """Whether a network ends in a linear layer, so that --arch could name it."""
    layers = {name: tensor.ndim for name, tensor in tensors.items() if name.endswith("weight") and tensor.ndim > 1}
    if any(axes == 4 and _DENSE_HEAD.search(name) for name, axes in layers.items()):
        return False
    axes = list(layers.values())
    return 2 in (axes if list(layers) == sorted(layers) else axes[-1:])  # safetensors forgets the layers' order


def is_whole_export(path: Path) -> bool:
    """Whether it is an ONNX file of cyca's own, other than a bare model, which is run as anyone's is."""
    metadata = read_onnx_metadata(path) if path.suffix.lower() == ".onnx" else {}
    return METADATA_KEY in metadata and (metadata.get("kind") == "generator" or metadata.get("layout") != "NCHW")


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
        given = as_stated(parse_range(str(levels)), card.preprocessing.input_range)
        intensities = Intensities(input_range=given, output_range=card.preprocessing.output_range or given)
        card = card.model_copy(update={"preprocessing": intensities})
    with torch.device("meta"):
        network = build_generator(card.architecture)
    fill(network, tensors, path)
    return GeneratorCheckpoint(network, card)


def build_model(card: ModelCard, weights: bool | Path = False) -> TaskModel:
    preprocessing, provider, name = card.preprocessing, card.architecture.provider, card.architecture.name
    if card.kind == "segmenter":
        return provider.segmenter(name, preprocessing, len(card.output_names), weights)
    network = provider.build(name, len(card.classes), preprocessing.channels, preprocessing.size, weights)
    return Classifier(network, preprocessing)


def restore_model(card: ModelCard, tensors: Tensors, path: Path) -> ModelCheckpoint:
    """`tensors` are under the network's own names, or else as its library's folder has them."""
    if card.architecture.config is not None:
        with blaming(path):
            form = form_of(card.architecture.library)
            wrapped = form.segmenter if card.kind == "segmenter" else Classifier
            return ModelCheckpoint(wrapped(form.restore(card, tensors, path), card.preprocessing).eval(), card)
    if not card.architecture.provider.knows(card.architecture.name):
        raise CycaError(f"{path} needs {card.architecture}, which is not installed. Upgrade cyca and that library.")
    try:
        with torch.device("meta"):
            outline = build_model(card).network
    except (CycaError, RuntimeError, ValueError, AssertionError) as error:
        raise CycaError(
            f"{path} describes no network that cyca can build ({explain(error)}). Export it again."
        ) from None
    unused = {name: tensor for name, tensor in tensors.items() if name.startswith(AUXILIARY)}
    fill(outline, {name: tensor for name, tensor in tensors.items() if name not in unused}, path)
    model = build_model(card)  # again, because networks have buffers that no file holds
    model.network.load_state_dict(outline.state_dict())
    return ModelCheckpoint(model.eval(), card, unused)


def check_has_weights(path: Path) -> None:
    if kind := "an ONNX file" if path.suffix.lower() == ".onnx" else program_in(path) and "a program":
        raise CycaError(f"{path} is {kind}, which can only be run. Use the weights that it came from.")


def load_own_model(path: Path) -> ModelCheckpoint | None:
    """None for a file that cyca did not write."""
    check_has_weights(path)
    if path.is_dir() or METADATA_KEY not in (metadata := read_metadata(path)):
        return None
    card = read_card(metadata, path)
    if not isinstance(card, ModelCard):
        raise CycaError(
            f"{path} is a generator, and this needs a classifier or a segmenter. Generators are for `cyca translate`."
        )
    tensors = read_tensors(path, unwrap=False).tensors
    own = {original: name for name, original in card.original_names.items()}
    return restore_model(card, {own.get(name, name): tensor for name, tensor in tensors.items()}, path)
