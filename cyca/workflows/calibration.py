"""Finding the preprocessing and class order of someone else's model, on labelled images that it should know."""

import contextlib
import logging
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cyca.checkpoints.format import ModelCheckpoint
from cyca.data.labels import class_indices
from cyca.data.layout import Item
from cyca.data.masks import Masks
from cyca.data.sets import ImageSet, as_unit, survey, turn_in_class
from cyca.devices import mixed_precision
from cyca.errors import CycaError, UsageError
from cyca.nets.backbones import IMAGENET_MEAN, IMAGENET_STD
from cyca.nets.models import Preprocessing, make_preprocessing
from cyca.tasks.base import confusion_matrix
from cyca.tasks.segmentation import sampled

log = logging.getLogger(__name__)

_SIDES = 224, 32, 64, 96, 128, 160, 256, 299
# ImageNet, -1 to 1, 0 to 1, MNIST, CIFAR-10, 0 to 255
_NORMALISATIONS = (
    (IMAGENET_MEAN, IMAGENET_STD),
    ((0.5,), (0.5,)),
    ((0.0,), (1.0,)),
    ((0.1307,), (0.3081,)),
    ((0.4914, 0.4822, 0.4465), (0.247, 0.2435, 0.2616)),
    ((0.0,), (1 / 255,)),
)
LEAST_ACCURACY = 0.7


@dataclass(frozen=True)
class _Trial:
    misfit: float
    checkpoint: ModelCheckpoint
    preprocessing: Preprocessing
    order: int = 0
    predicted: Tensor | None = None

    def unless_beaten_by(self, other: _Trial) -> _Trial:
        """The earlier, more usual choice wins a near tie."""
        return other if other.misfit < 0.9 * self.misfit - 1e-3 else self


class Calibration:
    def __init__(self, known: Sequence[Item], orders: list[list[str]], stated: dict[str, Any]) -> None:
        """`orders` are the possible orders of the classes, and `stated` is what the user said of the preprocessing."""
        shuffled = random.Random(0).sample(list(known), len(known))
        turns = turn_in_class(torch.tensor(class_indices(shuffled, orders[0]))).argsort(stable=True)
        self.native, self.levels = survey(shuffled)
        self.small = max(self.native) <= 64
        self.sample = [
            shuffled[index] for index in turns[: 256 if self.small else min(max(4 * len(orders[0]), 64), 256)]
        ]
        self.orders, self.stated = orders, stated
        self.truths = [torch.tensor(class_indices(self.sample, order)) for order in orders]
        self._images: dict[tuple[int, int], Tensor] = {}

    def best_of(self, path: Path, candidates: Sequence[ModelCheckpoint], fixed_size: bool) -> ModelCheckpoint:
        best = self._search(candidates[0], fixed_size)
        for candidate in candidates[1:]:
            best = best.unless_beaten_by(self._trial(candidate, best.preprocessing))
        if best.predicted is None:
            raise UsageError(f"--size: {best.checkpoint.card.architecture} cannot take images of that size.")
        checkpoint = best.checkpoint.with_card(preprocessing=best.preprocessing, classes=self.orders[best.order])
        _check(
            path,
            checkpoint,
            confusion_matrix(self.truths[best.order], best.predicted, len(self.orders[0])),
            self.stated,
        )
        return checkpoint

    def _search(self, checkpoint: ModelCheckpoint, fixed_size: bool) -> _Trial:
        """Try the usual sizes and normalisations, changing one thing at a time."""
        first = checkpoint.card.preprocessing
        first = first.model_copy(update={"input_range": first.input_range or self.levels})
        x = self._pixels(first)
        own = [[round(value, 4) for value in part.tolist()] for part in (x.mean((0, 2, 3)), x.std((0, 2, 3)) + 1e-4)]
        normalisations = [
            {"mean": mean, "std": std} for mean, std in (*_NORMALISATIONS, own) if len(mean) <= first.channels
        ]
        sizes = [self.native, *((side, side) for side in _SIDES if side <= 4 * max(self.native) or side == 224)]
        resizings = [{"size": size} for size in sizes if not fixed_size and 8 <= min(size) <= max(size) <= 512]
        best, tried = self._trial(checkpoint, first), {first}
        choices: list[dict[str, Any]]
        for choices in resizings[:1], normalisations, resizings, normalisations:
            start = best.preprocessing.model_dump()
            for choice in choices:
                wanted = make_preprocessing(first.channels, **(start | choice | self.stated))
                if wanted not in tried:
                    tried.add(wanted)
                    best = best.unless_beaten_by(self._trial(checkpoint, wanted))
        return best

    def _pixels(self, preprocessing: Preprocessing) -> Tensor:
        if preprocessing.size not in self._images:
            images = ImageSet(self.sample, None, preprocessing.to_unit, preprocessing.input_range)
            self._images[preprocessing.size] = as_unit(images.take(torch.arange(len(images)))[0])
        return self._images[preprocessing.size]

    def _trial(self, checkpoint: ModelCheckpoint, preprocessing: Preprocessing) -> _Trial:
        model, drifts = checkpoint.network, []
        model.preprocess_as(preprocessing)

        def watch(norm: Any, inputs: tuple) -> None:
            """The first batch norm remembers the scale that it was trained on, even where accuracy cannot tell."""
            variance, mean = torch.var_mean(inputs[0].float(), (0, 2, 3))
            ratio = (variance + 1e-5) / (norm.running_var + 1e-5)
            drifts.append(
                (ratio.log().abs() + (mean - norm.running_mean).abs() / (norm.running_var + 1e-5).sqrt()).median()
            )

        norm = next((module for module in model.modules() if isinstance(module, nn.BatchNorm2d)), None)
        watching = contextlib.nullcontext() if norm is None else norm.register_forward_pre_hook(watch)
        try:
            with watching, torch.no_grad(), mixed_precision(torch.device("cpu"), not self.small):
                logits = torch.cat([model(part).float() for part in self._pixels(preprocessing).split(32)])
        except RuntimeError, AssertionError:  # a size that this network cannot take
            return _Trial(np.inf, checkpoint, preprocessing)
        # Bounded, so that a few confident mistakes do not outweigh the rest.
        losses = [
            F.cross_entropy(logits, y, reduction="none").nan_to_num(3).clamp(max=3).mean().item() for y in self.truths
        ]
        drift = min(float(np.mean(drifts)), 3) if drifts else 0
        return _Trial(min(losses) + 0.1 * drift, checkpoint, preprocessing, int(np.argmin(losses)), logits.argmax(1))


