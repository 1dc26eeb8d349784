"""What the libraries' folders have in common."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from torch import nn

from cyca.errors import CycaError
from cyca.models.backbones import Architecture
from cyca.models.base import Preprocessing
from cyca.models.checkpoints.tensors import Tensors
from cyca.models.small import Size

if TYPE_CHECKING:
    from cyca.models.checkpoints.format import ModelCard
    from cyca.models.segmenter import Segmenter

Config = dict[str, Any]
SMP_NAMES = "_class_names"  # smp has no entry for them, and passes over those that start like this


@dataclass(frozen=True)
class Stated:
    """What someone else's model says of itself."""

    preprocessing: dict[str, Any] = field(default_factory=dict)  # fields of `Preprocessing`
    classes: list[str] | None = None

    def checked(self) -> Stated:
        """Raises `ValidationError`, so that a config's fault is not put on an option."""
        scalars = {name: self.preprocessing.get(name, [1])[:1] for name in ("mean", "std")}
        Preprocessing.model_validate({"size": (8, 8)} | self.preprocessing | scalars)
        return self

    def __or__(self, other: Stated) -> Stated:
        return Stated(self.preprocessing | other.preprocessing, other.classes or self.classes)


@dataclass(frozen=True)
class Opened:
    """Someone else's network, from standardised NCHW images to logits."""

    network: nn.Module
    architecture: Architecture
    channels: int
    outputs: int
    size: Size  # at which it runs
    stated: Stated
    fixed_size: bool = False


class Form(Protocol):
    """A module of this package."""

    def open_network(self, config: Config, stated: Stated, tensors: Tensors, path: Path) -> Opened:
        """Of a folder's config.json and weights."""

    def restore(self, card: ModelCard, tensors: Tensors, path: Path) -> nn.Module:
        """Of one of cyca's checkpoints."""

    def segmenter(self, network: nn.Module, preprocessing: Preprocessing) -> Segmenter:
        """Where the library has segmenters."""

    def saved_tensors(self, network: nn.Module) -> Tensors:
        """Under the keys that the library's own files have."""

    def configs(self, card: ModelCard, network: nn.Module) -> dict[str, Config]:
        """The JSON files of its folder, by name."""


def form_of(library: str) -> Form:
    return importlib.import_module(f"cyca.models.folders.{library}")


def distinct_names(given: Any) -> list[str] | None:
    """Of a list, or of a mapping from output to name. ImageNet's second crane becomes 'crane (517)'."""
    if isinstance(given, Mapping):
        by_output = {int(index): name for index, name in given.items()}
        given = [by_output.get(index, index) for index in range(len(by_output))]
    if not isinstance(given, list | tuple) or all(name == f"LABEL_{index}" for index, name in enumerate(given)):
        return None
    names: dict[str, None] = {}
    for index, name in enumerate(str(one).strip() for one in given):
        names[f"{name} ({index})" if name in names or not name else name] = None
    return list(names)


def check_holds(outline: nn.Module, tensors: Tensors, path: Path) -> None:
    """A config can describe any size in a few bytes, so this is asked before the network is allocated."""
    if sum(one.numel() for one in outline.parameters()) > 2 * sum(one.numel() for one in tensors.values()):
        raise CycaError(f"{path} describes far more weights than it holds. Save the model again.")


def crop_fraction(side: int, resized: int) -> float:
    """The `crop` under which images are first resized to `resized`, in spite of rounding."""
    crop = side / resized
    return crop if Preprocessing.side_before_crop(side, crop) == resized else side / (resized + 0.5)
