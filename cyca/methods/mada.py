"""M-ADA (Qiao et al., 2020): meta-learning on the source and on adversarial domains that are made as it goes."""

import logging
from typing import Any, Literal, Self

import torch
from pydantic import model_validator
from torch import Tensor, nn

from cyca.config.schema import Optimisation, Weight, setting
from cyca.data.dataset import as_unit
from cyca.engine.loaders import Loader
from cyca.engine.method import Batch, Draw, Ema, Losses, Method, Update, adam, model_groups
from cyca.methods.ascent import Ascent, ascend, fit_autoencoder
from cyca.models.base import TaskModel
from cyca.runtime.devices import mixed_precision
from cyca.runtime.progress import progress as progress_bar

log = logging.getLogger(__name__)
MOST_VALUES = 2**25  # in one made domain
MAKING_FRACTION = 0.3  # of a time budget, for making the domains
PASSES_PER_ASCENT_STEP, AUTOENCODER_STEPS_PER_SECOND = 4, 80  # in forward passes; on one core
_AUTOENCODER_SETTINGS = {"relaxation", "autoencoder_steps", "prior_weight"}
SMOOTH_ASCENT = {"ascent_cells": 8, "ascent_levels": 6, "clip": False}


class MadaSettings(Optimisation, Ascent, frozen=True):
    domains: int = setting(3, "K, the number of adversarial domains.", ge=1, le=20)
    domain_spacing: float = setting(0.08, "The fraction of the run between one domain and the next.", gt=0, le=0.5)
    domain_images: int = setting(3000, "The most images in one domain.", ge=1)
    meta_rate: Weight = setting(1e-4, "Eta, the size of the meta-train step.")
    second_order: bool = setting(True, "Whether the gradient flows through that step's own gradient.")
    meta_test: Literal["sum", "mean"] = setting("sum", "The paper's sum over the domains, or its code's mean.")
    smooth_ascent: bool = setting(False, "True presets `ascent_cells = 8`, `ascent_levels = 6` and `clip = false`.")

    @model_validator(mode="before")
    @classmethod
    def _with_smooth_ascent(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Whoever sets gamma means the paper's raw step, which is the only one that uses it."""
        return SMOOTH_ASCENT | values if values.get("smooth_ascent") and "gamma" not in values else values

    def unused(self) -> set[str]:
        return ({"gamma"} if self.ascent_levels else set()) | (set() if self.beta else _AUTOENCODER_SETTINGS)

    def within(self, seconds: float | None, forward_seconds: float) -> Self:
        if seconds is None:
            return self
        each = MAKING_FRACTION * seconds / self.domains / 2  # for the ascent, and for the auto-encoder
        images = each / (PASSES_PER_ASCENT_STEP * max(self.ascent_steps, 1) * forward_seconds)
        limits = {"domain_images": images, "autoencoder_steps": each * AUTOENCODER_STEPS_PER_SECOND}
        usual = {name: getattr(self, name) for name in limits if name not in self.model_fields_set}
        return self.model_copy(update={name: max(int(min(usual[name], limits[name])), 2) for name in usual})


class _TrainedPart(nn.Module):
    """`functional_call` runs a module's `forward` alone."""

    def __init__(self, model: TaskModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model.trained_forward(x)[1]


class Mada(Method):
    Settings = MadaSettings
    made: Tensor
    images: Tensor
    labels: Tensor

    def __init__(self, model: TaskModel, source: Loader, settings: MadaSettings) -> None:
        super().__init__()
        self.model, self.source, self.settings = model, source, settings
        self.ema = Ema(model, settings.average_decay)
        self.optimisers = [
            adam(model_groups(model, settings.learning_rate, settings.encoder_share), settings.weight_decay)
        ]
        x, y = self._originals(torch.arange(2) % len(source))
        self.count = max(min(settings.domain_images, len(source), MOST_VALUES // x[0].numel()), 1)
        self.register_buffer("made", torch.tensor(0))
        self.register_buffer("images", torch.zeros(settings.domains * self.count, *x.shape[1:], dtype=torch.half))
        self.register_buffer("labels", torch.zeros(settings.domains * self.count, *y.shape[1:], dtype=y.dtype))
        self.second_order = settings.second_order and self._has_second_derivatives(x, y)

    def _originals(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        x, y = (part.to(self.source.device) for part in self.source.take(positions, "clean"))
        return self.source.pixels(as_unit(x), y, self.source.training_view)

    def _has_second_derivatives(self, x: Tensor, y: Tensor) -> bool:
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        try:
            with mixed_precision(self.source.device, self.source.mixed):
                loss = self.model.eval().trained_forward(self.model.frozen_forward(x))[1].square().mean()
            gradients = torch.autograd.grad(loss, trained, create_graph=True, allow_unused=True)
            if parts := [gradient.square().sum() for gradient in gradients if gradient is not None]:
                torch.autograd.grad(torch.stack(parts).sum(), trained, allow_unused=True)
        except RuntimeError, NotImplementedError:
            log.info("An operator in this network has no second derivative, so the meta step is of first order.")
            return False
        return True

    def prepare(self, step: int, progress: float) -> None:
        made = int(self.made)
        if made < self.settings.domains and progress >= (made + 1) * self.settings.domain_spacing:
            self._make_domain(made)
            self.made += 1

    @torch.no_grad()
    def _make_domain(self, made: int) -> None:
        """It starts from the source and the earlier domains in equal parts, and leaves the newest of them."""
        settings, device, count, seed = self.settings, self.source.device, self.count, int(torch.randint(2**31, ()))
        chunks = [self._originals(part) for part in self.source.sample(count).split(self.source.chunk)]
        x, y = (torch.cat(parts).cpu() for parts in zip(*chunks, strict=True))
        newest = self.images[(made - 1) * count : made * count] if made else x
        autoencoder = (
            fit_autoencoder(newest, settings, seed, device) if settings.beta and settings.ascent_steps else None
        )
        earlier, places = torch.randperm(made * count)[: count * made // (made + 1)], torch.randperm(count)
        x[places[: len(earlier)]], y[places[: len(earlier)]] = self.images[earlier].float(), self.labels[earlier]
        self.model.eval()
        with progress_bar(f"Making domain {made + 1}", count) as advance, mixed_precision(device, self.source.mixed):
            for start in range(0, count, chunk := max(self.source.chunk // 4, 1)):
                part = slice(start, start + chunk)
                x[part] = ascend(
                    x[part].to(device), y[part].to(device), self.model, self.source.objective, settings, autoencoder
                )
                advance(start)
        self.model.train()
        self.images[made * count : (made + 1) * count], self.labels[made * count : (made + 1) * count] = x, y

    def fetch(self, draw: Draw) -> Batch:
        size = self.settings.batch_size
        x, y = self.source.take(draw(self.source.weights(self.settings.balance), size), "clean")
        chosen = draw(torch.ones(max(int(self.made), 1) * self.count), size)
        if not self.made:  # the source stands in, with no weight
            pixels, labels = self._originals(chosen)
            return {"x": x, "y": y, "x+": pixels.half(), "y+": labels, "made": self.made}
        return {"x": x, "y": y, "x+": self.images[chosen], "y+": self.labels[chosen], "made": self.made}

    def step(self, batch: Batch, progress: Tensor, update: Update) -> Losses:
        settings, objective, network = self.settings, self.source.objective, _TrainedPart(self.model)
        x, y = self.source.prepare(batch["x"], batch["y"], self.source.training_view)
        on_source = objective.loss(network(x), y, settings.smoothing, settings.balance)
        stepped = {}
        if settings.meta_rate:  # meta-train, eq. 8
            trained = {name: one for name, one in network.named_parameters() if one.requires_grad}
            with torch.autocast(x.device.type, enabled=False):
                gradients = torch.autograd.grad(
                    on_source,
                    list(trained.values()),
                    retain_graph=True,
                    create_graph=self.second_order,
                    allow_unused=True,
                )
            pairs = zip(trained.items(), gradients, strict=True)
            stepped = {
                name: one.sub(gradient, alpha=settings.meta_rate)
                for (name, one), gradient in pairs
                if gradient is not None
            }
        logits = torch.func.functional_call(network, stepped, self.model.frozen_forward(batch["x+"].float()))
        on_made = objective.loss(logits, batch["y+"], settings.smoothing, settings.balance)  # meta-test
        # Meta-update, eq. 9. One batch drawn evenly from k domains, times k, stands for the sum over them.
        weight = batch["made"] if settings.meta_test == "sum" else batch["made"].clamp(max=1)
        update((on_source + weight * on_made) / (1 if settings.meta_test == "sum" else 1 + weight), self.optimisers[0])
        return {"task": on_source, "meta-test": on_made}
