"""Adversarial discriminative domain adaptation (Tzeng et al., 2017), with its whole framework as settings."""

import copy
import itertools
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from cyca.config.schema import Optimisation, Positive, Share, Weight
from cyca.engine.loaders import Loader
from cyca.engine.method import Batch, Draw, Ema, Losses, Method, Update, adam, model_groups
from cyca.models.base import TaskModel

POSITIONS = 512


class Alignment(Optimisation, frozen=True):
    alignment: Weight = 1.0
    loss: Literal["inverted", "minimax", "confusion"] = "inverted"
    discriminator_widths: tuple[Annotated[int, Field(ge=1, le=8192)], ...] = Field(
        default=(500, 500), min_length=1, max_length=8
    )
    discriminator_rate: Positive = 2e-4
    beta1: Annotated[float, Field(ge=0, lt=1)] = 0.5
    gate_window: int = Field(default=1, ge=1, le=10_000)


class Adversarial(Alignment, frozen=True):
    sharing: Literal["untied", "partly", "tied"] = "untied"
    tied_layers: int = Field(default=1, ge=1)
    reads: Literal["features", "logits"] = "features"
    train_head: bool = False
    gate: Share = 0.0
    average_decay: Share = 0.0
    smoothing: Share = 0.0
    balance: Share = 0.0

    def unused(self) -> set[str]:
        by_sharing = {"untied": {"tied_layers", "smoothing"}, "partly": set(), "tied": {"tied_layers", "train_head"}}
        return by_sharing[self.sharing]


