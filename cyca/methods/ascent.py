"""Adversarial domain samples (Qiao et al., 2020): gradient ascent on L_task - alpha L_const + beta L_relax (eq. 2)."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from cyca.config.schema import Settings, Steps, Weight, setting
from cyca.engine.loop import Budget, LoopSpec, train
from cyca.engine.method import Batch, Draw, Losses, Method, Update, adam
from cyca.engine.objective import Objective
from cyca.io.pixels import resize_image
from cyca.methods.adda import Alignment, DomainDiscriminator
from cyca.models.autoencoders import AutoEncoder
from cyca.models.base import TaskModel
from cyca.models.decoder import pooled, resized
from cyca.runtime.distributed import Ranks

# The released code takes means over a batch of 32 digits. Its step for one image is kept, whatever the batch or size.
PAPER_BATCH, PAPER_VALUES = 32, 3 * 32 * 32
MOST_DEVIATIONS = 3  # for one pixel's part in a step of a set size
AUTOENCODER_RATE, DENSE_BATCH, CONVOLUTIONAL_BATCH = 2e-3, 64, 4


class Ascent(Settings, frozen=True):
    ascent_steps: int = setting(10, "The steps of gradient ascent for each sample.", ge=0, le=1000)
    alpha: Weight = setting(1.0, "The weight of L_const, which keeps a sample's features near its source's.")
    beta: Weight = setting(2000.0, "The weight of L_relax, which pushes it out of the auto-encoder's domain.")
    gamma: Weight = setting(5.0, "The paper's step size. Setting it turns `smooth_ascent` off.")
    ascent_levels: Weight = setting(0.0, "If set, each step is this many levels of 255 in size, whatever `gamma`.")
    ascent_cells: int = setting(0, "If set, the gradient is averaged over so many cells a side.", ge=0, le=4096)
    relaxation: Literal["paper", "code"] = setting("paper", "Whether L_relax is the paper's or its released code's.")
    clip: bool = setting(True, "Whether samples stay in the range of images.")
    autoencoder_steps: Steps = setting(300, "The steps for each new auto-encoder.", le=10**7)
    prior_weight: Weight = setting(1.0, "The weight of the auto-encoder's divergence from its prior.")


def ascend(
    x: Tensor,
    labels: Tensor,
    model: TaskModel,
    objective: Objective,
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
            constraint = (features - start[0]).float().square().flatten(1).mean(1)  # L_const, eq. 4
            task = objective.each_loss(logits, labels)  # L_task, eq. 3
            loss = (task - settings.alpha * constraint).sum() * math.sqrt(seen[0].numel() / PAPER_VALUES)
            if rebuilt is not None:
                gap = rebuilt - (seen if settings.relaxation == "paper" else start[1])
                loss = loss + settings.beta / PAPER_VALUES * gap.square().sum()  # L_relax, eq. 7
            (gradient,) = torch.autograd.grad(loss, x)
        # A fixed model's full gradient spells out the label, and the next model would read it.
        if settings.ascent_cells:
            gradient = resized(pooled(gradient, [settings.ascent_cells] * 2), x.shape[2:])
        if settings.ascent_levels:  # a step of a set size, however sure the model is
            gradient = gradient / gradient.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-30)
            size_now = gradient.square().mean((1, 2, 3), keepdim=True).sqrt().clamp(min=1e-6)
            step = (gradient / size_now).clamp(-MOST_DEVIATIONS, MOST_DEVIATIONS) * (settings.ascent_levels / 255)
        else:
            step = gradient * (settings.gamma / PAPER_BATCH * x.numel() / seen.numel())
        x = x.detach() + step.nan_to_num(0, 0, 0)  # eq. 5
        x = x.clamp(0, 1) if settings.clip else x
    return x


class _Wasserstein(Method):
    """Eq. 6 (Tolstikhin et al., 2018): reconstruction, and a discriminator that holds codes to a normal prior."""

    def __init__(self, images: Tensor, settings: Ascent, device: torch.device) -> None:
        super().__init__()
        self.images, self.settings = images, settings
        self.network = AutoEncoder(images.shape[1], (images.shape[2], images.shape[3])).to(device)
        settings_of_prior = Alignment(discriminator_widths=(128,), discriminator_rate=1e-3, beta1=0.9)
        self.discriminator = DomainDiscriminator(self.network.code, settings_of_prior, device)
        self.optimisers = [adam([(self.network.parameters(), AUTOENCODER_RATE)]), self.discriminator.optimiser]

    def fetch(self, draw: Draw) -> Batch:
        size = DENSE_BATCH if self.network.dense else CONVOLUTIONAL_BATCH
        return {"x": self.images[draw(torch.ones(len(self.images)), size)]}

    def step(self, batch: Batch, progress: Tensor, update: Update) -> Losses:
        x = batch["x"].float()
        rebuilt, code = self.network(x)
        prior = torch.randn_like(code)
        discriminator, _ = self.discriminator.learn(prior, code, update)
        reconstruction = (rebuilt - x.clamp(0, 1)).square().mean() * PAPER_VALUES
        divergence = self.discriminator.fool(prior, code)
        update(reconstruction + self.settings.prior_weight * divergence, self.optimisers[0])
        return {"reconstruction": reconstruction, "divergence": divergence, "critic": discriminator}


def fit_autoencoder(images: Tensor, settings: Ascent, seed: int, device: torch.device) -> AutoEncoder:
    """A fresh one for these images, which are in 0..1."""
    torch.manual_seed(seed)
    method = _Wasserstein(images, settings, device)
    with torch.enable_grad():
        train(method, LoopSpec("auto-encoder", Budget(settings.autoencoder_steps), seed, Ranks(device)))
    return method.network.eval().requires_grad_(False)
