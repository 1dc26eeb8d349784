"""Recording a training step once as a CUDA graph. Small networks otherwise wait for their kernels to be launched."""

import logging
import os
import warnings
from collections.abc import Callable

import torch

from cyca.engine.method import Batch, Losses
from cyca.errors import CycaError, explain

log = logging.getLogger(__name__)
EAGER_STEPS = 3  # let cuDNN choose its kernels and the optimisers make their state before recording
SWITCH = "CYCA_CUDA_GRAPHS"
Step = Callable[[Batch], Losses]


class Graphed:
    """A failed recording leaves the RNG and the allocator unusable. So it is only tried on a step that never waits.

    It does not keep the step, whose owner keeps it. That cycle would leave the graph and its memory to the garbage
    collector, and a graph that is freed while another is being recorded ruins the recording.
    """

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()
        self.records, self.steps = os.environ.get(SWITCH) != "0", 0
        self.inputs: Batch = {}
        self.losses: Losses = {}
        self.replay: Callable[[], None] | None = None

    def __call__(self, step: Step, batch: Batch) -> Losses:
        if not self.records:
            return step(batch)
        self.steps += 1
        self.inputs = self.inputs or {name: torch.empty_like(one, device="cuda") for name, one in batch.items()}
        for name, tensor in batch.items():
            self.inputs[name].copy_(tensor if tensor.is_cuda else tensor.pin_memory(), non_blocking=True)
        if self.steps <= EAGER_STEPS:
            return self._rehearse(step)
        self.replay = self.replay or self._record(step)
        self.replay()
        return self.losses

    def _rehearse(self, step: Step) -> Losses:
        """On the stream that will record, as autograd ties each parameter to the stream that first used it."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream), warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn" if self.steps == EAGER_STEPS else "default")
            try:
                losses = step(self.inputs)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
        if any("called a synchronizing" in str(warning.message) for warning in caught):
            log.info("This network reads values on the host, so it runs without a CUDA graph, and more slowly.")
            self.records = False
        return losses

    def _record(self, step: Step) -> Callable[[], None]:
        try:
            return record(lambda: self.losses.update(step(self.inputs)), self.stream)
        except RuntimeError as error:
            raise CycaError(
                f"This step cannot be recorded as a CUDA graph ({explain(error)}). Run the same command with "
                f"{SWITCH}=0 in the environment."
            ) from None


def record(work: Callable[[], None], stream: torch.cuda.Stream) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    # The threads that read images make CUDA calls of their own meanwhile.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        work()
    return graph.replay
