"""Asking the foundation models about a source and a target."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cyca.config.registry import FOUNDATIONS
from cyca.data.dataset import Dataset
from cyca.data.layout import Sample
from cyca.errors import CycaError
from cyca.io.levels import AnyRange
from cyca.models.base import make_preprocessing
from cyca.teachers.foundation import SIZE

log = logging.getLogger(__name__)
GMACS = 10.5  # of them all, for one image


class Answers(NamedTuple):
    features: dict[str, Tensor]
    cosines: Tensor | None  # to the classes' texts
    missing: list[str]


def if_at_hand[Teacher](name: str, build: Callable[[Any], Teacher]) -> Teacher | None:
    try:
        return build(FOUNDATIONS.load(name))
    except CycaError as error:
        log.warning("Going on without the teacher %s, since %s.", name, str(error).rstrip("."))
        return None


def ask(
    names: Sequence[str], samples: Sequence[Sample], texts: Sequence[str], levels: AnyRange | None, device: torch.device
) -> Answers:
    """One at a time, to spare memory. One that is not at hand is left out."""
    features, cosines, missing, images = {}, None, [], None
    for name in dict.fromkeys(names):
        if (foundation := if_at_hand(name, lambda kind: kind(device))) is None:
            missing.append(name)
            continue
        to_unit = make_preprocessing(3, size=SIZE, mean=[0], std=[1], input_range=levels).to_unit
        images = images or Dataset(samples, None, to_unit, levels)
        features[name] = foundation.features(images)
        if (read := foundation.text_features(texts)) is not None:
            cosines = features[name] @ read.T
    return Answers(features, cosines, missing)
