"""Each recipe: its method, and where its settings differ from that method's defaults.

The command line lists the recipes from here, so methods are named and not imported.
"""

import pkgutil
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cyca.models.generators import GeneratorShape


@dataclass(frozen=True)
class Recipe:
    method_name: str  # a class in this package, as file:Class
    small: dict[str, Any] = field(default_factory=dict)  # for a network that is trained whole
    large: dict[str, Any] = field(default_factory=dict)  # for a pretrained backbone
    augments: bool = False
    leaves_out: tuple[str, ...] = ()  # families of augmentation
    source: str = "plain"  # how `adapt` trains a source model, if it has none
    small_source: dict[str, Any] = field(default_factory=dict)  # over that recipe's `small`
    translates: bool = False  # whether `adapt` first restyles the source and trains on that
    caches: bool = True  # whether it can do with the frozen layers' output in place of pixels
    frozen: dict[str, Any] = field(default_factory=dict)  # over `large`, for a segmenter whose head alone is trained

    @property
    def method(self) -> Any:
        return pkgutil.resolve_name(f"cyca.methods.{self.method_name}")


_FINE_TUNING = {"batch_size": 32, "learning_rate": 5e-4, "encoder_share": 0.08, "average_decay": 0.95}
_SMALL_SOURCE = {"steps": 3000, "batch_size": 128, "learning_rate": 4e-3}
_PLAIN_SOURCE = _SMALL_SOURCE | {"weight_decay": 0.1, "smoothing": 0, "balance": 0}

_CLASSIFIER_TRAINING = {
    "default": Recipe(
        "supervised:Supervised",
        _SMALL_SOURCE | {"ascent_share": 0.125},
        _FINE_TUNING | {"steps": 400},
        augments=True,
    ),
    "plain": Recipe(
        "supervised:Supervised",
        _PLAIN_SOURCE,
        _FINE_TUNING | {"steps": 400, "smoothing": 0, "balance": 0},
    ),
    "mada": Recipe(
        "mada:Mada",
        _PLAIN_SOURCE | {"steps": 1000, "batch_size": 64, "smooth_ascent": True},
        _FINE_TUNING | {"steps": 200, "batch_size": 16, "smoothing": 0, "balance": 0, "ascent_steps": 5},
        caches=False,
    ),
}


def _adversarial(small: dict[str, Any], **framework: Any) -> Recipe:
    large = {"steps": 500, "batch_size": 32, "learning_rate": 1e-5, "discriminator_widths": (1024, 1024)}
    common = {"weight_decay": 0, **framework}
    gentle = {"learning_rate": 1e-3, "weight_decay": 0.02}  # the papers' source networks have little or no batch norm
    return Recipe(
        "adda:Adda", {"steps": 3000, "batch_size": 128, **small, **common}, large | common, small_source=gentle
    )


_CLASSIFIER_ADAPTING = {
    "default": Recipe(
        "self_training:SelfTraining",
        {"steps": 2100},
        _FINE_TUNING | {"steps": 200, "fitted_teacher": True, "confidence": 0.7, "source_first": 0},
        augments=True,
        source="default",
        # These prepare a model for unseen domains, but self-training ends worse with them.
        leaves_out=("clutter", "stroke"),
        small_source={"ascent_share": 0},
    ),
    "adda": _adversarial({"learning_rate": 1e-4}),
    "cycada": replace(
        _adversarial({"steps": 800, "learning_rate": 1e-4}, gate=0.6, reads="logits"),
        source="default",
        small_source={},
        translates=True,
    ),
    "dann": _adversarial({"learning_rate": 1e-3, "discriminator_rate": 1e-3}, sharing="tied", loss="minimax"),
    "confusion": _adversarial({"learning_rate": 1e-3, "discriminator_rate": 1e-3}, sharing="tied", loss="confusion"),
}

_SCENES = {"batch_size": 8, "learning_rate": 4e-3, "smoothing": 0, "balance": 0.4, "weight_decay": 0.05}
_BACKBONE = _SCENES | {"batch_size": 4, "learning_rate": 2e-3, "encoder_share": 0.15}
_SCENE_CRITIC = {"discriminator_widths": (512, 256), "gate": 0.6, "gate_window": 100}


