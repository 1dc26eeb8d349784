"""Work on all of a process's cores."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")


def cpu_cores() -> int:
    """This process's share of them."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)


def use_openmp_threads(count: int) -> None:
    """For PyTorch in this thread alone, where `torch.set_num_threads` would reach later threads too."""
    if sys.platform == "linux" and (torch := sys.modules.get("torch")) and torch.get_num_threads() != count:
        getattr(ctypes.CDLL(None), "omp_set_num_threads", lambda _: None)(count)


class Workers(ThreadPoolExecutor):
    """Threads in which PyTorch starts no threads of its own.

    Once it has more threads than cores, GNU OpenMP sleeps between operations, which can halve a network's speed.
    """

    def __init__(self, count: int) -> None:
        super().__init__(count, "cyca")

    def submit(self, function: Callable[..., Result], /, *arguments: Any, **options: Any) -> Future[Result]:
        def alone() -> Result:
            use_openmp_threads(1)
            return function(*arguments, **options)

        return super().submit(alone)


@functools.cache
def _pool() -> Workers:
    return Workers(min(cpu_cores(), 32))


def in_threads(function: Callable[[Any], Result], items: Sequence[Any], chunk: int = 1) -> Iterator[Result]:
    """An ordered map that runs only a little ahead of its consumer."""
    stride = 8 * chunk * cpu_cores()
    for start in range(0, len(items), stride):
        chunks = [
            items[first : min(first + chunk, start + stride)]
            for first in range(start, min(start + stride, len(items)), chunk)
        ]
        for results in _pool().map(lambda some: [function(item) for item in some], chunks):
            yield from results
