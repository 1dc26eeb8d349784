"""The default backbone as a segmenter's teacher.

A light network cannot teach itself the classes that it overlooks. The default backbone, frozen, mostly sees them.
"""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from cyca.data.labels import class_positions
from cyca.io.pixels import IGNORED, resize_labels
from cyca.models.backbones import DEFAULT_BACKBONE
from cyca.models.checkpoints.format import load_own_model
from cyca.models.labeler import Labeler
from cyca.teachers.base import Teacher


class ModelTeacher(Teacher):
    name = DEFAULT_BACKBONE

    def __init__(self, classes: list[str], device: torch.device, adapted: Callable[[], Path]) -> None:
        checkpoint = load_own_model(adapted())
        assert checkpoint is not None
        self.labeler, own = Labeler(checkpoint.network.on(device)), checkpoint.card.classes
        places = class_positions(own, classes)
        self.indices = torch.tensor([places.get(name, IGNORED) for name in own], dtype=torch.uint8)

    def labels(self, x: Tensor) -> Tensor:
        return resize_labels(self.indices[self.labeler.predictions(x).cpu()], x.shape[2:])