def _for_scenes(method: str, steps: tuple[int, int], own: dict, **more: Any) -> Recipe:
    """`steps` are for a network that is trained whole, and for a head alone."""
    own = own | {"steps": steps[0]}
    frozen = more.pop("frozen", {}) | {"steps": steps[1]}
    return Recipe(method, _SCENES | own, _BACKBONE | own, frozen=frozen, **more)


def _aligning(loss: str) -> Recipe:
    """CyCADA's feature stage for GTA5, at a tenth of its weight: more imposes the source's class shares."""
    framework = {"sharing": "tied", "reads": "logits", "loss": loss, "alignment": 0.01, "learning_rate": 2e-4}
    return _for_scenes("adda:Adda", (850, 450), _SCENE_CRITIC | framework, source="default")


MODEL_RECIPES = {
    "classifier": _CLASSIFIER_TRAINING,
    "segmenter": {
        "default": _for_scenes("supervised:Supervised", (1200, 600), {}, augments=True),
        "plain": _for_scenes("supervised:Supervised", (1200, 600), {"balance": 0}),
        "mada": _for_scenes("mada:Mada", (500, 200), {"ascent_steps": 5, "domain_images": 64}, caches=False),
    },
}
ADAPT_RECIPES = {
    "classifier": _CLASSIFIER_ADAPTING,
    "segmenter": {
        "default": _for_scenes(
            "mean_teacher:MeanTeacher",
            (700, 450),
            {"discriminator_widths": (64, 64), "gate_window": 20, "balance": 0.5},
            frozen={"target_balance": 0.1, "balance": 0.4},
            augments=True,
            source="default",
        ),
        "adda": _aligning("inverted"),
        "cycada": replace(_aligning("inverted"), translates=True),
        "dann": _aligning("minimax"),
        "confusion": _aligning("confusion"),
    },
}

TRANSLATOR_RECIPES: dict[str, dict[str, Any]] = {
    "default": {"identity": 0, "cycle": 2, "semantic": 0.2, "regions": 10, "critic_norm": False, "pool": 0},
    "cycada": {"identity": 0, "semantic": 1},
    "cyclegan": {},
}
AUGMENT_RECIPES = "default", "mada"


def names_in(recipes: dict[str, dict[str, Recipe]]) -> list[str]:
    """For any task."""
    return list({name: None for of_task in recipes.values() for name in of_task})


def translation_defaults(recipe: str, generator: GeneratorShape, small: bool, on_gpu: bool) -> dict[str, Any]:
    """The papers' generators get the papers' settings. Smaller ones have to learn in far fewer steps."""
    settings = TRANSLATOR_RECIPES[recipe].copy()
    if generator.width < 64:
        settings |= {"learning_rate": 6e-4, "critic_rate": 6e-4, "critic_width": 32, "average_decay": 0.98}
        settings |= {"batch_size": 4, "crop": 128, "steps": 600}
    if small:  # the cycle's weight is that of CyCADA's digit runs
        settings |= {"batch_size": 32, "steps": 2000} | ({} if recipe == "cyclegan" else {"cycle": 1, "semantic": 1})
    elif not on_gpu:
        settings["semantic_images"] = 1
    if recipe == "default":
        settings |= (
            {"halo": 200, "cycle_slack": 0.1, "moments": 4, "warm_up": 0.1, "learning_rate": 1.5e-4}
            if generator.family == "light"
            else {"anchor": 10}
        )
    return settings | ({"steps": 10 * settings.get("steps", 10_000)} if on_gpu else {})


def ascent_defaults(recipe: str, strength: float) -> dict[str, Any]:
    """For `augment`. In the default recipe, random styles do what the auto-encoder's term is for."""
    if recipe == "mada":
        return {"gamma": 5 * strength}
    return {"ascent_steps": 1, "ascent_levels": 4 * strength, "ascent_cells": 2, "beta": 0}
