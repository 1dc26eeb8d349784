"""What is known of a model on the target without its labels. The guard weighs it, and the report shows it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from cyca.engine.loaders import Loader
from cyca.models.base import TaskModel
from cyca.reports.page import Section, features_chart

POINTS = 12_000  # in each domain's frames, so that a class on 1% of the pixels has over a hundred


@dataclass(frozen=True)
class Evidence:
    """One model on samples of both domains: on images, or on points in them."""

    source_score: float
    source_labels: Tensor
    source_features: Tensor
    target_features: Tensor
    probabilities: Tensor  # on the target
    predictions: Tensor | None = None  # for the sample's whole images

    @property
    def labels(self) -> Tensor:
        return self.probabilities.argmax(1)

    @property
    def frequencies(self) -> list[float]:
        counts = self.labels.flatten().bincount(minlength=self.probabilities.shape[1])
        return [round(fraction, 4) for fraction in (counts / counts.sum()).tolist()]

    def changed_from(self, other: Evidence) -> float:
        return (self.labels != other.labels).float().mean().item()


@dataclass(frozen=True)
class Decision:
    improved: bool
    reason: str
    figures: dict[str, float]
    sides: dict[str, Evidence]  # before and after
    positions: Tensor  # of the sample, in the target's loader
    has_source: bool = True  # or else some of the target's images stood in for it

    def sections(self, classes: list[str]) -> list[Section]:
        """The report's class frequencies and features."""
        sides = {f"{when} adapting": side for when, side in self.sides.items()}
        note = "Their frequencies on the target. Compare them with what you know of your data."
        columns = {title: side.frequencies for title, side in sides.items()}
        panels = {title: (side.source_features, side.target_features) for title, side in sides.items()}
        first, last = (list(panels.values())[end][1] for end in (0, -1))
        maps = [features_chart(panels)] if self.has_source and not first.equal(last) else []  # a head moves nothing
        return [Section("Predicted classes", note, rows=classes, columns=columns), *maps]


def observe(model: TaskModel, source: Loader, known: Tensor, target: Loader, positions: Tensor) -> Evidence:
    """`known` and `positions` are the samples of the two loaders."""
    matrices, on_source, on_target, predictions = [], [], [], []
    for (features, logits, truth), grid in zip(source.passes(model, known), grids(source, known), strict=True):
        matrices.append(source.objective.confusion(logits, truth))
        on_source.append((at_points(truth[:, None], grid, "nearest")[:, 0].long(), at_points(features, grid)))
    for (features, logits, _), grid in zip(target.passes(model, positions), grids(target, positions), strict=True):
        on_target.append((at_points(features, grid), at_points(logits, grid).softmax(1)))
        predictions.append(logits.max(1).indices.int().cpu())
    score = source.objective.score_of(sum(matrices[1:], matrices[0]))
    labels, source_features, target_features, probabilities = *joined(on_source), *joined(on_target)
    return Evidence(score, labels, source_features, target_features, probabilities, torch.cat(predictions))


def grids(loader: Loader, positions: Tensor) -> tuple[Tensor, ...]:
    """The same random points for every model."""
    count = -(-POINTS // len(positions))
    return (torch.rand(len(positions), 1, count, 2, generator=torch.Generator().manual_seed(0)) * 2 - 1).split(
        loader.chunk
    )


def at_points(x: Tensor, grid: Tensor, mode: str = "bilinear") -> Tensor:
    """A row for each point of a map, or for each image."""
    x = x.float().nan_to_num(0, 0, 0)
    if x.ndim == 4:
        x = F.grid_sample(x, grid.to(x.device), mode, "border", False).movedim(1, -1).flatten(0, 2)
    return x.cpu()


def joined(parts: list[Any]) -> list[Tensor]:
    return list(map(torch.cat, zip(*parts, strict=True)))
