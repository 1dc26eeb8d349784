"""What recognising classifiers and segmenters has in common."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from cyca.models.backbones import Architecture
from cyca.models.checkpoints.tensors import Tensors
from cyca.models.small import Size


@dataclass(frozen=True)
class Recognised:
    architecture: Architecture
    channels: int
    classes: int  # its outputs
    size: Size | None  # where the weights fix it
    tensors: Tensors  # under our names
    original_names: dict[str, str]


def family(names: str) -> Iterator[str]:
    """The names between spaces, with choices as {a|b}."""
    for pattern in names.split():
        yield from map("".join, itertools.product(*(part.split("|") for part in re.split("[{}]", pattern))))
