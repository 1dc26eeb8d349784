"""One way to run a generator."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType

import torch
from torch import Tensor

from cyca.inference.precision import float_type
from cyca.translation.runtime.features import Features


@dataclass(frozen=True)
class Route:
    device: torch.device
    precision: str
    kernels: ModuleType  # for the work between PyTorch's convolutions
    compiled: bool = False  # whether cyca's own convolutions take the place of those

    @cached_property
    def dtype(self) -> torch.dtype:
        """Of the maps between layers."""
        return float_type(self.precision, self.device)

    def gather(
        self, parts: Sequence[Features], band: tuple[int, int], pad: int = 0, dtype: torch.dtype | None = None
    ) -> Tensor:
        """The values of some rows, joined on channels and padded by reflection."""
        count, _, width, _ = parts[0].shape
        size = count, band[1] - band[0] + 2 * pad, width + 2 * pad, sum(part.shape[3] for part in parts)
        out = torch.empty(size, dtype=dtype or self.dtype, device=self.device)
        channel = 0
        for part in parts:
            affine = part.affine_or_identity(self.device)
            self.kernels.activate(part.rows(*band).contiguous(), affine, part.slope, out, channel)
            channel += part.shape[3]
        return out

    def values(self, x: Features, band: tuple[int, int]) -> Tensor:
        return x.rows(*band) if x.affine is None and x.slope == 1 else self.gather([x], band)

    def added(self, x: Features, y: Features, band: tuple[int, int]) -> Tensor:
        stored, skip = y.rows(*band).contiguous(), self.values(x, band).contiguous()
        out = torch.empty_like(stored)
        self.kernels.activate(stored, y.affine_or_identity(self.device), y.slope, out, 0, skip)
        return out
