"""A task's loss and scores. Logits and labels have classes, or pixels, after the batch axis."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor


class Objective(Protocol):
    score: str  # the one of `scores` to go by
    balances: bool  # whether the loss can even out classes by itself

    def loss(
        self, logits: Tensor, labels: Tensor, smoothing: float = 0.0, balance: float = 0.0, dice: float = 0.0
    ) -> Tensor:
        """For masks, `balance` evens out the classes within an image, and `dice` weighs the Dice loss."""

    def each_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The plain cross-entropy of each image."""

    def predictions(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The best classes, in the shape of `labels`."""

    def follow(self, labels: Tensor, grid: Tensor) -> Tensor:
        """The labels of images that were resampled on `grid`."""

    def scores(self, confusion: np.ndarray, classes: list[str]) -> dict[str, Any]: ...

    def confusion(self, logits: Tensor, labels: Tensor) -> np.ndarray:
        return confusion_matrix(labels, self.predictions(logits, labels), logits.shape[1])

    def score_of(self, confusion: np.ndarray) -> float:
        return self.scores(confusion, list(map(str, range(len(confusion)))))[self.score]


def confusion_matrix(truth: Tensor, predicted: Tensor, classes: int) -> np.ndarray:
    """Rows are true classes. Truths outside the classes are ignored."""
    known = (truth >= 0) & (truth < classes)
    pairs = truth[known].long() * classes + predicted[known]
    return torch.bincount(pairs, minlength=classes**2).view(classes, classes).cpu().numpy()


def mean_recall(confusion: np.ndarray) -> float:
    counts = confusion.sum(1)
    return float((confusion.diagonal() / counts.clip(1)).sum() / max(np.count_nonzero(counts), 1))


def skill(confusion: np.ndarray) -> float:
    """0 for a model that always predicts one class, however common that is, and 1 for a perfect one."""
    chance = 1 / max(int(confusion.any(1).sum()), 2)
    return (mean_recall(confusion) - chance) / (1 - chance)
