"""A frozen task model that labels images of any size."""

import copy

import torch
from torch import Tensor

from cyca.io.pixels import resize_image
from cyca.models.base import TaskModel
from cyca.models.small import Size
from cyca.runtime.devices import mixed_precision


class Labeler:
    """A frozen task model on a translator's images, which are in -1..1. A segmenter takes them at their own scale."""

    def __init__(self, model: TaskModel, crop: Size | None = None) -> None:
        self.whole = model.eval().requires_grad_(False)
        self.on_crops = copy.deepcopy(model).for_crops(crop) if crop and model.is_dense else model

    def __call__(self, x: Tensor) -> Tensor:
        return _logits(self.on_crops, (x + 1) / 2)

    @torch.no_grad()
    def predictions(self, x: Tensor) -> Tensor:
        """NHW classes of whole images in 0..1."""
        with mixed_precision(self.whole.mean.device):
            best = _logits(self.whole, x.to(self.whole.mean.device)).max(1).indices
        return best if best.ndim == 3 else best[:, None, None]


def _logits(model: TaskModel, x: Tensor) -> Tensor:
    return model(resize_image(x, model.preprocessing.channels, model.preprocessing.size)).float()
