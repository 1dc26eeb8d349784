"""Networks by name, from the library that provides each. A library is imported only when it is needed."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from pydantic import BaseModel, Field, field_validator, model_validator
from torch import Tensor, nn

from cyca.config.registry import PROVIDERS
from cyca.errors import UsageError
from cyca.models.base import Preprocessing
from cyca.models.small import SMALL_NETWORKS, Size

if TYPE_CHECKING:
    from cyca.models.segmenter import Segmenter

DEFAULT_BACKBONE = "vit_small_patch14_dinov2.lvd142m"
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SMALL_SIDE = 64  # up to here, an image is no photo, and pretrained backbones know nothing of it
NAME = r"^[A-Za-z0-9_.\-]{1,100}$"  # timm would take one with a colon or a slash as something to fetch
SMP_CLASS = "_model_class"  # the entry of a config that marks a folder as smp's


class UsualInput(NamedTuple):
    """What a network is usually trained with."""

    size: Size | None
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    resizing: tuple[float, str] | None = None  # the centre crop and the interpolation


class Provider(Protocol):
    """A module in `providers`. `weights` is True for pretrained ones from the hub, or a local file of them."""

    PRETRAINED: bool  # whether its networks are made for photos
    CLASSIFIERS: dict[str, str]  # a key that marks a family's files, and its members, with choices as {a|b}

    def knows(self, name: str) -> bool: ...
    def usual_input(self, name: str) -> UsualInput: ...
    def input_size(self, name: str, native: Size) -> Size:
        """For a new classifier: near the images' own size, within what the network is made for."""

    def window_size(self, name: str, frame: Size, most_pixels: int, wanted: Size | None = None) -> Size:
        """The size at which a segmenter sees a frame: in its shape, near its own size, and in whole cells."""

    def build(self, name: str, classes: int, channels: int, size: Size, weights: bool | Path = False) -> nn.Module: ...
    def segmenter(self, name: str, preprocessing: Preprocessing, classes: int, weights: bool | Path) -> Segmenter: ...
    def segmenters_in(self, tensors: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
        """The tensors that look like one of its segmenters, by their keys' prefix.

        A provider that finds any also has `recognise(tensors, name)`, which lists the networks that they fit.
        """


class Architecture(BaseModel, frozen=True, extra="forbid"):
    library: str
    name: str = Field(pattern=NAME)
    # Format version 3: a network from its library's folder has transformers' config, or timm's model_args.
    # Version 4: one of smp has its class's arguments.
    config: dict[str, Any] | None = Field(default=None, exclude_if=lambda config: config is None)

    @field_validator("library")
    @classmethod
    def _is_provided(cls, library: str) -> Any:
        if library not in PROVIDERS:
            raise ValueError(f"the library is none of {', '.join(PROVIDERS)}")
        return library

    @model_validator(mode="after")
    def _check_config(self) -> Architecture:
        if self.config is not None and self.library not in ("timm", "transformers", "smp"):
            raise ValueError(f"a network of {self.library} takes no config")
        return self

    @property
    def provider(self) -> Provider:
        return PROVIDERS.load(self.library)

    @property
    def came_in_folder(self) -> bool:
        return self.config is not None and (self.library != "smp" or SMP_CLASS in self.config)

    @property
    def usual_input(self) -> UsualInput:
        return self.provider.usual_input(self.name)

    def __str__(self) -> str:
        return self.name if self.library == "cyca" else f"{self.name} ({self.library})"


def architecture_named(name: str) -> Architecture:
    """Read --arch: a built-in name, a timm name, or LIBRARY:NAME."""
    stated, _, bare = name.strip().removeprefix("timm/").rpartition(":")
    for library in [stated] if stated else ["cyca", "timm"]:
        for spelling in (bare, bare.lower()) if library in PROVIDERS and re.match(NAME, bare) else ():
            if PROVIDERS.load(library).knows(spelling):
                return Architecture(library=library, name=spelling)
    raise UsageError(
        f"--arch: there is no {name!r}. Choose from {', '.join(SMALL_NETWORKS)}, or a timm name like resnet18."
    )
