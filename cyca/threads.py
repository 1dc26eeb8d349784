"""Work on all of a process's cores."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")


def cpu_cores() -> int:
    """This process's share of them."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(cpu_cores(), 32), "cyca")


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
