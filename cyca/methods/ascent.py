"""Adversarial domain samples (Qiao et al., 2020): gradient ascent on L_task - alpha L_const + beta L_relax."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from pydantic import BaseModel, Field
from torch import Tensor

from cyca.config.schema import Weight
from cyca.engine.loop import Budget, LoopSpec, train
from cyca.engine.method import Batch, Draw, Losses, Method, Update, adam
from cyca.io.pixels import resize_image
from cyca.methods.adda import Alignment, DomainDiscriminator
from cyca.models.autoencoders import AutoEncoder
from cyca.models.base import TaskModel
from cyca.models.decoder import pooled, resized
from cyca.runtime.distributed import Ranks
from cyca.tasks.base import Task

# The released code takes means over a batch of 32 digits. Its step for one image is kept, whatever the batch or size.
PAPER_BATCH, PAPER_VALUES = 32, 3 * 32 * 32


class Ascent(BaseModel, frozen=True, extra="forbid"):
    ascent_steps: int = Field(default=10, ge=0, le=1000)
    alpha: Weight = 1.0
    beta: Weight = 2000.0
    gamma: Weight = 5.0
    ascent_levels: Weight = 0.0  # if set, each step is this many levels of 255 in size, and gamma is not used
    ascent_cells: int = Field(default=0, ge=0, le=4096)  # if set, steps are smooth: they vary over so many cells a side
    relaxation: Literal["paper", "code"] = "paper"
    clip: bool = True
    autoencoder_steps: int = Field(default=300, ge=1, le=10**7)
    prior_weight: Weight = 1.0


def ascend(
    x: Tensor,
    labels: Tensor,
    model: TaskModel,
    task: Task,
    settings: Ascent,
    autoencoder: Callable[[Tensor], tuple[Tensor, Tensor]] | None = None,
) -> Tensor:
    """Images in 0..1, made harder for a model in eval mode. Each climbs by itself."""
    preprocessing = model.preprocessing
    start: Any = None  # the features and the reconstruction before the first step
    size = x.shape[2:] if model.takes_crops else preprocessing.size
    for _ in range(settings.ascent_steps):
        with torch.enable_grad():
            seen = resize_image(x := x.detach().requires_grad_(), preprocessing.channels, size)
            features, logits = model.read(seen)
            rebuilt = None if autoencoder is None or not settings.beta else autoencoder(seen)[0]
            start = start or (features.detach(), None if rebuilt is None else rebuilt.detach())
            constraint = (features - start[0]).float().square().flatten(1).mean(1)
            objective = (task.each_loss(logits, labels) - settings.alpha * constraint).sum()
            objective = objective * math.sqrt(seen[0].numel() / PAPER_VALUES)
            if rebuilt is not None:
                gap = rebuilt - (seen if settings.relaxation == "paper" else start[1])
                objective = objective + settings.beta / PAPER_VALUES * gap.square().sum()
            (slope,) = torch.autograd.grad(objective, x)
        # A fixed model's full gradient spells out the label, and the next model would read it.
        if settings.ascent_cells:
            slope = resized(pooled(slope, [settings.ascent_cells] * 2), x.shape[2:])
        if settings.ascent_levels:  # a step of a set size, however sure the model is
            slope = slope / slope.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-30)
            size_now = slope.square().mean((1, 2, 3), keepdim=True).sqrt().clamp(min=1e-6)
            step = (slope / size_now).clamp(-3, 3) * (settings.ascent_levels / 255)
        else:
            step = slope * (settings.gamma / PAPER_BATCH * x.numel() / seen.numel())
        x = x.detach() + step.nan_to_num(0, 0, 0)
        x = x.clamp(0, 1) if settings.clip else x
    return x


class _Wasserstein(Method):
    """Tolstikhin et al., 2018: reconstruction, and a discriminator that holds the codes to a normal prior."""

    def __init__(self, images: Tensor, settings: Ascent, device: torch.device) -> None:
        super().__init__()
        self.images, self.settings = images, settings
        self.network = AutoEncoder(images.shape[1], (images.shape[2], images.shape[3])).to(device)
        critic = Alignment(discriminator_widths=(128,), discriminator_rate=1e-3, beta1=0.9)
        self.adversary = DomainDiscriminator(self.network.code, critic, device)
        self.optimisers = [adam([(self.network.parameters(), 2e-3)]), self.adversary.optimiser]

    def fetch(self, draw: Draw) -> Batch:
        return {"x": self.images[draw(torch.ones(len(self.images)), 64 if self.network.dense else 4)]}

    def step(self, batch: Batch, progress: Tensor, update: Update) -> Losses:
        x = batch["x"].float()
        rebuilt, code = self.network(x)
        prior = torch.randn_like(code)
        critic, _ = self.adversary.learn(prior, code, update)
        reconstruction = (rebuilt - x.clamp(0, 1)).square().mean() * PAPER_VALUES
        divergence = self.adversary.fool(prior, code)
        update(reconstruction + self.settings.prior_weight * divergence, self.optimisers[0])
        return {"reconstruction": reconstruction, "divergence": divergence, "critic": critic}


def fit_autoencoder(images: Tensor, settings: Ascent, seed: int, device: torch.device) -> AutoEncoder:
    """A fresh one for these images, which are in 0..1."""
    torch.manual_seed(seed)
    method = _Wasserstein(images, settings, device)
    with torch.enable_grad():
        train(method, LoopSpec("auto-encoder", Budget(settings.autoencoder_steps), seed, Ranks(device)))
    return method.network.eval().requires_grad_(False)
