"""Running a task model's layers on the compiled kernels, in int16."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from cyca.runtime.kernels import if_working

LARGEST_ERROR = 0.01  # of an output, over its length. Logits usually have a tenth of this, and twice this in bfloat16.


@functools.cache
def kernels() -> Any:
    """None where they do not work. Importing Numba takes as long as a small job."""
    return if_working(lambda: importlib.import_module("cyca.models.compiled.networks"), torch.device("cpu"))


def is_close(output: Tensor, expected: Tensor) -> bool:
    return bool((output - expected).norm() <= LARGEST_ERROR * expected.norm())
