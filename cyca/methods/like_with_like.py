"""A discriminator with one output for each kind of region judges each place as its own kind.

Otherwise a domain with less sky would be imitated by darkening the sky, or by painting trees into it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from cyca.engine.crop_loader import CropLoader
from cyca.io.pixels import class_frequencies, resize_labels

LEAST_FREQUENCY = 0.002  # of each domain, for a kind of region to be compared at all
RARE_FREQUENCY = 0.05  # rarer kinds of region are weighted up no further
STEPS_PER_COUNT = 500


def count_shared(shared: Tensor, loaders: Sequence[CropLoader], step: int, least: float = LEAST_FREQUENCY) -> None:
    """Note in `shared` which kinds both domains show."""
    if len(shared) > 1 and step % STEPS_PER_COUNT == 0:
        shared.copy_(torch.minimum(*(one.frequencies(len(shared)) for one in loaders)) > least)


def mean_by_kind(losses: Tensor, regions: Tensor, shared: Tensor) -> Tensor:
    """Of each place's loss as its own kind. The `shared` kinds count about alike, and the others not at all."""
    if losses.shape[1] == 1:
        return losses.mean()
    kinds = resize_labels(regions, losses.shape[2:]).long()
    weights = (shared / (class_frequencies(kinds).mean(0)[: len(shared)] + RARE_FREQUENCY))[kinds]
    return (weights * losses.gather(1, kinds[:, None])[:, 0]).sum() / weights.sum().clamp(min=1)
