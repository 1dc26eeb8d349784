"""Views of a set of images, as the input of a model's trained layers."""

import copy
import functools
from collections.abc import Collection, Iterator
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor

from cyca.data.dataset import Dataset, as_unit
from cyca.data.transforms import augment
from cyca.engine.objective import Objective
from cyca.models.base import TaskModel
from cyca.runtime.devices import mixed_precision

View = Literal["clean", "weak", "strong"]
WEAK_TRANSFORMS, WEAK_STRENGTH = ("shift", "zoom"), 0.4
PIXELS_PER_PASS = 2**19


def balancing_weights(labels: Tensor, power: float) -> Tensor:
    """Sampling weights that even out classes. The constant keeps a handful of images from filling every batch."""
    return (torch.bincount(labels)[labels] + len(labels) / 200) ** -power


def rare_class_weights(frequencies: Tensor, power: float) -> Tensor:
    """Half of all draws pick a class, rare ones more often, and then an image by how much of it that shows."""
    showing = frequencies**0.7 / (frequencies**0.7).sum(0).clamp(min=1e-9)
    weights = showing @ (frequencies.mean(0) + 1e-4) ** -power
    return weights / weights.sum().clamp(min=1e-9) + 1 / len(frequencies)


class Loader:
    """Stored images. They are augmented and put through the frozen layers inside each step."""

    training_view: View = "clean"  # for methods that do not augment
    crops = False  # whether views are parts of an image, with a label for each pixel

    def __init__(
        self, images: Dataset, model: TaskModel, objective: Objective, transforms: Collection[str], mixed: bool = True
    ) -> None:
        self.images, self.model, self.objective = images, model, objective
        self.transforms, self.mixed = transforms, mixed
        self.device = model.mean.device
        self.members = torch.arange(len(images))  # the images on offer; positions count within these
        self._weights: dict[float, Tensor] = {}
        height, width = model.preprocessing.size
        self.chunk = max(PIXELS_PER_PASS * (8 if self.device.type == "cuda" else 1) // (height * width), 1)

    def __len__(self) -> int:
        return len(self.members)

    @property
    def keeps_gpu_waiting(self) -> bool:
        """Whether `take` decodes files, while the cores have nothing else to do. It then depends on positions alone."""
        return self.device.type == "cuda" and not self.images.is_kept

    def sample(self, most: int) -> Tensor:
        """Random positions, with every class among them where the images have labels."""
        if len(self) <= most:
            return torch.arange(len(self))
        return self.images.part(self.members).spread(most)

    def weights(self, balance: float) -> Tensor:
        """How often to draw each image: alike at `balance` 0, and so that classes come alike at 1."""
        if balance not in self._weights:
            if not balance:
                self._weights[balance] = torch.ones(len(self))
            elif (frequencies := self.images.frequencies_of(self.members)) is None:
                self._weights[balance] = balancing_weights(self.images.classes_of(self.members), balance)
            else:
                self._weights[balance] = rare_class_weights(frequencies, balance)
        return self._weights[balance]

    def favouring_labelled(self, share: float) -> Tensor:
        """Weights under which the few images that have a class are at least this share of the draws."""
        labelled = self.images.classes_of(self.members) >= 0
        return torch.where(labelled, max(share * len(self) / max(int(labelled.sum()), 1), 1.0), 1.0)

    def with_classes(self, classes: Tensor) -> Self:
        """The images on offer under other labels, one for each."""
        other = copy.copy(self)
        other.images = self.images.part(self.members).with_classes(classes)
        other.members, other._weights = torch.arange(len(self)), {}
        return other

    def narrowed(self, most: int) -> Loader:
        """A loader of at least a sample's clean views, which holds no more memory than it must."""
        return self

    def turn_to(self, step: int) -> None:
        """Offer the images that belong to this step."""

    def take(self, positions: Tensor, view: View) -> tuple[Tensor, Tensor]:
        """Stored inputs and labels, for `prepare`."""
        return self.images.take(self.members[positions])

    def prepare(self, x: Tensor, labels: Tensor, view: View) -> tuple[Tensor, Tensor]:
        x, labels = self.pixels(as_unit(x), labels, view)
        return self.model.frozen_forward(x), labels

    def pixels(self, x: Tensor, labels: Tensor, view: View) -> tuple[Tensor, Tensor]:
        """A view of images in 0..1."""
        weak = [transform for transform in WEAK_TRANSFORMS if transform in self.transforms]
        x, grid = augment(
            x, *{"clean": ((), 0.0), "weak": (weak, WEAK_STRENGTH), "strong": (self.transforms, 1.0)}[view]
        )
        return x, labels if grid is None else self.objective.follow(labels, grid)

    def parts_of(self, held: Tensor, labels: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """What a step learns from, of these rows of the frozen layers' output."""
        return held[rows], labels[rows]

    def disturb(self, x: Tensor) -> Tensor:
        """Make a prepared view harder, without moving anything in it."""
        return x

    def passes(
        self, model: TaskModel, positions: Tensor, view: View = "clean"
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Features, logits and labels from a model that shares our frozen layers, a chunk at a time."""
        training = model.training
        model.eval()
        for chunk in positions.split(self.chunk):
            with torch.no_grad(), mixed_precision(self.device, self.mixed):
                x, labels = self.take(chunk, view)
                x, labels = self.prepare(x.to(self.device), labels.to(self.device), view)
                features, logits = model.trained_forward(x)
            yield features.float(), logits, labels
        model.train(training)

    def read(self, model: TaskModel, positions: Tensor, view: View = "clean") -> tuple[Tensor, Tensor, Tensor]:
        features, logits, labels = map(torch.cat, zip(*self.passes(model, positions, view), strict=True))
        return features, logits, labels

    def confusion(self, model: TaskModel, positions: Tensor | None = None) -> np.ndarray:
        passes = self.passes(model, torch.arange(len(self)) if positions is None else positions)
        return functools.reduce(np.add, (self.objective.confusion(logits, labels) for _, logits, labels in passes))
