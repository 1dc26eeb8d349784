"""What a teacher is, and how its pseudo-labels are judged and gathered."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cyca.data.dataset import Dataset, as_unit
from cyca.engine.loaders import Loader
from cyca.engine.objective import confusion_matrix
from cyca.models.base import TaskModel
from cyca.runtime.progress import progress


class Teacher(ABC):
    name: str  # for the summary

    @abstractmethod
    def __init__(self, classes: list[str], device: torch.device, adapted: Callable[[], Path]) -> None:
        """`classes` are the student's. `adapted` adapts the default backbone to this run's data, if it is called."""

    @abstractmethod
    def labels(self, x: Tensor) -> Tensor:
        """The student's class indices for images in 0..1, in the form of the task's own labels."""

    def beats(self, student: TaskModel, source: Loader, most: int) -> bool:
        """On a sample of the source."""
        known = source.sample(most)
        own = source.confusion(student, known)
        pairs = (source.images.take(one) for one in source.members[known].split(1))
        ours: Any = sum(
            confusion_matrix(y, self.labels(as_unit(x)).clamp(max=len(own) - 1), len(own)) for x, y in pairs
        )
        return source.objective.score_of(ours) > source.objective.score_of(own)

    def labelled(self, images: Dataset, most: int, seed: int) -> Dataset:
        x, labels = images.take(images.spread(most, torch.Generator().manual_seed(seed)))[0], []
        with progress("Labelling the target", len(x)) as advance:
            for one in x.split(1):
                labels.append(self.labels(as_unit(one)))
                advance(len(labels))
        return Dataset.holding(x, torch.cat(labels))
