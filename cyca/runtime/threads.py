"""Work on all of a process's cores."""

import ctypes
import functools
import itertools
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from cyca.runtime import cgroups

_SOFT_PAUSE = 1  # omp_pause_soft, which keeps the number of threads


def local_processes() -> int:
    """How many of the job's processes share this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def cpu_cores() -> int:
    """This process's share of those that its affinity and its container's quota allow."""
    return max(int(min(os.process_cpu_count() or 1, _quota())) // local_processes(), 1)


@functools.cache
def _quota() -> float:
    """In cores. More threads would use it up early in each period, and then all stand still."""
    found = [math.inf]
    for folder, version in cgroups.groups("cpu"):
        names = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        match " ".join(cgroups.text(folder / name) for name in names).split():
            case [quota, period] if quota.isdigit():
                found.append(round(int(quota) / int(period)))
    return min(found)


@functools.cache
def _openmp(name: str) -> Callable[[int], object]:
    """Only once PyTorch has loaded the library."""
    return getattr(ctypes.CDLL(None), name, lambda _: None)


def use_openmp_threads(count: int) -> None:
    """For PyTorch in this thread alone, where `torch.set_num_threads` would reach later threads too."""
    if sys.platform == "linux" and (torch := sys.modules.get("torch")) and torch.get_num_threads() != count:
        _openmp("omp_set_num_threads")(count)


class Workers(ThreadPoolExecutor):
    """Threads in which PyTorch starts no threads of its own.

    Once it has more threads than cores, GNU OpenMP sleeps between operations, which can halve a network's speed.
    """

    def __init__(self, count: int) -> None:
        super().__init__(count, "cyca")

    def submit[Result](self, function: Callable[..., Result], /, *arguments: Any, **options: Any) -> Future[Result]:
        def alone() -> Result:
            use_openmp_threads(1)
            return function(*arguments, **options)

        return super().submit(alone)


@functools.cache
def _pool() -> Workers:
    return Workers(min(cpu_cores(), 32))


def _before_fork() -> None:
    """GNU OpenMP's child would wait for its parent's threads. Once they are dismissed, each side starts new ones."""
    if sys.platform == "linux" and "torch._C" in sys.modules:
        _openmp("omp_pause_resource_all")(_SOFT_PAUSE)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_pool.cache_clear)


def in_threads[Result](function: Callable[[Any], Result], samples: Sequence[Any], chunk: int = 1) -> Iterator[Result]:
    """An ordered map that runs only a little ahead of its consumer."""
    chunks = itertools.batched(samples, chunk, strict=False)
    for results in _pool().map(lambda some: list(map(function, some)), chunks, buffersize=8 * cpu_cores()):
        yield from results
