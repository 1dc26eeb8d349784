"""Whether cyca's own kernels may be used, and whether they work here."""

import logging
import os
import sys
from collections.abc import Callable

import torch

from cyca.errors import explain

log = logging.getLogger(__name__)


def kernels_wanted(device: torch.device) -> bool:
    return os.environ.get("CYCA_KERNELS") != "plain" and device.type != "mps"


def if_working[Kernels](load: Callable[[], Kernels], device: torch.device) -> Kernels | None:
    try:
        return load()
    except Exception as error:  # such as Triton without a C compiler, or Numba with too new a NumPy
        expected = device.type == "cpu" or sys.platform == "linux"  # PyTorch brings Triton only there
        if expected or not isinstance(error, ModuleNotFoundError):
            log.warning(
                "Using the slower plain kernels, because the fused ones do not run here: %s. Install cyca again, or "
                "set CYCA_KERNELS=plain to do without them.",
                explain(error).rstrip("."),
            )
        return None
