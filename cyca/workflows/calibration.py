"""Finding the preprocessing and class order of someone else's model, on labelled images that it should know.

The usual preprocessing of the model's library stands unless there is evidence against it.
"""

import contextlib
import logging
import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cyca.data.dataset import Dataset, as_unit, survey, turn_in_class
from cyca.data.labels import class_indices
from cyca.data.layout import Item
from cyca.data.masks import Masks
from cyca.errors import CycaError, UsageError
from cyca.models.backbones import IMAGENET_MEAN, IMAGENET_STD, timm_config
from cyca.models.base import Preprocessing, make_preprocessing
from cyca.models.checkpoints.format import ModelCard, ModelCheckpoint
from cyca.runtime.devices import mixed_precision
from cyca.tasks.base import confusion_matrix
from cyca.tasks.segmentation import Segmentation, resize_labels

log = logging.getLogger(__name__)

_SIDES = 224, 32, 64, 96, 128, 160, 256, 299
# ImageNet, -1 to 1, 0 to 1, 0 to 255, MNIST, CIFAR-10
_NORMALISATIONS = (
    (IMAGENET_MEAN, IMAGENET_STD),
    ((0.5,), (0.5,)),
    ((0.0,), (1.0,)),
    ((0.0,), (1 / 255,)),
    ((0.1307,), (0.3081,)),
    ((0.4914, 0.4822, 0.4465), (0.247, 0.2435, 0.2616)),
)
# Resize(256) with CenterCrop(224) in torchvision and in timm, the largest square, and the whole image
_RESIZINGS = (0.875, "bilinear"), (0.875, "bicubic"), (1.0, "bilinear"), (None, "bicubic")

# How far from chance to perfect a model must get. A user who states the preprocessing is believed, unless the model
# is little better than guessing. Good segmenters miss much of their rare classes.
LEAST_SKILL = {"classifier": 0.7, "segmenter": 0.5, "stated": 0.25}
# Some twenty alternatives are tried, so a lower loss must be three standard errors clear, and a fifth lower.
LEAST_ERRORS, LEAST_GAIN = 3, 0.2
MOST_LOSS = 3  # of one image, so that a few confident mistakes do not outweigh the rest
# A batch norm that was trained on these very inputs drifts less than the first. One that was left frozen drifts 0.6
# or more however it is fed, and least with the data's own mean, which says nothing of what its head was trained with.
FITTING_DRIFT, CLEAR_DRIFT = 0.2, 0.4
MOST_FRAMES, LEAST_PIXELS, LEAST_MASK_GAIN = 8, 50, 0.05  # few frames make for a rough score


def states_normalisation(stated: dict[str, Any]) -> bool:
    return {"mean", "std"} <= stated.keys()


@dataclass(frozen=True)
class _Trial:
    checkpoint: ModelCheckpoint
    preprocessing: Preprocessing
    order: int
    losses: Tensor  # of each image
    confusion: np.ndarray | None = None  # unless the network cannot take this size
    drift: float = math.inf  # of its first batch norm's inputs from the statistics that it stores

    @property
    def loss(self) -> float:
        return self.losses.mean().item()

    @property
    def misfit(self) -> float:
        """Where every answer is wrong the loss is flat, and the drift still points the way."""
        return self.loss + 0.1 * min(self.drift, MOST_LOSS)

    @property
    def skill(self) -> float:
        return -math.inf if self.confusion is None else _skill(self.confusion)

    def beats(self, other: _Trial, needed: float) -> bool:
        gains = other.losses - self.losses
        gain, error = gains.mean().item(), gains.std(correction=0).item() / max(len(gains) - 1, 1) ** 0.5
        if other.skill < LEAST_SKILL["stated"]:  # a choice that is plainly wrong yields to any better one
            return self.misfit < other.misfit
        error *= other.skill >= needed  # and one that would be refused needs no large sample against it
        recognised = self.drift < FITTING_DRIFT and other.drift > CLEAR_DRIFT
        clear = gain > max(LEAST_ERRORS * error, LEAST_GAIN * other.loss) and self.skill >= other.skill
        return clear or (recognised and gain >= 0)


