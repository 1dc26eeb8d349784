"""cyca's checkpoint: one safetensors file whose metadata says how to rebuild and feed its network."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import safetensors.torch
import torch
from pydantic import AfterValidator, BaseModel, Field, ValidationError

from cyca.checkpoints.foreign_generators import import_generator
from cyca.checkpoints.tensors import Tensors, fill, read_tensors
from cyca.errors import CycaError, UsageError
from cyca.nets.generators import Generator, GeneratorShape, build_generator
from cyca.settings import BatchNormStatistics, parse_range

FORMAT_VERSION = 1
METADATA_KEY = "cyca"


def _ordered(levels: tuple[int, int]) -> tuple[int, int]:
    if not 0 <= levels[0] < levels[1] <= 65_535:
        raise ValueError("a range is [low, high] within 0 to 65535")
    return levels


Levels = Annotated[tuple[int, int], AfterValidator(_ordered)]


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


def pack(tensors: Tensors, card: BaseModel) -> bytes:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    return safetensors.torch.save(plain, {METADATA_KEY: card.model_dump_json()})


def read_card(metadata: dict[str, str], path: Path) -> GeneratorCard:
    try:
        version = json.loads(metadata[METADATA_KEY])["format_version"]
        if version > FORMAT_VERSION:
            raise CycaError(f"{path} has format version {version}, which is newer than this cyca. Upgrade cyca.")
        return GeneratorCard.model_validate_json(metadata[METADATA_KEY])
    except ValidationError as error:
        first = error.errors()[0]
        reason = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    except (ValueError, TypeError, KeyError, RecursionError):
        reason = "it is not a JSON object with a format_version"
    raise CycaError(f"{path} has metadata that cyca cannot use ({reason}). Copy or export it again.")


def load_generator(
    path: Path, key: str | None = None, batch_norm: BatchNormStatistics | None = None, levels: str | None = None
) -> GeneratorCheckpoint:
    """Read our own or a foreign generator. The other arguments are what a foreign file cannot say."""
    tensors, metadata = read_tensors(path)
    if METADATA_KEY in metadata:
        card = read_card(metadata, path)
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
