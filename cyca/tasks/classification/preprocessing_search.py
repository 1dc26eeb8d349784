"""Finding the preprocessing and class order of someone else's classifier, on labelled images that it should know.

The usual preprocessing of the model's library stands unless there is evidence against it.
"""

import contextlib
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
from cyca.data.layout import Sample
from cyca.engine.objective import confusion_matrix, skill
from cyca.errors import UsageError
from cyca.models.base import Preprocessing, make_preprocessing
from cyca.models.checkpoints.format import ModelCard, ModelCheckpoint
from cyca.runtime.devices import mixed_precision
from cyca.tasks.loading import LEAST_STATED_SKILL, NORMALISATIONS, check_skill

_SIDES = 224, 32, 64, 96, 128, 160, 256, 299
# Resize(256) with CenterCrop(224) in torchvision and in timm, the largest square, and the whole image
_RESIZINGS = (0.875, "bilinear"), (0.875, "bicubic"), (1.0, "bilinear"), (None, "bicubic")

LEAST_SKILL = 0.7  # how far from chance to perfect a model must get
# Some twenty alternatives are tried, so a lower loss must be three standard errors clear, and a fifth lower.
LEAST_ERRORS, LEAST_GAIN = 3, 0.2
MOST_LOSS = 3  # of one image, so that a few confident mistakes do not outweigh the rest
# A batch norm that was trained on these very inputs drifts less than the first. One that was left frozen drifts 0.6
# or more however it is fed, and least with the data's own mean, which says nothing of what its head was trained with.
FITTING_DRIFT, CLEAR_DRIFT = 0.2, 0.4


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
        """Where every prediction is wrong the loss is flat, and the drift still points the way."""
        return self.loss + 0.1 * min(self.drift, MOST_LOSS)

    @property
    def skill(self) -> float:
        return -math.inf if self.confusion is None else skill(self.confusion)

    def beats(self, other: _Trial, needed: float) -> bool:
        gains = other.losses - self.losses
        gain, error = gains.mean().item(), gains.std(correction=0).item() / max(len(gains) - 1, 1) ** 0.5
        if other.skill < LEAST_STATED_SKILL:  # a choice that is plainly wrong yields to any better one
            return self.misfit < other.misfit
        error *= other.skill >= needed  # and one that would be refused needs no large sample against it
        recognised = self.drift < FITTING_DRIFT and other.drift > CLEAR_DRIFT
        clear = gain > max(LEAST_ERRORS * error, LEAST_GAIN * other.loss) and self.skill >= other.skill
        return clear or (recognised and gain >= 0)


def states_normalisation(stated: dict[str, Any]) -> bool:
    return "mean" in stated and "std" in stated


class PreprocessingSearch:
    def __init__(
        self, known: Sequence[Sample], orders: list[list[str]], stated: dict[str, Any], scored: bool = False
    ) -> None:
        """`orders` are the possible orders of the classes, and `stated` the fields of the preprocessing that are known.

        If the images are to be `scored`, the sample takes at most half of any class, and keeps their frequencies.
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
        is_stated = states_normalisation(stated)
        self.searches = most > 0 and not (scored and is_stated)
        self.needed = LEAST_STATED_SKILL if is_stated else LEAST_SKILL
        self.truths = [torch.tensor(class_indices(self.sample, order)) for order in self.orders]
        self.used: list[Sample] = []  # the images whose labels overruled the usual choice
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
        check_skill(path, checkpoint.card, best.confusion, self.needed, "images")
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
        normalisations = [{"mean": mean, "std": std} for mean, std in NORMALISATIONS if len(mean) <= first.channels]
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
        resizings = [] if self.small else [*_RESIZINGS, *filter(None, [card.architecture.usual_input.resizing])]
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
        except RuntimeError, AssertionError, ValueError:  # a size that this network cannot take
            return _Trial(checkpoint, preprocessing, 0, torch.full([len(self.sample)], MOST_LOSS + 1.0))
        losses = torch.stack([F.cross_entropy(logits, y, reduction="none") for y in self.truths])
        losses = losses.nan_to_num(MOST_LOSS).clamp(max=MOST_LOSS)
        order = int(losses.mean(1).argmin())
        confusion = confusion_matrix(self.truths[order], logits.argmax(1), len(self.orders[0]))
        return _Trial(checkpoint, preprocessing, order, losses[order], confusion, float(np.mean(drifts or math.inf)))
