"""Views that have been through a model's frozen layers, held in memory."""

import copy
import math
from typing import Self

import torch
from torch import Tensor

from cyca.data.dataset import as_unit
from cyca.engine.feature_store import FeatureStore
from cyca.engine.loaders import Loader, View
from cyca.engine.loop import seed_of
from cyca.runtime.devices import mixed_precision
from cyca.runtime.progress import progress

STEPS_PER_FILLING = 1000
CACHE_BYTES = 2**32
CACHE_MACS = 4e13  # about three minutes of two cores; a clean and a strong view are always made
MOST_STRONG_VIEWS = 4
LEAST_PER_CLASS = 2  # cached, however short the time
MOST_CACHED = 20_000  # images; more than one filling's steps would draw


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
        self._held: list[Tensor] = []

    @property
    def keeps_gpu_waiting(self) -> bool:
        return False

    def turn_to(self, step: int) -> None:
        filling = step // STEPS_PER_FILLING if self.refills and len(self) < len(self.images) else 0
        if filling == self._filling:
            return
        self._filling, store = filling, FeatureStore(self.model)
        with torch.random.fork_rng([]), progress("Caching features", self.views * len(self)) as advance:
            torch.default_generator.manual_seed(seed_of(self.seed, "cache", filling))
            if len(self) < len(self.images):
                self.members, self._weights = self.images.spread(len(self)), {}
            for index in range(self.views):
                view: View = "strong" if index else "clean"
                for start in range(0, len(self), self.chunk):
                    with mixed_precision(self.device, self.mixed):
                        x, labels = self.images.take(self.members[start : start + self.chunk])
                        x, labels = self.plain.pixels(as_unit(x.to(self.device)), labels.to(self.device), view)
                        x = store.frozen_forward(x)
                    self._keep(index * len(self) + start, x.to(torch.bfloat16), labels)
                    advance(index * len(self) + start + len(x))

    def narrowed(self, most: int) -> Loader:
        part, generator = copy.copy(self), torch.Generator().manual_seed(0)
        positions = self.images.part(self.members).spread(most, generator)
        part.members, part.views, part._weights = self.members[positions], 1, {}
        part._held = [rows[positions] for rows in self._held]
        return part

    def with_classes(self, classes: Tensor) -> Self:
        other = super().with_classes(classes)
        other._held = [self._held[0], classes.repeat(self.views).to(self.device)]
        return other

    def _keep(self, start: int, *parts: Tensor) -> None:
        if not self._held:
            self._held = [_rows_like(part, self.views * len(self)) for part in parts]
        for rows, part in zip(self._held, parts, strict=True):
            rows[start : start + len(part)] = part

    def take(self, positions: Tensor, view: View) -> tuple[Tensor, Tensor]:
        if view == "strong" and self.views > 1:  # beside close-ups, the whole frame counts too
            positions = positions + len(self) * torch.randint(int(not self.crops), self.views, positions.shape)
        held, labels = self._held
        return (held[positions], labels[positions]) if view == "clean" else self.plain.parts_of(held, labels, positions)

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
    # A small set goes first, and leaves more room to the next.
    for index in sorted(range(len(loaders)), key=lambda index: len(loaders[index])):
        # Of crops, only the source's are ever asked for a strong view.
        own_views = 0 if crops and index else views
        least = 2 if most is None else LEAST_PER_CLASS * len(loaders[0].images.labels.unique())
        capacity = max(room // (len(loaders) - len(made)), least)
        refills = most_refilled is None or capacity * (1 + own_views) <= most_refilled
        made[index] = CachedLoader(loaders[index], own_views, capacity, seed + index, refills)
        made[index].turn_to(0)
        room -= len(made[index])
    return [made[index] for index in range(len(loaders))]
