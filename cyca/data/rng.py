"""Where augmentations get their random numbers. All draws are tensors, one row for each image."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from cyca.io.pixels import like

type Change = Callable[[Tensor, BatchRng], Tensor]
DRAWS_PER_IMAGE = 1024


class BatchRng:
    """PyTorch's generator, on the images' device."""

    def uniform(self, x: Tensor, low: float, high: float, *shape: int) -> Tensor:
        return x.new_empty(len(x), *(shape or (1, 1, 1))).uniform_(low, high)

    def normal(self, x: Tensor, *shape: int) -> Tensor:
        return x.new_empty(len(x), *shape).normal_()

    def others(self, x: Tensor) -> Tensor:
        """For each image, some other one."""
        return x[torch.randint(len(x), [len(x)], device=x.device)]

    def sometimes(self, change: Change, x: Tensor, fraction: float) -> Tensor:
        chosen = torch.rand(len(x), device=x.device).argsort()[: math.ceil(fraction * len(x))]
        return x.index_copy(0, chosen, change(x[chosen], self))


class PerSampleRng(BatchRng):
    """Each image has a seed of its own, so what happens to it does not depend on the rest of its batch."""

    def __init__(self, seeds: Sequence[int], bank: Tensor) -> None:
        """`bank` holds the other images, in 0..1."""
        rows = [np.random.default_rng(seed).random(DRAWS_PER_IMAGE, np.float32) for seed in seeds]
        self._draws, self.bank = torch.from_numpy(np.stack(rows)).to(bank.device), bank

    def uniform(self, x: Tensor, low: float, high: float, *shape: int) -> Tensor:
        shape = shape or (1, 1, 1)
        drawn, self._draws = self._draws.tensor_split([math.prod(shape)], 1)
        return low + (high - low) * drawn.reshape(len(x), *shape)

    def normal(self, x: Tensor, *shape: int) -> Tensor:
        return math.sqrt(2) * self.uniform(x, -0.9999, 0.9999, *shape).erfinv()

    def others(self, x: Tensor) -> Tensor:
        return like(self.bank[self.uniform(x, 0, len(self.bank) - 1e-3).long().flatten()], x)

    def sometimes(self, change: Change, x: Tensor, fraction: float) -> Tensor:
        return torch.where(self.uniform(x, 0, 1) < fraction, change(x, self), x)
