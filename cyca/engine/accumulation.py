"""Splitting a batch into micro-batches that fit a GPU's memory. Their gradients add up to the batch's."""

import logging
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.optim import Optimizer

from cyca.engine.method import Batch, Method
from cyca.runtime.devices import free_memory

log = logging.getLogger(__name__)
PEAK_OVER_SAVED = 1.5  # the backward pass and the allocator's gaps come on top of the saved activations
COPIES_OF_WEIGHTS = 3  # gradients, and Adam's two moments


def micro_batches(batch: Batch, parts: int, device: torch.device) -> Iterator[Batch]:
    """Scalars go with every part."""
    for index in range(parts):
        yield {name: (one.tensor_split(parts)[index] if one.ndim else one).to(device) for name, one in batch.items()}


def parts_that_fit(method: Method, batch: Batch, progress: Tensor) -> int:
    """The fewest equal parts. It is measured beforehand, since ranks cannot recover from running out in mid-step."""
    size = max(len(tensor) for tensor in batch.values() if tensor.ndim)
    least = 1
    try:
        saved = _saved_bytes(method, batch, least, progress)
    except ValueError, RuntimeError:  # batch norm after global pooling needs two images
        saved = _saved_bytes(method, batch, least := 2, progress)
    weights = sum(parameter.nbytes for parameter in method.parameters() if parameter.requires_grad)
    room = (free_memory(progress.device) - COPIES_OF_WEIGHTS * weights) / PEAK_OVER_SAVED
    # Part of what a step saves is copies of weights, which do not grow with the batch.
    each = (_saved_bytes(method, batch, 2 * least, progress) - saved) / least if size >= 2 * least else 0
    choices = [parts for parts in range(1, size // least + 1) if size % parts == 0] or [1]
    parts = next((parts for parts in choices if saved + each * (size // parts - least) <= room), choices[-1])
    if parts > 1:
        log.info("Each batch of %d goes through in %d parts, to fit the memory of %s.", size, parts, progress.device)
    return parts


class _NoUpdate:
    def __call__(self, loss: Tensor, optimiser: Optimizer, gate: Tensor | None = None) -> None:
        pass

    def mean(self, value: Tensor) -> Tensor:
        return value.detach()


def _saved_bytes(method: Method, batch: Batch, count: int, progress: Tensor) -> int:
    """What a step on `count` images keeps for its backward pass. That waits on the host, and the step has no effect."""
    sizes: list[int] = []
    seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet(one.untyped_storage() for one in method.parameters())

    def pack(tensor: Tensor) -> tuple[torch.device, Tensor]:
        if (storage := tensor.untyped_storage()) not in seen:
            seen.add(storage)
            sizes.append(storage.nbytes())
        return tensor.device, tensor.detach().cpu()

    buffers = [(buffer, buffer.clone()) for buffer in method.buffers()]
    few = {name: (tensor[:count] if tensor.ndim else tensor).to(progress.device) for name, tensor in batch.items()}
    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[1].to(packed[0])):
            method.step(few, progress, _NoUpdate())
    finally:
        for buffer, before in buffers:
            buffer.copy_(before)
    return sum(sizes)
