"""Images for training. Small sets are decoded once and kept; large ones are read again for each batch."""

import contextlib
import copy
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cyca.data.layout import Sample
from cyca.errors import CycaError
from cyca.io.files import digest_of_bytes
from cyca.io.images import decode, read_file
from cyca.io.levels import AnyRange, for_network, learnt_range, some_values
from cyca.runtime.progress import progress
from cyca.runtime.threads import cpu_cores, in_threads

ToUnit = Callable[[Tensor], Tensor]
KEPT_BYTES = 2**31
NAMED_PROBLEMS = 20
MOST_EXCESS = 4  # times its range, that a network sees a value beyond it


def refuse(problems: Sequence[tuple[str, object]]) -> None:
    if problems:
        lines = [f"\n  {path}: {reason}" for path, reason in problems[:NAMED_PROBLEMS]]
        more = f"\n  ... and {len(problems) - NAMED_PROBLEMS} more, which `cyca info` lists." * (
            len(problems) > NAMED_PROBLEMS
        )
        raise CycaError(f"Mend these files, or leave them out with --exclude:{''.join(lines)}{more}")


def digests_of(paths: Sequence[str]) -> list[str]:
    def digest(path: str) -> str | CycaError:
        try:
            return digest_of_bytes(read_file(path))
        except CycaError as error:
            return error

    found = list(in_threads(digest, paths, 64))
    refuse([(path, result) for path, result in zip(paths, found, strict=True) if isinstance(result, CycaError)])
    return list(map(str, found))


