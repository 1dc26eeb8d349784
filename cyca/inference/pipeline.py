"""Streaming many images through a network: threads decode ahead of it and encode behind it, in bounded memory."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from cyca.errors import CycaError, is_out_of_memory
from cyca.runtime import memory
from cyca.runtime.threads import Workers, cpu_cores

BYTES_IN_FLIGHT = 2**28  # on each side of the network
SHARE_IN_FLIGHT = 1 / 16  # of the memory that is left, where that is less: coding an image takes a few copies of it
WORKING_COPIES = 3  # of an image's size, at the least, for its result and for encoding that
WINDOW_BYTES, WINDOW_IMAGES = 2**23, 512  # how far to look for images that can share a batch
SMALL_IMAGE_BYTES, SMALL_IMAGES_PER_TASK = 2**15, 32


@dataclass
class Loaded[Context]:
    pixels: np.ndarray  # HWC
    variant: Hashable  # images share a batch if their pixels' shape and type and this agree
    context: Context


class Processor[Job, Context, Outcome](Protocol):
    """One command's work. `load` and `finish` run on many threads. A `CycaError` fails only the images at hand."""

    device: torch.device

    def load(self, job: Job) -> Loaded[Context]: ...

    def batch_size(self, shape: tuple[int, ...], variant: Any) -> int: ...

    def run(self, pixels: Tensor, variant: Any, contexts: Sequence[Context]) -> Tensor: ...

    def finish(self, job: Job, context: Context, result: np.ndarray) -> Outcome: ...


def stream[Job, Context, Outcome](
    jobs: Iterable[Job], stages: Processor[Job, Context, Outcome]
) -> Generator[tuple[Job, Outcome | CycaError]]:
    """Each job with its outcome, in the order given."""
    workers, in_flight = min(cpu_cores(), 64), int(min(BYTES_IN_FLIGHT, memory.room() * SHARE_IN_FLIGHT))
    pool = Workers(workers)
    finishing: deque[tuple[int, Future]] = deque()

    def oldest() -> Iterator[tuple[Job, Any]]:
        for job, outcome in finishing.popleft()[1].result():
            if isinstance(outcome, _OutOfMemory):  # its batch or a large neighbour may be to blame
                wait([future for _, future in finishing])
                outcome = _alone(job, stages)
            yield job, outcome

    try:
        for window in _windows(_load_ahead(iter(jobs), stages, pool, workers, in_flight)):
            finishing += _start(window, stages, pool)
            window.clear()  # a large image must not outlive its turn
            while finishing and (
                finishing[0][1].done()
                or len(finishing) > 16 * workers
                or sum(size for size, _ in finishing) > in_flight
            ):
                yield from oldest()
        while finishing:
            yield from oldest()
    finally:
        pool.shutdown(cancel_futures=True)


class _OutOfMemory(CycaError):
    pass


def _start(window: list[tuple[Any, Any]], stages: Processor, pool: Workers) -> list[tuple[int, Future]]:
    """Run the network, and hand the results to threads. Returns each task with the bytes that it holds."""
    work, size = _run(window, stages), sum(_size(loaded) for _, loaded in window) // len(window)
    tasks = itertools.batched(work, step := _per_task(size), strict=False)
    return [(size * step, pool.submit(_finish, task, stages)) for task in tasks]


def _run(window: list[tuple[Any, Any]], stages: Processor) -> list[tuple[Any, Any, Any]]:
    results = _run_window([loaded for _, loaded in window], stages)
    return [
        (job, getattr(loaded, "context", None), result) for (job, loaded), result in zip(window, results, strict=True)
    ]


def _alone(job: Any, stages: Processor) -> Any:
    memory.release()
    return _finish(_run([(job, attempt(stages.load, job))], stages), stages)[0][1]


def attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except CycaError as error:
        return CycaError(str(error))  # without the traceback, whose frames hold pixels
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    memory.release()
    return _OutOfMemory("out of memory. Free some memory and run the command again, or cut the image into parts.")


def _size(loaded: Loaded | CycaError) -> int:
    return 0 if isinstance(loaded, CycaError) else loaded.pixels.nbytes


def _per_task(size: int) -> int:
    """Handing a tiny image to a thread costs more than decoding it."""
    return SMALL_IMAGES_PER_TASK if 0 < size <= SMALL_IMAGE_BYTES else 1


def _load_ahead[Job](
    jobs: Iterator[Job], stages: Processor, pool: Workers, workers: int, in_flight: int
) -> Iterator[tuple[Job, Any]]:
    def load(some: list[Job]) -> list[tuple[Job, Any]]:
        return [(job, attempt(stages.load, job)) for job in some]

    loading: deque[Future] = deque()
    depth, largest = 2, 0
    while True:
        while len(loading) < depth and (some := list(itertools.islice(jobs, _per_task(largest)))):
            loading.append(pool.submit(load, some))
        if not loading:
            return
        for job, loaded in loading.popleft().result():
            largest = max(largest, _size(loaded))
            yield job, loaded
        depth = max(min(in_flight // max(largest, 1), 2 * workers), 1)


def _windows[Job](loads: Iterator[tuple[Job, Any]]) -> Iterator[list[tuple[Job, Any]]]:
    window, size = [], 0
    for job, loaded in loads:
        window.append((job, loaded))
        size += _size(loaded)
        if size >= WINDOW_BYTES or len(window) >= WINDOW_IMAGES:
            yield window
            window, size = [], 0
    if window:
        yield window


def _run_window(window: Sequence[Loaded | CycaError], stages: Processor) -> list[Any]:
    """For each image, a function that waits for its result, or an error."""
    results: list[Any] = list(window)
    groups: dict[Hashable, list[int]] = {}
    for index, loaded in enumerate(window):
        if isinstance(loaded, Loaded):
            groups.setdefault((loaded.pixels.shape, loaded.pixels.dtype, loaded.variant), []).append(index)
    for indices in groups.values():
        first = results[indices[0]]
        for start in range(0, len(indices), size := stages.batch_size(first.pixels.shape, first.variant)):
            batch = indices[start : start + size]
            fetch = attempt(_launch, [results[index] for index in batch], stages)
            for row, index in enumerate(batch):
                results[index] = fetch if isinstance(fetch, CycaError) else functools.partial(fetch, row)
    return results


def _launch(batch: list[Loaded], stages: Processor) -> Callable[[int], np.ndarray]:
    images, variant, contexts = [one.pixels for one in batch], batch[0].variant, [one.context for one in batch]
    memory.require(WORKING_COPIES * sum(image.nbytes for image in images))
    if stages.device.type != "cuda":
        pixels = torch.from_numpy(np.stack(images) if len(images) > 1 else images[0][None])
        return stages.run(pixels, variant, contexts).cpu().numpy().__getitem__
    # Pinned buffers let both copies run while this thread goes on to the next batch.
    pinned = torch.empty(len(images), *images[0].shape, dtype=torch.from_numpy(images[0]).dtype, pin_memory=True)
    np.stack(images, out=pinned.numpy())
    result = stages.run(pinned, variant, contexts).to("cpu", non_blocking=True)
    arrived = torch.cuda.Event(blocking=True)
    arrived.record()

    def fetch(row: int) -> np.ndarray:
        arrived.synchronize()
        return result[row].numpy()

    return fetch


def _finish[Job](work: Sequence[tuple[Job, Any, Any]], stages: Processor) -> list[tuple[Job, Any]]:
    return [
        (job, fetch if isinstance(fetch, CycaError) else attempt(stages.finish, job, context, fetch()))
        for job, context, fetch in work
    ]
