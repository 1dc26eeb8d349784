"""Segmenters that can be run but not trained."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cyca.errors import CycaError
from cyca.inference.black_boxes import BlackBox
from cyca.models.borrowed import class_logits
from cyca.models.checkpoints.format import is_map
from cyca.models.segmenter import Segmenter

CERTAIN = 16.0  # the logit of the class that a mask of indices gives
WHITE = 255


class DenseBox(BlackBox):
    """It gives logits or probabilities, for each class or for one, or else a mask of indices."""

    job = "segment images", "a segmenter", "no output is a map"
    indices: int | None = None  # how many classes a mask of them can hold

    def arranged(self, output: Tensor, images: Tensor) -> Tensor | None:
        if not is_map(output.shape) or len(output) != len(images):
            return None
        if output.ndim == 3:
            return output[:, None]
        # The two axes that have the image's shape are its rows and columns.
        _, first, second, third = output.shape
        shape = images.shape[2] / images.shape[3]
        if_last, if_first = (abs(math.log(ratio / shape)) for ratio in (first / second, second / third))
        is_last = self.is_nhwc if if_last == if_first else if_last < if_first
        return output.permute(0, 3, 1, 2) if third == 1 or (is_last and first > 1) else output

    def settle(self, scores: Tensor, classes: int | None) -> int:
        """0 for a mask of indices whose classes nothing has named."""
        values = scores.float()
        if scores.shape[1] > 1:
            return super().settle(values, classes)
        self.gives_probabilities = bool(values.min() >= 0 and values.max() <= 1)
        is_whole = bool(values.min() >= 0 and values.equal(values.round()))
        if scores.is_floating_point() and not (is_whole and ((classes or 0) > 2 or not self.gives_probabilities)):
            return 1
        self.indices = 2 if scores.dtype == torch.bool or classes == 1 else classes or 0
        return self.indices

    def logits(self, scores: Tensor) -> Tensor:
        if self.indices is not None:
            return CERTAIN * self._one_hot(scores[:, 0].long(), self.indices)
        scores = scores.float()
        if scores.shape[1] > 1:
            return super().logits(scores)
        return class_logits(scores.logit(1e-7) if self.gives_probabilities else scores)

    @staticmethod
    def _one_hot(mask: Tensor, classes: int) -> Tensor:
        mask = mask.masked_fill(mask == WHITE, 1) if classes == 2 else mask
        if len(unknown := mask[(mask < 0) | (mask >= classes)]):
            raise CycaError(
                f"--classes: the model gives class {unknown[0]}, beyond the {classes} named. Name them all."
            )
        return F.one_hot(mask, classes).permute(0, 3, 1, 2).float()


class BoxSegmenter(Segmenter):
    """Its logits stand in for its features too."""

    takes_crops = False

    @property
    def head(self) -> nn.Module:
        return nn.Identity()

    def encode(self, x: Tensor) -> list[Tensor]:
        return [self.network(x)]

    def decode(self, maps: list[Tensor]) -> tuple[Tensor, Tensor]:
        return maps[0], maps[0]
