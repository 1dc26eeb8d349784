"""What is known of a model on the target without its labels. The guard weighs it, and the report shows it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from cyca.data.dataset import as_unit
from cyca.engine.loaders import Loader
from cyca.models.base import TaskModel
from cyca.models.decoder import resized
from cyca.runtime.devices import mixed_precision
from cyca.tasks.base import confusion_matrix

POINTS = 12_000  # in each domain's frames, so that a class on 1% of the pixels has over a hundred
COLOUR_BLURS = 4, 16  # pixels
LEAST_CONTRAST = 0.02  # a blank image is not stretched into noise


@dataclass(frozen=True)
class Evidence:
    """One model on samples of both domains: on images, or on points in them."""

    source_score: float
    source_labels: Tensor
    source_features: Tensor
    target_features: Tensor
    probabilities: Tensor  # on the target
    masks: Tensor | None = None  # a segmenter's, of the whole sample

    @property
    def labels(self) -> Tensor:
        return self.probabilities.argmax(1)

    @property
    def shares(self) -> list[float]:
        counts = self.labels.flatten().bincount(minlength=self.probabilities.shape[1])
        return [round(share, 4) for share in (counts / counts.sum()).tolist()]


@dataclass(frozen=True)
class Decision:
    improved: bool
    reason: str
    figures: dict[str, float]
    sides: dict[str, Evidence]  # before and after
    positions: Tensor  # of the sample, in the target's loader


def observe(model: TaskModel, source: Loader, known: Tensor, target: Loader, positions: Tensor) -> Evidence:
    """`known` and `positions` are the samples of the two loaders."""
    matrices, on_source, on_target, masks = [], [], [], []
    for (features, logits, truth), grid in zip(source.passes(model, known), _grids(source, known), strict=True):
        matrices.append(confusion_matrix(truth, source.task.answers(logits, truth), logits.shape[1]))
        on_source.append((_at(truth[:, None], grid, "nearest")[:, 0].long(), _at(features, grid)))
    for (features, logits, _), grid in zip(target.passes(model, positions), _grids(target, positions), strict=True):
        on_target.append((_at(features, grid), _at(logits, grid).softmax(1)))
        masks += [logits.max(1).indices.byte().cpu()] if logits.ndim == 4 else []
    confusion = sum(matrices[1:], matrices[0])
    score = source.task.scores(confusion, list(map(str, range(len(confusion)))))[source.task.score]
    labels, source_features, target_features, probabilities = *_joined(on_source), *_joined(on_target)
    return Evidence(score, labels, source_features, target_features, probabilities, torch.cat(masks) if masks else None)


@torch.no_grad()
def describe_points(segmenter: Any, loader: Loader, positions: Tensor) -> list[Tensor]:
    """The backbone's features, and the colours within each image, at the points that `observe` looks at."""
    parts = []
    for chunk, grid in zip(positions.split(loader.chunk), _grids(loader, positions), strict=True):
        with mixed_precision(loader.device, loader.mixed):
            x, labels = (one.to(loader.device) for one in loader.take(chunk, "clean"))
            maps = segmenter.maps(loader.prepare(x, labels, "clean")[0])
        x = as_unit(loader.images.take(loader.members[chunk])[0])
        spread, mean = torch.std_mean(x, (2, 3), keepdim=True)
        x = (x - mean) / (spread + LEAST_CONTRAST)
        colours = [x, *(resized(F.avg_pool2d(x, side, ceil_mode=True), x.shape[2:]) for side in COLOUR_BLURS)]
        parts.append([torch.cat([_at(one, grid) for one in group], 1) for group in (maps, colours)])
    return _joined(parts)


def _grids(loader: Loader, positions: Tensor) -> tuple[Tensor, ...]:
    """The same random points for every model."""
    count = -(-POINTS // len(positions))
    return (torch.rand(len(positions), 1, count, 2, generator=torch.Generator().manual_seed(0)) * 2 - 1).split(
        loader.chunk
    )


def _at(x: Tensor, grid: Tensor, mode: str = "bilinear") -> Tensor:
    """A row for each point of a map, or for each image."""
    x = x.float().nan_to_num(0, 0, 0)
    if x.ndim == 4:
        x = F.grid_sample(x, grid.to(x.device), mode, "border", False).movedim(1, -1).flatten(0, 2)
    return x.cpu()


def _joined(parts: list[Any]) -> list[Tensor]:
    return list(map(torch.cat, zip(*parts, strict=True)))
