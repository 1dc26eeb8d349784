"""What loading anyone's model has in common: what its file says, and whether it works on labelled images."""

import logging
from pathlib import Path

import numpy as np

from cyca.data.labels import listed
from cyca.engine.objective import mean_recall, skill
from cyca.errors import CycaError, UsageError
from cyca.models.backbones import IMAGENET_MEAN, IMAGENET_STD
from cyca.models.checkpoints.format import ModelCard, ModelCheckpoint, load_own_model
from cyca.models.checkpoints.spec import ModelSpec

log = logging.getLogger(__name__)
# ImageNet, -1 to 1, 0 to 1, 0 to 255, MNIST, CIFAR-10
NORMALISATIONS = (
    (IMAGENET_MEAN, IMAGENET_STD),
    ((0.5,), (0.5,)),
    ((0.0,), (1.0,)),
    ((0.0,), (1 / 255,)),
    ((0.1307,), (0.3081,)),
    ((0.4914, 0.4822, 0.4465), (0.247, 0.2435, 0.2616)),
)
LEAST_STATED_SKILL = 0.25  # a user who states the preprocessing is believed, unless the model all but guesses


def own_model(spec: ModelSpec) -> ModelCheckpoint | None:
    if (own := load_own_model(spec.path)) is None:
        return None
    for name in spec.hints:
        raise UsageError(f"--{name}: {spec.path} says this of itself. Drop the option.")
    return own.with_card(preprocessing=own.card.preprocessing.model_copy(update=spec.preprocessing))


def check_count(path: Path, outputs: int, classes: list[str]) -> None:
    if len(set(classes)) != outputs or len(classes) != outputs:
        raise CycaError(
            f"{path} has {outputs} outputs, but the classes are these {len(set(classes))}: {listed(classes)}. "
            "Name them all, in its order, with --classes."
        )


def check_skill(path: Path, card: ModelCard, confusion: np.ndarray, needed: float, unit: str) -> None:
    counts, taken_for = confusion.sum(1), confusion.argmax(1)
    present = np.flatnonzero(counts)
    for index in present if len(set(taken_for[present])) > 0.8 * len(present) else ():
        other = taken_for[index]
        swapped = counts[index] >= 4 and other != index and confusion[index, other] >= 0.75 * counts[index]
        if swapped and counts[other] and taken_for[other] != other:
            raise CycaError(
                f"{path} takes class {card.classes[index]!r} for {card.classes[other]!r}, so its outputs are in "
                "another order. Give that order with --classes."
            )
    guess = f"{card.architecture} at {card.preprocessing}"
    score = f"{mean_recall(confusion):.0%} of a class's {unit}"
    if skill(confusion) < needed:
        raise CycaError(
            f"{path} gets only {score} right on average ({guess}). Either it was not trained on such images, or it "
            "needs other preprocessing: give --classes, --size, --mean and --std."
        )
    log.info("Read %s as %s. On a labelled sample it gets %s right on average.", path, guess, score)