def _check(path: Path, checkpoint: ModelCheckpoint, confusion: np.ndarray, stated: dict[str, Any]) -> None:
    card, counts = checkpoint.card, confusion.sum(1)
    accuracy, preprocessing = confusion.trace() / counts.sum(), card.preprocessing
    height, width = preprocessing.size
    guess = f"{card.architecture} at {width}x{height}, mean {list(preprocessing.mean)}, std {list(preprocessing.std)}"
    for index, name in enumerate(card.classes):
        other = confusion[index].argmax()
        swapped = counts[index] >= 4 and other != index and confusion[index, other] >= 0.75 * counts[index]
        if swapped and confusion[other].argmax() != other and len(set(confusion.argmax(1))) > 0.8 * len(counts):
            raise CycaError(
                f"{path} takes class {name!r} for {card.classes[other]!r}, so its outputs are in another order. "
                "Give that order with --classes."
            )
    chance = 1 / len(card.classes)
    # A user who states everything is believed, unless the model is no better than guessing.
    needed = chance + (1 - chance) * (0.25 if {"mean", "std"} <= stated.keys() else LEAST_ACCURACY)
    if accuracy < needed:
        raise CycaError(
            f"{path} gets only {accuracy:.0%} of the labelled images right at best ({guess}). Either it was not "
            "trained on them, or it needs other preprocessing: give --classes, --size, --mean and --std."
        )
    log.info("Read %s as %s. It gets %.0f%% of a labelled sample right.", path, guess, 100 * accuracy)


def best_normalisation(
    path: Path, checkpoint: ModelCheckpoint, masks: Masks, stated: dict[str, Any]
) -> ModelCheckpoint:
    """For a segmenter: the usual mean and deviation under which most pixels of a few frames come out right."""
    first, items = checkpoint.card.preprocessing, masks.items[:: -(-len(masks.items) // 4)]
    x = as_unit(ImageSet(items, None, first.to_unit, first.input_range).take(torch.arange(len(items)))[0])
    choices = ({"mean": mean, "std": std} for mean, std in (*_NORMALISATIONS[:3], _NORMALISATIONS[-1]))
    best, most = first, -1.0
    for preprocessing in dict.fromkeys(make_preprocessing(3, **(first.model_dump() | one | stated)) for one in choices):
        checkpoint.network.preprocess_as(preprocessing)
        with torch.no_grad(), mixed_precision(torch.device("cpu")):
            answers = torch.cat([checkpoint.network(one).argmax(1) for one in x.split(1)])
        truth = torch.cat([sampled(torch.from_numpy(masks.read(item))[None], answers.shape[1:]) for item in items])
        right = float((answers == truth).sum() / (truth < len(masks.classes)).sum().clamp(min=1))
        if right > most + 0.01:
            best, most = preprocessing, right
    guess = f"Read {path} as {checkpoint.card.architecture}, mean {list(best.mean)}, std {list(best.std)}."
    if most < LEAST_ACCURACY:
        log.warning("%s It gets only %.0f%% of pixels right. Check --classes, --mean and --std.", guess, 100 * most)
    else:
        log.info("%s It gets %.0f%% of a sample's pixels right.", guess, 100 * most)
    return checkpoint.with_card(preprocessing=best)
