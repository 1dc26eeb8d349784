"""Whether masks hold structures that need the decoder that sees every pixel, and the size that it then gets."""

import math
from collections.abc import Iterable

import numpy as np
import torch

from cyca.engine.objective import confusion_matrix
from cyca.models.decoder import pooled, resized
from cyca.models.small import Size

MOST_MASKS, MOST_PIXELS, MOST_SIDE = 12, 2**20, 4096
LOGITS_PER_CELL = 4  # along a side, from the plain decoder
ENOUGH_IOU = 0.8  # for that decoder at its best


def has_fine_structures(masks: Iterable[np.ndarray], classes: int, backbone_size: Size, patch: int) -> bool:
    return best_coarse_iou(masks, classes, (backbone_size[0] // patch, backbone_size[1] // patch)) < ENOUGH_IOU


def best_coarse_iou(masks: Iterable[np.ndarray], classes: int, cells: Size) -> float:
    """Of the masks themselves, once they have been through the plain decoder's grid: all classes but the largest."""
    grid = [max(side, 1) * LOGITS_PER_CELL for side in cells]
    confusion = np.zeros((classes, classes), np.int64)
    for mask in masks:
        truth = torch.from_numpy(mask)[None]
        step = math.ceil(math.sqrt(truth.numel() / MOST_PIXELS))
        truth = truth[:, ::step, ::step]
        if len(shown := (values := truth.unique())[values < classes]):
            shares = torch.cat([pooled((truth[:, None] == value).float(), grid) for value in shown], 1)
            confusion += confusion_matrix(truth, shown[resized(shares, truth.shape[1:]).max(1).indices].long(), classes)
    hits, others = confusion.diagonal(), confusion.sum(1).argsort()[:-1]
    return float((hits[others].sum() + 1) / ((confusion.sum(0) + confusion.sum(1) - hits)[others].sum() + 1))


def detailed_size(backbone_size: Size, patch: int, pixels: int) -> Size:
    """At least so many pixels, since shrinking blurs one-pixel lines, with an even number along each cell."""
    wanted = max(patch * math.sqrt(pixels / math.prod(backbone_size)), patch)
    cell = 2 * min(math.ceil(wanted / 2 - 1e-6), MOST_SIDE * patch // max(backbone_size) // 2)
    return backbone_size[0] // patch * cell, backbone_size[1] // patch * cell