class PreprocessingSearch:
    def __init__(
        self, known: Sequence[Item], orders: list[list[str]], stated: dict[str, Any], scored: bool = False
    ) -> None:
        """`orders` are the possible orders of the classes, and `stated` is what the user said of the preprocessing.

        If the images are to be `scored`, the sample takes at most half of any class, and leaves their shares alone.
        """
        shuffled = random.Random(0).sample(list(known), len(known))
        self.native, self.levels = survey(shuffled)
        self.small = max(self.native) <= 64
        labels = torch.tensor(class_indices(shuffled, orders[0]))
        turns, most = turn_in_class(labels), 256 if self.small else min(max(4 * len(orders[0]), 64), 256)
        if scored:
            turns = (turns + 1) / labels.bincount()[labels]
            most = min(most, int((turns <= 0.5).sum()))
        # With one image to a class, there is none to spare. They can then only check the usual choice.
        self.sample = [shuffled[index] for index in turns.argsort(stable=True)[: most or 256]]
        self.orders, self.stated = orders if most else orders[:1], stated
        self.searches = most > 0 and not (scored and states_normalisation(stated))
        self.needed = LEAST_SKILL["stated" if states_normalisation(stated) else "classifier"]
        self.truths = [torch.tensor(class_indices(self.sample, order)) for order in self.orders]
        self.used: list[Item] = []  # the images whose labels overruled the usual choice
        self._images: dict[tuple, Tensor] = {}

    def best_of(self, path: Path, candidates: Sequence[ModelCheckpoint], fixed_size: bool) -> ModelCheckpoint:
        first = candidates[0].card.preprocessing
        first = first.model_copy(update={"input_range": first.input_range or self.levels})
        best = usual = self._trial(candidates[0], first)
        if self.searches:
            best = self._search(usual, fixed_size)
            best = self._best(best, [self._trial(other, best.preprocessing) for other in candidates[1:]])
        if best.confusion is None:
            raise UsageError(f"--size: {best.checkpoint.card.architecture} cannot take images of that size.")
        self.used = self.sample if best is not usual or best.order else []
        checkpoint = best.checkpoint.with_card(preprocessing=best.preprocessing, classes=self.orders[best.order])
        _check(path, checkpoint.card, best.confusion, self.needed)
        return checkpoint

    def _best(self, holder: _Trial, others: Iterable[_Trial]) -> _Trial:
        better = [other for other in others if other.beats(holder, self.needed)]
        # Of those that pass the check, one that its batch norm recognises comes first, and then the surest.
        passing = [one for one in better if one.skill >= self.needed]
        nearest = min(better, key=lambda one: one.misfit, default=holder)
        return min(passing, key=lambda one: (one.drift > FITTING_DRIFT, one.loss), default=nearest)

    def _search(self, best: _Trial, fixed_size: bool) -> _Trial:
        """Try the usual sizes, normalisations and crops, changing one thing at a time."""
        first, checkpoint = best.preprocessing, best.checkpoint
        x = self._pixels(first)
        own = [[round(value, 4) for value in part.tolist()] for part in (x.mean((0, 2, 3)), x.std((0, 2, 3)) + 1e-4)]
        normalisations = [{"mean": mean, "std": std} for mean, std in _NORMALISATIONS if len(mean) <= first.channels]
        sizes = [self.native, *((side, side) for side in _SIDES if side <= 4 * max(self.native) or side == 224)]
        scalings = [{"size": size} for size in sizes if not fixed_size and 8 <= min(size) <= max(size) <= 512]
        tried = {first}
        # Small images are often not enlarged, and with a wrong mean too, neither change helps by itself.
        opening = [scalings[0] | one for one in normalisations] if self.small and scalings else scalings[:1]
        rounds: list[list[dict[str, Any]]] = [opening, normalisations, self._crops(checkpoint.card), scalings]
        # The data's own mean is no library's habit, so it has to beat the best of those.
        for choices in *rounds, normalisations, [{"mean": own[0], "std": own[1]}]:
            start = best.preprocessing.model_dump()
            wanted = dict.fromkeys(make_preprocessing(first.channels, **(start | one | self.stated)) for one in choices)
            best = self._best(best, [self._trial(checkpoint, one) for one in wanted if one not in tried])
            tried |= wanted.keys()
        return best

    def _crops(self, card: ModelCard) -> list[dict[str, Any]]:
        resizings: list[tuple[float | None, str]] = [] if self.small else [*_RESIZINGS]
        if resizings and card.architecture.library == "timm":
            config = timm_config(card.architecture)
            resizings.append((min(config.crop_pct, 1), "bicubic" if config.interpolation == "bicubic" else "bilinear"))
        return [{"crop": crop, "interpolation": interpolation} for crop, interpolation in resizings]

    def _pixels(self, preprocessing: Preprocessing) -> Tensor:
        key = preprocessing.size, preprocessing.crop, preprocessing.interpolation
        if key not in self._images:
            images = Dataset(self.sample, None, preprocessing.to_unit, preprocessing.input_range)
            self._images[key] = images.take(torch.arange(len(images)))[0]
        return as_unit(self._images[key])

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
            return _Trial(checkpoint, preprocessing, 0, torch.full([len(self.sample)], MOST_LOSS + 1.0))
        losses = torch.stack([F.cross_entropy(logits, y, reduction="none") for y in self.truths])
        losses = losses.nan_to_num(MOST_LOSS).clamp(max=MOST_LOSS)
        order = int(losses.mean(1).argmin())
        confusion = confusion_matrix(self.truths[order], logits.argmax(1), len(self.orders[0]))
        return _Trial(checkpoint, preprocessing, order, losses[order], confusion, float(np.mean(drifts or math.inf)))


