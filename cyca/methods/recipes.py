"""Each recipe: its method, and where its settings differ from that method's defaults."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from cyca.methods.adda import Adda
from cyca.methods.self_training import SelfTraining
from cyca.methods.supervised import Supervised
from cyca.training import config
from cyca.training.method import Method


@dataclass(frozen=True)
class Recipe:
    method: Callable[..., Method]
    settings: type[config.Optimisation]
    small: dict[str, Any] = field(default_factory=dict)  # for a network that is trained whole
    large: dict[str, Any] = field(default_factory=dict)  # for a pretrained backbone
    augments: bool = False
    source: str = "plain"  # how `adapt` trains a source model, if it has none

    def defaults(self, large: bool) -> dict[str, Any]:
        return self.large if large else self.small


_FINE_TUNING = {"batch_size": 32, "learning_rate": 5e-4, "encoder_share": 0.08, "average_decay": 0.95}
_SMALL_SOURCE = {"steps": 3000, "batch_size": 128, "learning_rate": 4e-3}

MODEL_RECIPES = {
    "default": Recipe(Supervised, config.Optimisation, _SMALL_SOURCE, _FINE_TUNING | {"steps": 400}, augments=True),
    "plain": Recipe(
        Supervised,
        config.Optimisation,
        _SMALL_SOURCE | {"learning_rate": 1e-3, "smoothing": 0, "balance": 0},
        _FINE_TUNING | {"steps": 400, "smoothing": 0, "balance": 0},
    ),
}


def _adversarial(small: dict[str, Any], **framework: Any) -> Recipe:
    large = {"steps": 500, "batch_size": 32, "learning_rate": 1e-5, "discriminator_widths": (1024, 1024)}
    common = {"weight_decay": 0, **framework}
    return Recipe(Adda, config.Adversarial, {"steps": 3000, "batch_size": 128, **small, **common}, large | common)


ADAPT_RECIPES = {
    "default": Recipe(
        SelfTraining,
        config.SelfTraining,
        {"steps": 2100},
        _FINE_TUNING | {"steps": 200, "fitted_teacher": True, "confidence": 0.7, "source_first": 0},
        augments=True,
        source="default",
    ),
    "adda": _adversarial({"learning_rate": 1e-4}),
    "dann": _adversarial({"learning_rate": 1e-3, "discriminator_rate": 1e-3}, sharing="tied", loss="minimax"),
    "confusion": _adversarial({"learning_rate": 1e-3, "discriminator_rate": 1e-3}, sharing="tied", loss="confusion"),
}
