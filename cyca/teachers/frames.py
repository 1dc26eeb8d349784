"""Masks for the target's frames: the most trustworthy segmenter's, cleaned in a foundation model's features."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from cyca.data.dataset import Dataset, as_unit
from cyca.engine.feature_store import FeatureStore
from cyca.io.pixels import IGNORED, resize_image, resize_labels
from cyca.models.backbones import SMALL_SIDE
from cyca.models.decoder import pooled, resized
from cyca.models.segmenter import Segmenter
from cyca.runtime.devices import keep_freed_memory, mixed_precision
from cyca.runtime.progress import progress
from cyca.selection.overlap import expected_ious
from cyca.teachers.panel import if_at_hand
from cyca.teachers.regions import Frame, Regions
from cyca.teachers.witnesses import Witness

SCALED_FRAMES, COMPARED_FRAMES = 4, 12
LEAST_TO_SCALE = 50  # passes, since the search can take 40 more
MOST_FITTED, FITTED_FLOATS = 100, 2**27  # frames, and their probabilities
MOST_JUDGED, JUDGED_POINTS = 60, 2**19
HEAD_START = 0.04  # of the mIoU against the cleaned masks, for the model that came in
CELL, LEAST_CELLS = 14, 8  # pixels, and along a side


class Eyes:
    """Features on a grid: DINOv2's, or where that is not at hand the model's own, or else the colours."""

    def __init__(self, wanted: bool, size: tuple[int, int], pixels: int, device: torch.device, own: Any = None) -> None:
        self.name, self.missing, self.model = "model", [], own
        if wanted and min(size) > SMALL_SIDE:
            if found := if_at_hand("dinov2", lambda kind: kind.for_frames(device, size, pixels)):
                self.model, self.name = found, "dinov2"
            else:
                self.missing = ["dinov2"]
        self.store = self.model and FeatureStore(self.model)

    @torch.no_grad()
    def __call__(self, x: Tensor) -> Tensor:
        model: Segmenter | None = self.model
        maps, size = [x], x.shape[2:]
        if model is not None:
            size, device = torch.Size(model.preprocessing.backbone_size or model.preprocessing.size), model.mean.device
            with mixed_precision(device):
                x = resize_image(x, model.preprocessing.channels, model.preprocessing.size)
                maps = model.maps(self.store.frozen_forward(x.to(device)))
        grid = [max(side // CELL, LEAST_CELLS) for side in size]
        return torch.cat([pooled(one.float().nan_to_num().cpu(), grid) for one in maps], 1).half()


@dataclass(frozen=True)
class Labelling:
    masks: Tensor  # of every frame, at the frames' size
    reference: Tensor  # probabilities on a grid of points in the first frames, to judge models by
    first: Tensor  # on the same, the first witness's own masks
    checked: Tensor  # for each class, from 0 to 1, how far cleaning has a say in it
    summary: dict[str, Any]


def labelling(
    witnesses: Sequence[Witness], eyes: Eyes, images: Dataset, given: Mapping[int, Tensor], passes: int
) -> Labelling:
    """As many of the `images` as take so many `passes`. Those that have a `given` mask must come first."""
    keep_freed_memory()
    trial = as_unit(images.take(torch.arange(len(images))[: len(given) + COMPARED_FRAMES][-COMPARED_FRAMES:])[0])
    best = _best_of(witnesses, eyes, trial)
    best = best.scaled_to(trial[-SCALED_FRAMES:]) if passes >= LEAST_TO_SCALE else best
    count = min(max(passes // best.passes, len(given) + 2), len(images))
    frames = _frames(best, eyes, images, given, count)
    sample = [next(frames)]
    shape = sample[0][0].shares.shape
    sample += itertools.islice(frames, max(min(FITTED_FLOATS // shape.numel(), MOST_FITTED), 2) - 1)
    regions, judged = Regions([frame for frame, _ in sample]), min(count, MOST_JUDGED)
    part = min(math.sqrt(JUDGED_POINTS / judged / shape[2:].numel()), 1)
    points = tuple(max(round(side * part), 1) for side in shape[2:])
    masks, reference, first = [], [], []
    for frame, own in itertools.chain(sample, frames):
        likely, shares = regions(frame)
        mask = resized(shares.contiguous(memory_format=torch.channels_last), frame.pixels.shape[2:]).max(1).indices
        masks.append(mask.byte() if frame.given is None else frame.given)
        if len(masks) <= judged:
            own = own if best.name == witnesses[0].name else witnesses[0].shares(frame.pixels)[1]
            reference.append(_reference(frame, likely, points))
            first.append(resize_labels(own, points))
    summary: dict[str, Any] = {"teachers": {"labels": best.name, "features": eyes.name, "scale": best.scale}}
    summary |= {"teachers_missing": eyes.missing} if eyes.missing else {}
    return Labelling(torch.cat(masks), torch.cat(reference), torch.cat(first), regions.say, summary)


def _frames(
    witness: Witness, eyes: Eyes, images: Dataset, given: Mapping[int, Tensor], count: int
) -> Iterator[tuple[Frame, Tensor]]:
    with progress("Labelling the target", count) as advance:
        for index in range(count):
            x = as_unit(images.take(torch.tensor([index]))[0])
            shares, own = witness.shares(x)
            yield Frame(shares.half(), eyes(x), x, given.get(index)), own
            advance(index + 1)


def _best_of(witnesses: Sequence[Witness], eyes: Eyes, trial: Tensor) -> Witness:
    """The one whose masks hold up best under cleaning, of those whose classes come out as clear as the first's.

    Steady errors hold up too, but they put unlike things in one class. If the first is at home here, it has no rival.
    """
    if len(witnesses) == 1:
        return witnesses[0]
    features = list(map(eyes, trial.split(1)))
    merits: list[tuple[Tensor, Tensor]] = []
    for witness in witnesses:
        shares = [witness.shares(x)[0] for x in trial.split(1)]
        frames = list(map(Frame, map(_evenly_sure, shares), features, trial.split(1), strict=True))
        regions, masks = Regions(frames), torch.cat([frame.shares.max(1).indices for frame in frames])
        if not merits and not regions.finds_lost(torch.cat(shares)):
            return witness
        cleaned = torch.cat([regions(frame)[0] for frame in frames])
        (held, weights), (clear, _) = (
            expected_ious(_evenly_sure(cleaned, 1), masks),
            expected_ious(cleaned, cleaned.max(1).indices),
        )
        merits.append((torch.stack([held, clear]) * (regions.say > 0.5), weights))  # a thin class always holds up
    # A class that any of them sees counts for all, or one would win by overlooking the hard ones.
    weights = torch.stack([weights for _, weights in merits]).amax(0)
    held, clear = torch.stack([ious @ weights / weights.sum() for ious, _ in merits], 1)
    held[0] += HEAD_START
    return witnesses[int(held.where(clear >= clear[0], -1).argmax())]


def _evenly_sure(shares: Tensor, sure: float = 0.8) -> Tensor:
    """So that no model wins by its confidence."""
    doubt = (1 - sure) / (shares.shape[1] - 1)
    return torch.full_like(shares, doubt).scatter_(1, shares.max(1, True).indices, sure)


def _reference(frame: Frame, likely: Tensor, points: tuple[int, ...]) -> Tensor:
    shares = F.interpolate(likely, points, mode="nearest-exact")
    if frame.given is not None:
        given = resize_labels(frame.given, points)[:, None]
        shares = shares.where(given == IGNORED, (given == torch.arange(shares.shape[1])[:, None, None]).float())
    return shares.half()
