"""Running one step of a method: mixed precision, gradient averaging, gates, and CUDA graphs."""

import logging

import torch
from torch import Tensor
from torch.optim import Optimizer

from cyca.devices import mixed_precision
from cyca.errors import explain
from cyca.ranks import Ranks
from cyca.training.method import Batch, Losses, Method

log = logging.getLogger(__name__)
EAGER_STEPS = 3  # let cuDNN choose its kernels and the optimisers make their state before recording


class Stepper:
    def __init__(self, method: Method, ranks: Ranks, mixed: bool) -> None:
        self.method, self.ranks, self.device, self.mixed = method, ranks, ranks.device, mixed
        self._progress = torch.zeros((), device=self.device)
        self._records = self.device.type == "cuda" and ranks.count == 1
        self._stream = torch.cuda.Stream() if self._records else None
        self._graph: tuple[torch.cuda.CUDAGraph, Batch, Losses] | None = None
        self._steps = 0

    def __call__(self, loss: Tensor, optimiser: Optimizer, gate: Tensor | None = None) -> None:
        parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]
        with torch.autocast(self.device.type, enabled=False):
            optimiser.zero_grad()
            loss.backward(inputs=parameters)
            self.ranks.average(parameter.grad for parameter in parameters if parameter.grad is not None)
            # Fused optimisers skip a step on this flag, without the host having to look at it.
            sound = self.mean(loss).isfinite()
            optimiser.found_inf = (~(sound if gate is None else sound & gate)).float()  # type: ignore[attr-defined]
            optimiser.step()

    def mean(self, value: Tensor) -> Tensor:
        value = value.detach()
        if self.ranks.count > 1:
            self.ranks.average([value := value.clone()])
        return value

    def step(self, batch: Batch, progress: float) -> Losses:
        self._progress.fill_(progress)
        self._steps += 1
        if self._graph is None:
            batch = {name: tensor.to(self.device) for name, tensor in batch.items()}
            if not self._records:
                return self._run(batch)
            if self._steps <= EAGER_STEPS or not self._record(batch):
                return self._run_aside(batch)
        assert self._graph is not None
        graph, inputs, losses = self._graph
        for name, tensor in batch.items():
            inputs[name].copy_(tensor if tensor.is_cuda else tensor.pin_memory(), non_blocking=True)
        graph.replay()
        return losses

    def _run(self, batch: Batch) -> Losses:
        with mixed_precision(self.device, self.mixed):
            losses = self.method.step(batch, self._progress, self)
        if self.method.average is not None:
            self.method.average.follow()
        return {name: self.mean(value).float() for name, value in losses.items()}

    def _run_aside(self, batch: Batch) -> Losses:
        """On the stream that will record, as autograd ties each parameter to the stream that first used it."""
        assert self._stream is not None
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            losses = self._run(batch)
        torch.cuda.synchronize()
        return losses

    def _record(self, batch: Batch) -> bool:
        graph, inputs = torch.cuda.CUDAGraph(), {name: tensor.clone() for name, tensor in batch.items()}
        try:
            with torch.cuda.graph(graph, stream=self._stream):
                self._graph = graph, inputs, self._run(inputs)
        except RuntimeError as error:  # some backbones read values on the host
            log.info("This network cannot be recorded as a CUDA graph, so steps are slower: %s", explain(error))
            self._records, self._graph = False, None
        return self._records
