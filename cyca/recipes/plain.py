"""Cross-entropy and nothing else. The other recipes start from these settings."""

from cyca.config.load import Table
from cyca.methods.supervised import Supervised
from cyca.stages.base import Recipe
from cyca.stages.conclude import Score
from cyca.stages.fit import Train
from cyca.stages.model_run import Recipes
from cyca.stages.prepare import HoldOut, Prepare
from cyca.tasks.training import Defaults

FROM_NOTHING = {"steps": 3000, "batch_size": 128, "learning_rate": 4e-3}
FINE_TUNING = {"steps": 400, "batch_size": 32, "learning_rate": 5e-4, "encoder_share": 0.08, "average_decay": 0.95}
UNSMOOTHED = {"smoothing": 0, "balance": 0}
CLASSIFIER = Defaults(FROM_NOTHING | UNSMOOTHED | {"weight_decay": 0.1}, FINE_TUNING | UNSMOOTHED)
CLASSIFIER_EPOCHS, SEGMENTER_EPOCHS = 3, 1  # at least, so that a large set is not left half seen


def for_segmenter(
    steps: int,
    frozen_steps: int,
    own: Table,
    frozen: Table | None = None,
    detailed: Table | None = None,
    large: Table | None = None,
) -> Defaults:
    """`frozen_steps` and `frozen` are for a decoder that is trained alone, and `detailed` if it sees every pixel."""
    whole = {
        "steps": steps,
        "batch_size": 8,
        "learning_rate": 4e-3,
        "smoothing": 0,
        "balance": 0.4,
        "weight_decay": 0.05,
    }
    backbone = whole | {"batch_size": 4, "learning_rate": 2e-3, "encoder_share": 0.15}
    return Defaults(
        whole | own, backbone | own | (large or {}), (frozen or {}) | {"steps": frozen_steps}, detailed or {}
    )


def training(stage: Train, caches: bool = True) -> Recipe:
    return Recipe(HoldOut(), Prepare(caches=caches), stage, Score())


TRAIN: Recipes = {
    "classifier": training(Train(Supervised, CLASSIFIER, least_epochs=CLASSIFIER_EPOCHS)),
    "segmenter": training(Train(Supervised, for_segmenter(1200, 600, {"balance": 0}), least_epochs=SEGMENTER_EPOCHS)),
}
