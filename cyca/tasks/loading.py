"""What loading anyone's model has in common: what its file says, and whether it works on labelled images."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cyca.config.options import refuse_unused
from cyca.data.labels import listed
from cyca.engine.objective import mean_recall, skill
from cyca.errors import CycaError, UsageError, explain
from cyca.io.levels import as_stated
from cyca.models.backbones import IMAGENET_MEAN, IMAGENET_STD
from cyca.models.base import TaskModel
from cyca.models.checkpoints.format import ModelCard, ModelCheckpoint, load_own_model
from cyca.models.checkpoints.spec import ModelSpec
from cyca.models.folders.base import Opened
from cyca.models.folders.files import open_folder

log = logging.getLogger(__name__)
IMPORTED = {"name": "imported"}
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
    levels = as_stated(spec.preprocessing.get("input_range"), own.card.preprocessing.input_range)
    return own.with_card(
        preprocessing=own.card.preprocessing.model_copy(update=spec.preprocessing | {"input_range": levels})
    )


def open_if_folder(spec: ModelSpec) -> Opened | None:
    if not spec.path.is_dir():
        return None
    refuse_unused(f"{spec.ckpt}, which has a config", arch=spec.arch, head=spec.head, key=spec.key)
    return open_folder(spec.path)


def stated_preprocessing(spec: ModelSpec, opened: Opened) -> dict[str, Any]:
    """By the options, and else by the model itself."""
    stated = opened.stated.preprocessing | spec.preprocessing
    if opened.fixed_size and stated["size"] != opened.size:
        raise UsageError(f"--size: {spec.ckpt} takes {opened.size[1]}x{opened.size[0]} images alone. Drop the option.")
    return stated


def missing(stated: dict[str, Any]) -> str:
    return ", ".join(f"--{name}" for name in ("mean", "std", "size") if name not in stated)


def unprepared(spec: ModelSpec, stated: dict[str, Any], more: str) -> UsageError:
    return UsageError(f"{spec.ckpt} does not say how its images were prepared. Give {missing(stated)}, {more}.")


def check_runs(spec: ModelSpec, model: TaskModel) -> None:
    try:
        with torch.no_grad():
            model(model.example(1))
    except (RuntimeError, AssertionError, ValueError) as error:
        reason = f"cannot take {model.preprocessing} ({explain(error)})"
        raise UsageError(f"--size: {spec.ckpt} {reason}. Give its own.") from None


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
