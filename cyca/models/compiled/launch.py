"""Compiling kernels, and running one on all of PyTorch's threads."""

import contextlib
import ctypes
import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numba
import numpy as np
import torch
from numba.core import types

from cyca.models.compiled.store import kernel_folder
from cyca.models.compiled.vectors import LINE_BYTES, intrinsic, pointer
from cyca.runtime.threads import in_threads

# Kernels allocate nothing, so they need not count references to their arrays.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False, "fastmath": {"contract"}}
_INNER: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True}
_NUMPY_TYPES = {torch.float32: np.float32, torch.int16: np.int16}
_TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def helper(function: Callable) -> Any:
    """Compile a function that only compiled code calls."""
    return numba.njit(**_INNER)(function)


def inlined(function: Callable) -> Any:
    """A helper for inner loops."""
    return numba.njit(forceinline=True, **_INNER)(function)


def kernel(function: Callable) -> Any:
    """Compile a function that Python calls, and keep it on disk if there is a place for it."""
    config: Any = numba.config
    compiled: Any = numba.njit(nogil=True, **_OPTIONS)(function)
    folder, theirs = kernel_folder(), config.CACHE_DIR
    if folder is not None:
        config.CACHE_DIR = str(folder)  # Numba has only this setting for the whole process, and reads it at once
        with contextlib.suppress(RuntimeError):
            compiled.enable_caching()
            # A full disk or quota must not end the job.
            compiled._cache._guard_against_spurious_io_errors = lambda: contextlib.suppress(OSError)
        config.CACHE_DIR = theirs
    return compiled


def aligned(shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> np.ndarray:
    """An empty array that starts on a cache line. NumPy asks for huge pages, where PyTorch does not."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + LINE_BYTES, np.uint8)
    return np.ndarray(shape, _NUMPY_TYPES[dtype], raw, -ctypes.addressof(ctypes.c_char.from_buffer(raw)) % LINE_BYTES)


@intrinsic
def _claim(typing: Any, counter: Any) -> Any:
    """The number of the next task that no thread has taken."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        zero, one = (context.get_constant(types.int64, number) for number in (0, 1))
        return builder.atomic_rmw("add", pointer(context, builder, counter, arguments[0], zero), one, "monotonic")

    return types.int64(counter), generate


@helper
def claims(counter: Any, tasks: int) -> Iterator[int]:
    """The tasks that fall to this thread."""
    task = _claim(counter)
    while task < tasks:
        yield task
        task = _claim(counter)


def share(tasks: int, work: Callable[[np.ndarray], None]) -> None:
    """Call `work` on each thread with one counter for their `claims`, so that a slow thread just takes fewer."""
    threads, counter, errors = min(torch.get_num_threads(), tasks), np.zeros(1, np.int64), []
    if threads <= 1:
        return work(counter)

    def task(_: object) -> None:
        try:
            work(counter)
        except BaseException as error:  # it cannot cross OpenMP
            errors.append(error)

    if team := _openmp_team():
        team(_TASK(task), None, threads, 0)
    else:
        list(in_threads(task, range(threads)))
    if errors:
        raise errors[0]


@functools.cache
def _openmp_team() -> Any:
    """PyTorch's own threads, which would otherwise spin on the cores that ours need."""
    return getattr(ctypes.CDLL(None), "GOMP_parallel", None) if sys.platform == "linux" else None
