"""Feature maps whose rows are computed on demand, and whose norm and ReLU are left to the layer that reads them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Rows = Callable[[int, int], Tensor]


@dataclass(slots=True)  # never changed, but a frozen one is slow to make, and a small image makes fifty
class Features:
    """An NHWC map whose values are `leaky_relu(rows * scale + shift, slope)`."""

    shape: tuple[int, int, int, int]
    rows: Rows
    affine: Tensor | None = None  # [N, 2, C]: scale and shift
    slope: float = 1.0
    moments: Tensor | None = None  # of `rows`, as the kernels give them
    gain: Tensor | float = 1.0  # how much too large the values are, in a network's input or a raw convolution
    measured: Callable[[int, int], tuple[Tensor, Tensor]] | None = None  # rows from an even start, with their moments
    doubles: Features | None = None  # the map that this one enlarges, for a reader that can do so on its way

    @staticmethod
    def of(stored: Tensor, moments: Tensor | None = None) -> Features:
        count, height, width, channels = stored.shape
        return Features(
            (count, height, width, channels),
            lambda start, stop: stored if stop - start == height else stored[:, start:stop],
            moments=moments,
        )

    def affine_or_identity(self, device: torch.device) -> Tensor:
        if self.affine is not None:
            return self.affine
        identity = torch.zeros(self.shape[0], 2, self.shape[3], device=device)
        identity[:, 0] = 1
        return identity


class Sum:
    """The rows of a residual sum. They are added when first asked for, unless a reader does so on its way."""

    def __init__(self, terms: tuple[Features, Features], add: Callable[[Features, Features], Tensor]) -> None:
        self.terms: tuple[Features, ...] = terms
        self._add = add

    def settle(self, stored: Tensor) -> None:
        self.terms, self._stored = (), stored

    def __call__(self, start: int, stop: int) -> Tensor:
        if self.terms:
            self.settle(self._add(*self.terms))
        return self._stored[:, start:stop]


def doubling(double: Rows, height: int) -> Rows:
    """Double a slightly larger band as if it were the image, and drop the rows that saw its false edges."""

    def rows(start: int, stop: int) -> Tensor:
        first, last = max(start // 2 - 1, 0), min((stop + 1) // 2 + 1, height)
        return double(first, last)[:, start - 2 * first : stop - 2 * first]

    return rows
