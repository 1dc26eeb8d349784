"""The work between two convolutions, in one pass over memory each.

`plain` is the reference. `cpu` (Numba) and `cuda` (Triton) are fused forms with the same functions.
Tensors are contiguous NHWC unless a function says otherwise, and nothing here has gradients.
"""

import functools
import importlib
from types import ModuleType

import torch

from cyca.runtime.kernels import if_working, kernels_wanted
from cyca.translation.runtime.kernels import plain


def kernels_for(device: torch.device) -> ModuleType:
    return _fused_if_working(device) if kernels_wanted(device) else plain


@functools.cache
def _fused_if_working(device: torch.device) -> ModuleType:
    def load() -> ModuleType:
        fused = importlib.import_module(f"{__name__}.{device.type}")
        fused.row_moments(torch.zeros(1, 1, 1, 64, device=device))
        return fused

    return if_working(load, device) or plain
