"""Cross-entropy for each pixel, and intersection over union."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cyca.engine.objective import Objective
from cyca.io.pixels import IGNORED, class_frequencies, resize_labels

RARE = 1e-3  # classes with a smaller fraction of a batch count alike


class SegmentationObjective(Objective):
    score, balances = "miou", True

    def loss(
        self, logits: Tensor, labels: Tensor, smoothing: float = 0.0, balance: float = 0.0, dice: float = 0.0
    ) -> Tensor:
        """Each class weighs its fraction of the batch to the power of -`balance`. With nothing labelled, it is 0."""
        labels = resize_labels(labels, logits.shape[2:]).long()
        frequencies = class_frequencies(labels).mean(0)[: logits.shape[1]]
        weights = (frequencies + RARE) ** -balance
        rows = logits.permute(0, 2, 3, 1).flatten(0, 2)
        total = F.cross_entropy(
            rows, labels.flatten(), weights, ignore_index=IGNORED, reduction="sum", label_smoothing=smoothing
        )
        mean = total / (weights * frequencies * len(rows)).sum().clamp(min=1e-6)
        return mean + dice * self.overlap(logits, labels) if dice else mean

    def overlap(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Over the whole batch, and the classes that it shows. A class counts alike however few its pixels are."""
        classes, labels = logits.shape[1], resize_labels(labels, logits.shape[2:]).flatten().long()
        known, own = labels != IGNORED, labels.clamp(max=classes - 1)
        shares = logits.permute(0, 2, 3, 1).flatten(0, 2).softmax(1) * known[:, None]
        hits, areas = (
            shares.new_zeros(classes).index_add(0, own, part)
            for part in (shares.gather(1, own[:, None])[:, 0], known.to(shares.dtype))
        )
        dice = (2 * hits + 1) / (shares.sum(0) + areas + 1)
        return ((1 - dice) * (areas > 0)).sum() / (areas > 0).sum().clamp(min=1)

    def each_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        labels = resize_labels(labels, logits.shape[2:]).long()
        total = F.cross_entropy(logits, labels, ignore_index=IGNORED, reduction="none").sum((1, 2))
        return total / (labels != IGNORED).sum((1, 2)).clamp(min=1)

    def follow(self, labels: Tensor, grid: Tensor) -> Tensor:
        if labels.ndim == 1:  # unlabelled images
            return labels
        return F.grid_sample(labels[:, None].float(), grid, "nearest", "border", False)[:, 0].byte()

    def predictions(self, logits: Tensor, labels: Tensor) -> Tensor:
        logits = logits.contiguous(memory_format=torch.channels_last)
        return F.interpolate(logits, labels.shape[1:], mode="bilinear").max(1).indices

    def scores(self, confusion: np.ndarray, classes: list[str]) -> dict[str, Any]:
        """A class that is neither in the masks nor predicted has no IoU, and is left out of the mean."""
        hits, unions = confusion.diagonal(), confusion.sum(0) + confusion.sum(1) - confusion.diagonal()
        per_class = {name: float(hits[c] / unions[c]) for c, name in enumerate(classes) if unions[c]}
        return {
            "miou": float(np.mean(list(per_class.values()) or 0)),
            "pixel_accuracy": float(hits.sum() / max(confusion.sum(), 1)),
            "per_class": per_class,
        }
