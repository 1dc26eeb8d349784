"""The work between two convolutions, in one pass over memory each.

`plain` is the reference. `cpu` (Numba) and `cuda` (Triton) are fused forms with the same functions.
Tensors are contiguous NHWC unless a function says otherwise, and nothing here has gradients.
"""

import functools
import importlib
import logging
import os
import sys
from types import ModuleType

import torch

from cyca.errors import explain
from cyca.translation.runtime.kernels import plain

log = logging.getLogger(__name__)


def kernels_for(device: torch.device) -> ModuleType:
    return plain if os.environ.get("CYCA_KERNELS") == "plain" or device.type == "mps" else _fused_if_working(device)


@functools.cache
def _fused_if_working(device: torch.device) -> ModuleType:
    try:
        fused = importlib.import_module(f"{__name__}.{device.type}")
        fused.row_moments(torch.zeros(1, 1, 1, 64, device=device))
    except Exception as error:  # such as Triton without a C compiler, or Numba with too new a NumPy
        expected = device.type == "cpu" or sys.platform == "linux"  # PyTorch brings Triton only there
        if expected or not isinstance(error, ModuleNotFoundError):
            log.warning(
                "Using the slower plain kernels, because the fused ones do not run here: %s. Install cyca again, or "
                "set CYCA_KERNELS=plain to do without them.",
                explain(error).rstrip("."),
            )
        return plain
    return fused