def checked_segmenter(
    path: Path, checkpoint: ModelCheckpoint, masks: Masks, stated: dict[str, Any], search: bool
) -> ModelCheckpoint:
    """Check it on a few frames, with another usual mean and deviation if `search` finds one clearly better."""
    first = checkpoint.card.preprocessing
    spread = range(0, len(masks.items), -(-len(masks.items) // 4))
    # Each class's best frame too, or a rare class would go unchecked.
    showing = [int(column.argmax()) for column in sorted(masks.shares.T, key=lambda one: one.sum()) if column.any()]
    items = [masks.items[index] for index in dict.fromkeys([*spread, *showing])][:MOST_FRAMES]
    x = as_unit(Dataset(items, None, first.to_unit, first.input_range).take(torch.arange(len(items)))[0])
    truth = torch.cat([resize_labels(torch.from_numpy(masks.read(item))[None], first.size) for item in items])

    def confusion_with(preprocessing: Preprocessing) -> np.ndarray:
        checkpoint.network.preprocess_as(preprocessing)
        with torch.no_grad(), mixed_precision(torch.device("cpu")):
            answers = torch.cat([Segmentation().answers(checkpoint.network(one), truth) for one in x.split(1)])
        confusion = confusion_matrix(truth, answers, len(masks.classes))
        return confusion * (confusion.sum(1, keepdims=True) >= LEAST_PIXELS)

    choices = [{}, *({"mean": mean, "std": std} for mean, std in _NORMALISATIONS[:4] * search)]
    wanted = dict.fromkeys(make_preprocessing(3, **(first.model_dump() | one | stated)) for one in choices)
    confusions = {one: confusion_with(one) for one in wanted}
    best = max(confusions, key=lambda one: _skill(confusions[one]) + LEAST_MASK_GAIN * (one == first))
    checkpoint = checkpoint.with_card(preprocessing=best)
    _check(
        path, checkpoint.card, confusions[best], LEAST_SKILL["stated" if states_normalisation(stated) else "segmenter"]
    )
    return checkpoint


def _balanced_accuracy(confusion: np.ndarray) -> float:
    counts = confusion.sum(1)
    return float((confusion.diagonal() / counts.clip(1)).sum() / max(np.count_nonzero(counts), 1))


def _skill(confusion: np.ndarray) -> float:
    """0 for a model that gives one answer, however common that class is, and 1 for a perfect one."""
    chance = 1 / max(int(confusion.any(1).sum()), 2)
    return (_balanced_accuracy(confusion) - chance) / (1 - chance)


def _check(path: Path, card: ModelCard, confusion: np.ndarray, needed: float) -> None:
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
    score = f"{_balanced_accuracy(confusion):.0%} of a class's {'pixels' if card.kind == 'segmenter' else 'images'}"
    if _skill(confusion) < needed:
        raise CycaError(
            f"{path} gets only {score} right on average ({guess}). Either it was not trained on such images, or it "
            "needs other preprocessing: give --classes, --size, --mean and --std."
        )
    log.info("Read %s as %s. On a labelled sample it gets %s right on average.", path, guess, score)