class Dataset:
    """CHW images at a network's size, as uint8, or as float16 in 0..1 where 8 bits would lose depth."""

    def __init__(
        self, samples: Sequence[Sample], labels: Tensor | None, to_unit: ToUnit, levels: AnyRange | None
    ) -> None:
        """Decodes every file, so that bad ones are reported now and not hours into a run."""
        self.samples, self.to_unit, self.levels = list(samples), to_unit, levels
        self.labels = torch.full([len(samples)], -1) if labels is None else labels
        self._rows = torch.arange(len(samples))
        self._kept: list[Tensor] | None = None
        self._load()

    @staticmethod
    def holding(images: Tensor, labels: Tensor) -> Dataset:
        """A set of images that were made, and are in no file."""
        made = Dataset([], labels if labels.ndim == 1 else torch.full([len(labels)], -1), as_unit, None)
        made._rows, made._kept = torch.arange(len(images)), [images, labels]
        return made

    def _load(self, checked: bool = False) -> None:
        """If the files are `checked` already, reading stops once it is clear that they cannot be kept."""
        samples = self.samples
        problems: list[tuple[str, object]] = []
        # Tiny files go by the dozen, since handing one to a thread costs more than decoding it.
        step = 64 if max(survey(samples)[0]) <= 128 else 1
        chunks = [range(first, min(first + step, len(samples))) for first in range(0, len(samples), step)]
        with progress("Reading images", len(samples)) as advance:
            for rows, (parts, bad) in zip(chunks, in_threads(self._read, chunks), strict=True):
                problems += bad
                if not problems:
                    self._keep(rows.start, parts)
                if checked and self._kept is None:
                    break
                advance(rows.stop)
        refuse(problems)

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def is_kept(self) -> bool:
        return self._kept is not None

    def _keep(self, first: int, parts: list[Tensor]) -> None:
        if first == 0 and sum(part[0].nbytes for part in parts) * len(self.samples) <= KEPT_BYTES:
            self._kept = [part.new_empty(len(self.samples), *part.shape[1:]) for part in parts]
        for store, part in zip(self._kept or [], parts, strict=False):
            store[first : first + len(part)] = part

    def _read(self, rows: Sequence[int]) -> tuple[list[Tensor], list[tuple[str, object]]]:
        """Some images and their labels, or their problems."""
        groups: dict[tuple, list[tuple[int, np.ndarray]]] = {}
        problems: list[tuple[str, object]] = []
        for position, row in enumerate(rows):
            try:
                pixels = for_network(decode(read_file(self.samples[row].path)), self.levels)
                groups.setdefault((pixels.shape, pixels.dtype), []).append((position, pixels))
            except CycaError as error:
                problems.append((self.samples[row].path, str(error)))
        if problems:
            return [], problems
        positions = torch.tensor([position for group in groups.values() for position, _ in group])
        x = torch.cat(
            [self.to_unit(torch.from_numpy(np.stack([pixels for _, pixels in group]))) for group in groups.values()]
        )
        x = as_stored(x, self.levels)
        return [x[positions.argsort()], self._labels_at(rows, x)], []

    def _labels_at(self, rows: Sequence[int], x: Tensor) -> Tensor:
        return self.labels[list(rows)]

    def frequencies_of(self, indices: Tensor) -> Tensor | None:
        """Where images have masks, how much of each image each class covers."""
        return None

    def take(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        rows = self._rows[indices]
        if self._kept is not None:
            return self._kept[0][rows], self._kept[1][rows]
        read = list(in_threads(self._read, [chunk.tolist() for chunk in rows.chunk(2 * cpu_cores())]))
        refuse([problem for _, problems in read for problem in problems])
        images, labels = map(torch.cat, zip(*(parts for parts, _ in read), strict=True))
        return images, labels

    def sample_at(self, index: int) -> Sample:
        return self.samples[int(self._rows[index])]

    def volumes_of(self, indices: Tensor) -> Tensor:
        """A number for each image, which the slices of a volume share."""
        numbers: dict[object, int] = {}
        keys = ((self.samples[row].volume if self.samples else None) or row for row in self._rows[indices].tolist())
        return torch.tensor([numbers.setdefault(key, len(numbers)) for key in keys], dtype=torch.int64)

    def classes_of(self, indices: Tensor) -> Tensor:
        return self.labels[self._rows[indices]]

    def part(self, indices: Tensor) -> Dataset:
        part = copy.copy(self)
        part._rows = self._rows[indices]
        return part

    def with_classes(self, classes: Tensor) -> Dataset:
        """The same images under other labels, one for each."""
        other = copy.copy(self)
        other.labels = self.labels.index_put((self._rows,), classes)
        other._kept = self._kept and [self._kept[0], other.labels]
        return other

    def spread(self, count: int, random: torch.Generator | None = None) -> Tensor:
        return spread_over_classes(self.labels[self._rows], count, random)


def spread_over_classes(labels: Tensor, count: int, random: torch.Generator | None = None) -> Tensor:
    """Up to `count` random positions, taken from the classes in turn, so that rare ones are all there."""
    order = torch.randperm(len(labels), generator=random)
    return order[turn_in_class(labels[order]).argsort(stable=True)[:count]]


def as_stored(x: Tensor, levels: AnyRange | None) -> Tensor:
    return (x * 255).round_().byte() if levels is None else x.clamp(-MOST_EXCESS, 1 + MOST_EXCESS).half()


def as_unit(stored: Tensor) -> Tensor:
    return stored / 255 if stored.dtype == torch.uint8 else stored.float()


def turn_in_class(labels: Tensor) -> Tensor:
    """For each label, how many equal ones come before it."""
    ordered, order = labels.sort(stable=True)
    turns = torch.empty_like(order)
    turns[order] = torch.arange(len(labels)) - torch.searchsorted(ordered, ordered)
    return turns


def survey(samples: Sequence[Sample]) -> tuple[tuple[int, int], AnyRange | None]:
    """From a sample: the median height and width, and the range of 16-bit files' bit depth or of scans' bands."""

    def look(sample: Sample) -> Any:
        with contextlib.suppress(CycaError):  # reported when the whole set is read
            pixels = (image := decode(read_file(sample.path))).pixels
            brightest = int(pixels.max()) if pixels.dtype == np.uint16 else -1
            return *pixels.shape[:2], brightest, some_values(image) if image.is_measured else None
        return None

    facts = [fact for fact in in_threads(look, samples[:: max(len(samples) // 32, 1)]) if fact] or [(32, 32, -1, None)]
    height, width = map(int, np.median([fact[:2] for fact in facts], 0))
    if measured := [fact[3] for fact in facts if fact[3] is not None]:
        bands = statistics.mode(one.shape[1] for one in measured)
        return (height, width), learnt_range([one for one in measured if one.shape[1] == bands])
    if (brightest := max(fact[2] for fact in facts)) < 0:
        return (height, width), None
    return (height, width), (0, next(2**bits - 1 for bits in (10, 12, 14, 16) if brightest < 2**bits))
