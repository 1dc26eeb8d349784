"""A segmenter's mIoU on the target, without its masks: the overlap to expect under the teachers' probabilities."""

import torch
from torch import Tensor

from cyca.io.pixels import resize_labels
from cyca.selection.estimate import Estimate

LEAST_AREA = 1e-3  # of the pixels; a class with less counts for less, since the target may well lack it
LIKELY, WORST, BEST = 0.75, 2.0, 0.25  # the true errors, as a multiple of those that the teachers own to
UNCHECKED = 2.4  # times as many again, in a class that is too thin for the teachers to have a view of their own


def expected_ious(shares: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    """Each class's, and its weight in the mean."""
    shares, classes = shares.float(), shares.shape[1]
    masks = resize_labels(masks, shares.shape[2:]).long()
    hits = masks.flatten().bincount(shares.gather(1, masks[:, None]).flatten(), classes)
    areas, likeliest = (one.flatten().bincount(minlength=classes) for one in (masks, shares.max(1).indices))
    weights = (torch.maximum(areas, likeliest) / (LEAST_AREA * masks.numel())).clamp(max=1)
    return hits / (areas + shares.sum((0, 2, 3)) - hits).clamp(min=1e-6), weights / weights.sum()


def expected_miou(shares: Tensor, masks: Tensor) -> float:
    return float(torch.dot(*expected_ious(shares, masks)))


def estimated_ious(shares: Tensor, masks: Tensor, checked: Tensor) -> Tensor:
    """Each class's part of the mIoU: the likely one, the worst and the best. `checked` is 0 to 1 for each class."""
    ious, weights = expected_ious(shares, masks)
    factors = torch.tensor([LIKELY, WORST, BEST])[:, None] * (checked + UNCHECKED * (1 - checked))
    return weights * ious / (ious + factors * (1 - ious))


def estimate_miou(shares: Tensor, masks: Tensor, checked: Tensor) -> Estimate:
    return Estimate(*estimated_ious(shares, masks, checked).sum(1).tolist())
