"""Adversarial discriminative domain adaptation (Tzeng et al., 2017), with its whole framework as settings."""

import copy
import itertools
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from cyca.config.schema import Fraction, Optimisation, Positive, Weight, setting
from cyca.engine.loaders import Loader
from cyca.engine.method import Batch, Draw, Ema, Losses, Method, Update, adam, model_groups
from cyca.models.base import TaskModel

POSITIONS = 512  # of a feature map, that the discriminator is shown
MOST_ENCODED = 100_000  # source images whose fixed features are kept in memory
FADE_IN = 5  # DANN's schedule, 2 / (1 + exp(-10 p)) - 1, is tanh(5 p)
Widths = Annotated[tuple[Annotated[int, Field(ge=1, le=8192)], ...], Field(min_length=1, max_length=8)]


class Alignment(Optimisation, frozen=True):
    alignment: Weight = setting(1.0, "The weight of the encoder's adversarial loss.")
    loss: Literal["inverted", "minimax", "confusion"] = setting("inverted", "The form of that loss.")
    discriminator_widths: Widths = setting((500, 500), "The discriminator's hidden layers.")
    discriminator_rate: Positive = setting(2e-4, "The discriminator's learning rate.")
    beta1: float = setting(0.5, "Adam's first decay in adversarial steps.", ge=0, lt=1)
    gate_window: int = setting(1, "The steps over which the discriminator's accuracy is averaged.", ge=1, le=10_000)


class Adversarial(Alignment, frozen=True):
    sharing: Literal["untied", "partly", "tied"] = setting("untied", "Whether both domains have the same encoder.")
    tied_layers: int = setting(1, "How many of the first layers with weights `partly` ties.", ge=1)
    reads: Literal["features", "logits"] = setting("features", "What the discriminator is shown.")
    train_head: bool = setting(False, "Whether an untied model's last layer is trained, as in the authors' code.")
    gate: Fraction = setting(0.0, "Alignment counts only while the discriminator's accuracy is this high.")
    average_decay: Fraction = 0.0
    smoothing: Fraction = 0.0
    balance: Fraction = 0.0

    @property
    def trains_on_source(self) -> bool:
        return self.sharing == "tied"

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
        """One step on L_adv_D (eq. 2), halved. Returns it and the recent accuracy."""
        on_source, on_target = self(torch.cat([source.detach(), target.detach()])).split([len(source), len(target)])
        loss = ((weights * F.softplus(-on_source)).mean() + F.softplus(on_target).mean()) / 2
        update(loss, self.optimiser)
        accuracy = update.mean(((on_source > 0).float().mean() + (on_target <= 0).float().mean()) / 2)
        self.recent.copy_(torch.cat([self.recent[1:], accuracy[None]]))
        return loss, self.recent.mean()

    def fool(self, source: Tensor, target: Tensor) -> Tensor:
        """The encoder's loss L_adv_M."""
        on_target = self(target)
        if self.settings.loss == "inverted":  # eq. 7
            return F.softplus(-on_target).mean()
        on_source = self(source)
        if self.settings.loss == "minimax":  # eq. 6
            return -(F.softplus(-on_source).mean() + F.softplus(on_target).mean()) / 2
        first, second = ((F.softplus(logit) + F.softplus(-logit)).mean() for logit in (on_source, on_target))
        return (first + second) / 4  # domain confusion, eq. 8


class Adda(Method):
    """With the default settings, this is the second and third line of eq. 9."""

    Settings = Adversarial

    def __init__(self, model: TaskModel, source: Loader, target: Loader, settings: Adversarial) -> None:
        super().__init__()
        self.model, self.source, self.target, self.settings = model, source, target, settings
        self.fetches_ahead = source.keeps_gpu_waiting or target.keeps_gpu_waiting
        self.view = source.training_view
        features, logits, _ = source.read(model, torch.arange(1))
        self.discriminator = DomainDiscriminator(self._shown(features, logits).shape[1], settings, source.device)
        self.source_model = model if settings.sharing == "tied" else self._untie()
        if settings.sharing != "tied" and not settings.train_head:
            model.head.requires_grad_(False)
        groups = model_groups(model, settings.learning_rate, settings.encoder_share)
        self.optimisers = [adam(groups, settings.weight_decay, settings.beta1), self.discriminator.optimiser]
        self.ema = Ema(model, settings.average_decay) if settings.average_decay else None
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
        whole = len(self.source) == len(self.source.images) <= MOST_ENCODED and not self.source.crops
        if self._fixed is None and self.settings.sharing == "untied" and whole:
            passes = self.source.passes(self.source_model, torch.arange(len(self.source)))
            self._fixed = torch.cat(
                [
                    self._shown(features, logits).bfloat16() if self.source.mixed else self._shown(features, logits)
                    for features, logits, _ in passes
                ]
            ).cpu()

    def fetch(self, draw: Draw) -> Batch:
        size, balance = self.settings.batch_size, 0 if self.source.objective.balances else self.settings.balance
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
            if settings.sharing != "untied":  # shared layers must go on doing the source's task: L_cls, eq. 1
                losses["task"] = self.source.objective.loss(logits, ys, settings.smoothing, settings.balance)
        losses["discriminator"], accuracy = self.discriminator.learn(source, target, update)
        losses["alignment"] = self.discriminator.fool(source, target)
        # With shared layers, alignment fades in as in DANN, while the discriminator finds its feet.
        weight = settings.alignment * (torch.tanh(FADE_IN * progress) if settings.sharing == "tied" else 1)
        update(losses.get("task", 0) + weight * losses["alignment"], self.optimisers[0], accuracy >= settings.gate)
        return losses | {"discriminator accuracy": accuracy}
