"""Running one step of a method: mixed precision, accumulating and averaging gradients, and gates."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from cyca.engine.accumulation import micro_batches, parts_that_fit
from cyca.engine.cuda_graphs import Graphed
from cyca.engine.method import Batch, Losses, Method
from cyca.runtime.devices import mixed_precision, mixed_type
from cyca.runtime.distributed import Ranks

FIRST_SCALE = 2.0**14  # of float16 losses: large enough that small gradients survive, and an overflow only halves it
STEPS_PER_DOUBLING = 1000


class Stepper:
    """It is also the `update` that the method's step is given."""

    def __init__(self, method: Method, ranks: Ranks, mixed: bool) -> None:
        self.method, self.ranks, self.device, self.mixed = method, ranks, ranks.device, mixed
        self._progress = torch.zeros((), device=self.device)
        self._graphed = Graphed() if self.device.type == "cuda" and ranks.count == 1 else None
        self._part, self._parts = 0, int(self.device.type == "cpu")  # on a GPU, the first batch shows how many
        scaled = mixed and mixed_type(self.device) == torch.float16
        self._scales = {one: self._progress + FIRST_SCALE for one in method.optimisers if scaled}

    def __call__(self, loss: Tensor, optimiser: Optimizer, gate: Tensor | None = None) -> None:
        parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]
        scale = self._scales.get(optimiser)
        with torch.autocast(self.device.type, enabled=False):
            if self._part == 0:
                optimiser.zero_grad()
            part = loss if self._parts == 1 else loss / self._parts
            (part if scale is None else part * scale).backward(inputs=parameters)
            if self._part < self._parts - 1:
                return
            gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
            self.ranks.average(gradients)
            sound = self.mean(loss).isfinite()
            if scale is not None or self._parts > 1:  # the last loss alone does not vouch for the gradients
                sound = sound & torch.nn.utils.get_total_norm(gradients, torch.inf).isfinite()
            # Fused optimisers unscale, and skip a step on this flag, without the host having to look at it.
            optimiser.found_inf = (~(sound if gate is None else sound & gate)).float()  # type: ignore[attr-defined]
            optimiser.grad_scale = scale  # type: ignore[attr-defined]
            optimiser.step()
            if scale is not None:
                scale.mul_(torch.where(sound, 2 ** (1 / STEPS_PER_DOUBLING), 0.5))

    def mean(self, value: Tensor) -> Tensor:
        value = value.detach()
        if self.ranks.count > 1:
            self.ranks.average([value := value.clone()])
        return value

    def step(self, batch: Batch, progress: float) -> Losses:
        self._progress.fill_(progress)
        if not self._parts:
            with mixed_precision(self.device, self.mixed):
                self._parts = max(self.ranks.gather(parts_that_fit(self.method, batch, self._progress)))
        return self._graphed(self._run, batch) if self._graphed else self._run(batch)

    def _run(self, batch: Batch) -> Losses:
        found = []
        for self._part, part in enumerate(micro_batches(batch, self._parts, self.device)):  # noqa: B020
            with mixed_precision(self.device, self.mixed):
                losses = self.method.step(part, self._progress, self)
            found.append({name: self.mean(value).float() for name, value in losses.items()})
        if self.method.ema is not None:
            self.method.ema.follow()
        return {name: torch.stack([one[name] for one in found]).mean() for name in losses} if found[1:] else found[0]
