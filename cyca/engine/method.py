"""What the loop asks of a method, and what it hands back."""

import copy
import math
from collections.abc import Iterable
from typing import ClassVar, Protocol

import torch
from pydantic import BaseModel
from torch import Tensor, nn
from torch.optim import Optimizer

from cyca.config.schema import Optimisation
from cyca.engine.muon import Muon
from cyca.errors import UsageError
from cyca.models.base import TaskModel

Batch = dict[str, Tensor]
Losses = dict[str, Tensor]
WARM_UP = 0.1


class Update(Protocol):
    def __call__(self, loss: Tensor, optimiser: Optimizer, gate: Tensor | None = None) -> None:
        """Step one optimiser's parameters down a loss, unless the boolean `gate` is false."""

    def mean(self, value: Tensor) -> Tensor:
        """The mean over all ranks, for anything that they must decide alike."""


class Draw(Protocol):
    def __call__(self, weights: Tensor, count: int) -> Tensor:
        """This rank's share of `count` positions, drawn in proportion to `weights`."""


class Method(nn.Module):
    """Networks, their optimisers, and a step. All that changes is a parameter or a buffer, so that it is saved."""

    Settings: ClassVar[type[BaseModel]]  # what --config may set, for a method that a recipe names
    optimisers: list[Optimizer]
    fetches_ahead = False  # on other threads, for which `fetch` must depend on its draws alone

    def __init__(self) -> None:
        super().__init__()
        self.ema: Ema | None = None

    def rate_at(self, progress: float) -> float:
        """The fraction of the learning rate to use: a short linear warm-up, then a cosine down to zero."""
        if progress < WARM_UP:
            return 0.1 + 0.9 * progress / WARM_UP
        return (1 + math.cos(math.pi * (progress - WARM_UP) / (1 - WARM_UP))) / 2

    def prepare(self, step: int, progress: float) -> None:
        """Work between steps that needs no gradients. It must come out the same on every rank."""

    def fetch(self, draw: Draw) -> Batch:
        """The next batch, with the same shapes each time."""
        raise NotImplementedError

    def step(self, batch: Batch, progress: Tensor, update: Update) -> Losses:
        """On a GPU this is recorded once and replayed, so it may not branch on a tensor's value."""
        raise NotImplementedError


def snapshot[Network: nn.Module](network: Network) -> Network:
    """A copy that does not train. Frozen weights are shared with the original."""
    frozen = {id(parameter): parameter for parameter in network.parameters() if not parameter.requires_grad}
    return copy.deepcopy(network, frozen).eval().requires_grad_(False)


class Ema[Network: nn.Module](nn.Module):
    """An exponential moving average of a network's weights. It forgets quickly at first."""

    count: Tensor

    def __init__(self, network: Network, decay: float) -> None:
        super().__init__()
        self.decay = decay
        self.network: Network = snapshot(network)
        pairs = zip(*(module.state_dict(keep_vars=True).values() for module in (self.network, network)), strict=True)
        self._pairs = [(ours, theirs) for ours, theirs in pairs if ours.is_floating_point() and ours is not theirs]
        self.register_buffer("count", torch.zeros((), device=self._pairs[0][0].device))

    def train(self, mode: bool = True) -> Ema:
        return self

    @torch.no_grad()
    def follow(self) -> None:
        ours, theirs = map(list, zip(*self._pairs, strict=True))
        self.count += 1
        gaps = torch._foreach_sub(theirs, ours)
        torch._foreach_mul_(gaps, (9 / (self.count + 8)).clamp(min=1 - self.decay))
        torch._foreach_add_(ours, gaps)


def adam(
    groups: Iterable[tuple[Iterable[nn.Parameter], float]],
    weight_decay: float = 0.0,
    beta1: float = 0.9,
    muon: float = 0.0,
    in_head: bool = False,
) -> Optimizer:
    """AdamW over groups of parameters, each with its learning rate, in the form that the loop can gate and record.

    With `muon`, the matrices of all groups but the first, a model's head, take Muon's steps. `in_head` is the reverse.
    """
    chosen = [([parameter for parameter in parameters if parameter.requires_grad], rate) for parameters, rate in groups]
    if not (chosen := [(parameters, rate) for parameters, rate in chosen if parameters]):
        raise UsageError("This recipe keeps the head, and all else is frozen. Raise trained_gmacs in --config.")
    device = chosen[0][0][0].device
    on_gpu = device.type == "cuda"
    listed = [
        {"params": parameters, "peak": rate, "lr": torch.tensor(rate, device=device) if on_gpu else rate}
        | {"orthogonal": muon * ((index == 0) == in_head)}
        for index, (parameters, rate) in enumerate(chosen)
    ]
    return (Muon if muon else torch.optim.AdamW)(
        listed, betas=(beta1, 0.999), weight_decay=weight_decay, fused=True, capturable=on_gpu
    )


def model_optimiser(model: TaskModel, settings: Optimisation, muon: float = 0.0) -> Optimizer:
    """A segmenter's decoder gains from Muon. Its pretrained encoder only pays for it."""
    groups = model_groups(model, settings.learning_rate, settings.encoder_share)
    return adam(groups, settings.weight_decay, muon=muon, in_head=model.is_dense)


def model_groups(model: TaskModel, rate: float, encoder_share: float) -> list[tuple[list[nn.Parameter], float]]:
    """The head at `rate`, and the encoder at a fraction of it."""
    head = list(model.head.parameters())
    known = set(map(id, head))
    return [(head, rate), ([p for p in model.parameters() if id(p) not in known], rate * encoder_share)]