class DomainDiscriminator(nn.Module):
    """The domain discriminator and its two losses. It reads each position of a map by itself."""

    recent: Tensor

    def __init__(self, width: int, settings: Alignment, device: torch.device) -> None:
        super().__init__()
        self.settings = settings
        widths = [width, *settings.discriminator_widths]
        layers = [module for pair in itertools.pairwise(widths) for module in (nn.Linear(*pair), nn.ReLU())]
        self.network = nn.Sequential(*layers, nn.Linear(widths[-1], 1))
        self.register_buffer("recent", torch.full([settings.gate_window], 0.5))
        self.to(device)
        self.optimiser = adam([(self.parameters(), settings.discriminator_rate)], beta1=settings.beta1)

    def forward(self, x: Tensor) -> Tensor:
        """[N, positions]: the logit of coming from the source."""
        return self.network(x.movedim(1, -1)).float().reshape(len(x), -1)

    @staticmethod
    def some_of(x: Tensor) -> Tensor:
        """A random sample of a map's positions, which is as good as all of them and far less work."""
        if x.ndim < 4:
            return x
        return x.flatten(2)[:, :, torch.randint(x.shape[2] * x.shape[3], [POSITIONS], device=x.device)]

    def learn(
        self, source: Tensor, target: Tensor, update: Update, weights: Tensor | float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """One step on L_D = -log D(source) - log(1 - D(target)), halved. Returns it and the recent accuracy."""
        on_source, on_target = self(torch.cat([source.detach(), target.detach()])).split([len(source), len(target)])
        loss = ((weights * F.softplus(-on_source)).mean() + F.softplus(on_target).mean()) / 2
        update(loss, self.optimiser)
        accuracy = update.mean(((on_source > 0).float().mean() + (on_target <= 0).float().mean()) / 2)
        self.recent.copy_(torch.cat([self.recent[1:], accuracy[None]]))
        return loss, self.recent.mean()

    def fool(self, source: Tensor, target: Tensor) -> Tensor:
        """The encoder's loss L_M."""
        on_target = self(target)
        if self.settings.loss == "inverted":
            return F.softplus(-on_target).mean()
        on_source = self(source)
        if self.settings.loss == "minimax":
            return -(F.softplus(-on_source).mean() + F.softplus(on_target).mean()) / 2
        return sum((F.softplus(logit) + F.softplus(-logit)).mean() for logit in (on_source, on_target)) / 4  # type: ignore[return-value]


class Adda(Method):
    Settings = Adversarial

    def __init__(self, model: TaskModel, source: Loader, target: Loader, settings: Adversarial) -> None:
        super().__init__()
        self.model, self.source, self.target, self.settings = model, source, target, settings
        self.view = source.training_view
        features, logits, _ = source.read(model, torch.arange(1))
        self.adversary = DomainDiscriminator(self._shown(features, logits).shape[1], settings, source.device)
        self.source_model = model if settings.sharing == "tied" else self._untie()
        if settings.sharing != "tied" and not settings.train_head:
            model.head.requires_grad_(False)
        groups = model_groups(model, settings.learning_rate, settings.encoder_share)
        self.optimisers = [adam(groups, settings.weight_decay, settings.beta1), self.adversary.optimiser]
        self.average = Ema(model, settings.average_decay) if settings.average_decay else None
        self._fixed: Tensor | None = None

    def _untie(self) -> TaskModel:
        """The source's copy. It shares the frozen weights and the tied layers, and the rest never moves."""
        layers = [
            own
            for module in self.model.modules()
            if (own := [p for p in module.parameters(recurse=False) if p.requires_grad])
        ]
        tied = layers[: self.settings.tied_layers] if self.settings.sharing == "partly" else []
        shared = {id(p): p for p in itertools.chain(*tied, (p for p in self.model.parameters() if not p.requires_grad))}
        twin = copy.deepcopy(self.model, dict(shared))
        for parameter in twin.parameters():
            if id(parameter) not in shared:
                parameter.requires_grad_(False)
        return twin

    def train(self, mode: bool = True) -> Adda:
        super().train(mode)
        if self.source_model is not self.model:
            self.source_model.eval()
            # The source's side has no dropout, and the discriminator would tell the domains apart by that alone.
            for module in self.model.modules():
                if isinstance(module, nn.Dropout | nn.Dropout2d):
                    module.eval()
        return self

    def rate_at(self, progress: float) -> float:
        return super().rate_at(progress) if self.settings.sharing == "tied" else 1.0

    def _shown(self, features: Tensor, logits: Tensor) -> Tensor:
        return DomainDiscriminator.some_of(features if self.settings.reads == "features" else logits)

    def prepare(self, step: int, progress: float) -> None:
        self.source.turn_to(step)
        self.target.turn_to(step)
        # An untied source encoder never changes, so its output is worked out once.
        whole = len(self.source) == len(self.source.images) <= 100_000 and not self.source.of_scenes
        if self._fixed is None and self.settings.sharing == "untied" and whole:
            passes = self.source.passes(self.source_model, torch.arange(len(self.source)))
            self._fixed = torch.cat(
                [
                    self._shown(features, logits).bfloat16() if self.source.mixed else self._shown(features, logits)
                    for features, logits, _ in passes
                ]
            ).cpu()

    def fetch(self, draw: Draw) -> Batch:
        size, balance = self.settings.batch_size, 0 if self.source.of_scenes else self.settings.balance
        chosen, others = draw(self.source.weights(balance), size), draw(self.target.weights(0), size)
        xt, yt = self.target.take(others, self.view)
        if self._fixed is not None:
            return {"xt": xt, "yt": yt, "shown": self._fixed[chosen]}
        xs, ys = self.source.take(chosen, self.view)
        return {"xt": xt, "yt": yt, "xs": xs, "ys": ys}

    def step(self, batch: Batch, progress: Tensor, update: Update) -> Losses:
        settings, losses = self.settings, {}
        xt, _ = self.target.prepare(batch["xt"], batch["yt"], self.view)
        if "shown" in batch:
            source, target = batch["shown"].float(), self._shown(*self.model.trained_forward(xt))
        else:
            xs, ys = self.source.prepare(batch["xs"], batch["ys"], self.view)
            if settings.sharing == "tied":
                features, logits = self.model.trained_forward(torch.cat([xs, xt]))
                (source, target), logits = self._shown(features, logits).chunk(2), logits[: len(xs)]
            else:
                features, logits = self.source_model.trained_forward(xs)
                source, target = self._shown(features, logits), self._shown(*self.model.trained_forward(xt))
            if settings.sharing != "untied":  # shared layers must go on doing the source's task
                losses["task"] = self.source.task.loss(logits, ys, settings.smoothing, settings.balance)
        losses["discriminator"], accuracy = self.adversary.learn(source, target, update)
        losses["alignment"] = self.adversary.fool(source, target)
        # With shared layers, alignment fades in as in DANN, while the discriminator finds its feet.
        weight = settings.alignment * (torch.tanh(5 * progress) if settings.sharing == "tied" else 1)
        update(losses.get("task", 0) + weight * losses["alignment"], self.optimisers[0], accuracy >= settings.gate)
        return losses | {"discriminator accuracy": accuracy}
