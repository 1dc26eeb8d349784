"""Views of a set of images, as the input of a model's trained layers."""

import copy
import functools
import math
from collections.abc import Collection, Iterator
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from cyca.data.dataset import Dataset, as_unit
from cyca.data.transforms import augment
from cyca.engine.loop import seed_of
from cyca.engine.objective import Objective
from cyca.models.base import TaskModel
from cyca.runtime.devices import mixed_precision
from cyca.runtime.progress import progress

View = Literal["clean", "weak", "strong"]
WEAK_TRANSFORMS, WEAK_STRENGTH = ("shift", "zoom"), 0.4
PIXELS_PER_PASS = 2**19
STEPS_PER_FILLING = 1000
CACHE_BYTES = 2**32
CACHE_MACS = 4e13  # about three minutes of two cores; a clean and a strong view are always made
MOST_STRONG_VIEWS = 4
LEAST_PER_CLASS = 2  # cached, however short the time
MOST_CACHED = 20_000  # images; more than one filling's steps would draw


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
        self.images, self.model, self.objective, self.transforms, self.mixed = (
            images,
            model,
            objective,
            transforms,
            mixed,
        )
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
        return self.device.type == "cuda" and not self.images.is_kept and not isinstance(self, CachedLoader)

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


class CachedLoader(Loader):
    """The frozen layers' output for a clean view and a few strong ones of each image, in bounded memory.

    A set that does not fit is offered a random part at a time.
    """

    def __init__(self, plain: Loader, strong_views: int, capacity: int, seed: int, refills: bool = True) -> None:
        super().__init__(plain.images, plain.model, plain.objective, plain.transforms, plain.mixed)
        self.plain, self.views, self.seed = plain, 1 + strong_views, seed
        self.training_view, self.crops, self.refills = plain.training_view, plain.crops, refills
        self.members = self.members[:capacity]
        self._filling: int | None = None
        self._stores: list[Tensor] = []

    def turn_to(self, step: int) -> None:
        filling = step // STEPS_PER_FILLING if self.refills and len(self) < len(self.images) else 0
        if filling == self._filling:
            return
        self._filling = filling
        with torch.random.fork_rng([]), progress("Caching features", self.views * len(self)) as advance:
            torch.default_generator.manual_seed(seed_of(self.seed, "cache", filling))
            if len(self) < len(self.images):
                self.members, self._weights = self.images.spread(len(self)), {}
            for index in range(self.views):
                view: View = "strong" if index else "clean"
                for start in range(0, len(self), self.chunk):
                    with mixed_precision(self.device, self.mixed):
                        x, labels = self.images.take(self.members[start : start + self.chunk])
                        x, labels = self.plain.prepare(x.to(self.device), labels.to(self.device), view)
                    self._keep(index * len(self) + start, x.to(torch.bfloat16), labels)
                    advance(index * len(self) + start + len(x))

    def narrowed(self, most: int) -> Loader:
        part, generator = copy.copy(self), torch.Generator().manual_seed(0)
        positions = self.images.part(self.members).spread(most, generator)
        part.members, part.views, part._weights = self.members[positions], 1, {}
        part._stores = [store[positions] for store in self._stores]
        return part

    def _keep(self, start: int, *parts: Tensor) -> None:
        if not self._stores:
            self._stores = [_rows_like(part, self.views * len(self)) for part in parts]
        for store, part in zip(self._stores, parts, strict=True):
            store[start : start + len(part)] = part

    def take(self, positions: Tensor, view: View) -> tuple[Tensor, Tensor]:
        if view == "strong" and self.views > 1:  # beside close-ups, the whole frame counts too
            positions = positions + len(self) * torch.randint(int(not self.crops), self.views, positions.shape)
        return self._stores[0][positions], self._stores[1][positions]

    def prepare(self, x: Tensor, labels: Tensor, view: View) -> tuple[Tensor, Tensor]:
        return x if torch.is_autocast_enabled(x.device.type) else x.float(), labels


def _rows_like(part: Tensor, count: int) -> Tensor:
    layout = torch.channels_last if part.ndim == 4 and part.stride(1) == 1 else torch.contiguous_format
    return torch.empty(count, *part.shape[1:], dtype=part.dtype, device=part.device, memory_format=layout)


def cached(loaders: list[Loader], seed: int, most: int | None = None, most_refilled: int | None = None) -> list[Loader]:
    """The frozen layers would be most of each step, so their output is cached.

    A time budget allows for `most` views, and for filling a cache again only if it has up to `most_refilled`.
    """
    model, crops = loaders[0].model, loaders[0].crops
    if not model.frozen_macs:
        return loaders
    fitting = CACHE_BYTES // (
        2 * model.frozen_forward(model.example(1)).numel() + crops * math.prod(model.preprocessing.size)
    )
    fitting = fitting if most is None else min(fitting, most)
    affordable = min(CACHE_MACS / model.frozen_macs / (1 + crops), fitting)
    views = (
        int(min(max(affordable // sum(map(len, loaders)) - 1, 1), MOST_STRONG_VIEWS)) if loaders[0].transforms else 0
    )
    room = min(int(affordable if crops else fitting) // (1 + views), MOST_CACHED)
    made: dict[int, Loader] = {}
    for index in sorted(
        range(len(loaders)), key=lambda index: len(loaders[index])
    ):  # a small set leaves more to the next
        # Of crops, only the source's are ever asked for a strong view.
        own_views = 0 if crops and index else views
        least = 2 if most is None else LEAST_PER_CLASS * len(loaders[0].images.labels.unique())
        capacity = max(room // (len(loaders) - len(made)), least)
        refills = most_refilled is None or capacity * (1 + own_views) <= most_refilled
        made[index] = CachedLoader(loaders[index], own_views, capacity, seed + index, refills)
        made[index].turn_to(0)
        room -= len(made[index])
    return [made[index] for index in range(len(loaders))]
