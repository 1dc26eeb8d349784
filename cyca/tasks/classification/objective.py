"""Cross-entropy and accuracy."""

from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from cyca.engine.objective import Objective


class ClassificationObjective(Objective):
    score, balances = "accuracy", False

    def loss(
        self, logits: Tensor, labels: Tensor, smoothing: float = 0.0, balance: float = 0.0, dice: float = 0.0
    ) -> Tensor:
        return F.cross_entropy(logits, labels, label_smoothing=smoothing)

    def each_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels, reduction="none")

    def predictions(self, logits: Tensor, labels: Tensor) -> Tensor:
        return logits.argmax(1)

    def follow(self, labels: Tensor, grid: Tensor) -> Tensor:
        return labels

    def scores(self, confusion: np.ndarray, classes: list[str]) -> dict[str, Any]:
        """Balanced accuracy is the mean over the classes that occur."""
        counts = confusion.sum(1)
        per_class = {name: float(confusion[c, c] / counts[c]) for c, name in enumerate(classes) if counts[c]}
        return {
            "accuracy": float(confusion.trace() / counts.sum()),
            "balanced_accuracy": float(np.mean(list(per_class.values()))),
            "per_class": per_class,
        }
