"""What methods need to know of a task. Logits and labels have classes, or pixels, after the batch axis."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor


class Task(Protocol):
    score: str  # the one of `scores` to go by

    def loss(self, logits: Tensor, labels: Tensor, smoothing: float = 0.0, balance: float = 0.0) -> Tensor:
        """`balance` evens out what drawing images cannot: the classes within an image."""

    def each_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The plain cross-entropy of each image."""

    def answers(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The best classes, in the shape of `labels`."""

    def follow(self, labels: Tensor, grid: Tensor) -> Tensor:
        """The labels of images that were resampled on `grid`."""

    def scores(self, confusion: np.ndarray, classes: list[str]) -> dict[str, Any]: ...


def confusion_matrix(truth: Tensor, predicted: Tensor, classes: int) -> np.ndarray:
    """Rows are true classes. Truths outside the classes are ignored."""
    known = (truth >= 0) & (truth < classes)
    pairs = truth[known].long() * classes + predicted[known]
    return torch.bincount(pairs, minlength=classes**2).view(classes, classes).cpu().numpy()
