"""The default way to adapt a classifier: ADDA's alignment on one tied encoder, with self-training.

Nothing here takes classes to be even, or even present. Wherever a method would assume so, it uses the shares that the
model itself predicts for the target.
"""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from cyca.config.schema import Positive, Share, Weight
from cyca.engine.loaders import Loader, View
from cyca.engine.method import Batch, Draw, Ema, Losses, Method, Update, adam, model_groups
from cyca.methods.adda import Alignment, DomainDiscriminator
from cyca.methods.head_fitting import fit_head
from cyca.methods.neighbours import cohesion, mutual_neighbours
from cyca.models.base import TaskModel

STEPS_PER_SURVEY = 100
SURVEYED = 2048


class SelfTrainingSettings(Alignment, frozen=True):
    balance: Share = 1.0
    alignment: Weight = 0.1
    discriminator_widths: tuple[Annotated[int, Field(ge=1, le=8192)], ...] = Field(
        default=(256, 256), min_length=1, max_length=8
    )
    discriminator_rate: Positive = 1e-3
    information: Weight = 0.3
    consistency: Weight = 1.0
    confidence: Share = 0.9
    source_first: Share = 0.1  # of the run: how long a model that fails under augmentation learns the source alone
    fitted_teacher: bool = False  # guess with a head that is fitted in closed form, and end with one

    def unused(self) -> set[str]:
        return {"source_first"} if self.fitted_teacher else set()


class SelfTraining(Method):
    Settings = SelfTrainingSettings
    waits: Tensor
    present: Tensor
    thresholds: Tensor
    floors: Tensor
    shares: Tensor
    teacher_weight: Tensor
    teacher_bias: Tensor

    def __init__(self, model: TaskModel, source: Loader, target: Loader, settings: SelfTrainingSettings) -> None:
        super().__init__()
        self.model, self.source, self.target, self.settings = model, source, target, settings
        features, logits, _ = source.read(model, torch.arange(1))
        self.adversary = DomainDiscriminator(features.shape[1], settings, source.device)
        self.average = Ema(model, settings.average_decay)
        groups = model_groups(model, settings.learning_rate, settings.encoder_share)
        self.optimisers = [adam(groups, settings.weight_decay), self.adversary.optimiser]
        self.register_buffer("waits", torch.tensor(False))
        for name in "present", "thresholds", "floors", "shares":
            self.register_buffer(name, torch.zeros_like(logits[0]))
        self.register_buffer("teacher_weight", features.new_zeros(logits.shape[1], features.shape[1]))
        self.register_buffer("teacher_bias", torch.zeros_like(logits[0]))

    def prepare(self, step: int, progress: float) -> None:
        self.source.turn_to(step)
        self.target.turn_to(step)
        if step == 0:
            self.waits.fill_(not self.settings.fitted_teacher and self._is_fragile())
        starts = bool(self.waits) and progress >= self.settings.source_first
        if starts:
            self.waits.fill_(False)
        if starts or step % STEPS_PER_SURVEY == 0:
            self._survey(first=starts or step == 0)

    def _is_fragile(self) -> bool:
        """A model trained without augmentation guesses badly, until the source's strong views have taught it."""
        sample = self.source.sample(512)
        views: tuple[View, View] = "clean", "strong"
        clean, strong = (self.source.read(self.model, sample, view) for view in views)
        return bool(
            (clean[1].argmax(1) == clean[2]).float().mean() - (strong[1].argmax(1) == strong[2]).float().mean() > 0.2
        )

    def _survey(self, first: bool) -> None:
        """Count the predicted classes.

        A class that began as a cluster of its own is taken to be present. It keeps a part of its share, and its
        threshold follows its confidence, or a surer neighbour would swallow it. One that began as the fringes of
        others is free to vanish.
        """
        assert self.average is not None
        features, logits, _ = self.target.read(self.average.network, self.target.sample(SURVEYED))
        features = features.nan_to_num()
        if self.settings.fitted_teacher:
            known, _, labels = self.source.read(self.average.network, self.source.sample(SURVEYED))
            weight, bias = fit_head(known.nan_to_num(), labels, features, len(self.shares))
            logits = F.linear(features, self.teacher_weight.copy_(weight), self.teacher_bias.copy_(bias))
        confidence, guesses = logits.nan_to_num().softmax(1).max(1)
        counted = guesses.bincount(minlength=len(self.shares)) / len(guesses)
        if first:
            clustered = cohesion(guesses, *mutual_neighbours(features, 10), len(self.shares))
            self.present.copy_(((clustered - 0.5) / 0.15).clamp(0, 1))
            self.floors.copy_(0.7 * counted * self.present)
        typical = guesses.bincount(confidence, len(counted)) / (counted * len(guesses)).clamp(min=1)
        self.thresholds.copy_(
            self.settings.confidence * torch.lerp(torch.ones_like(typical), typical / typical.max(), self.present)
        )
        shares = torch.maximum(counted, self.floors)
        self.shares.copy_(shares / shares.sum() + 1e-4)

    def fetch(self, draw: Draw) -> Batch:
        size = self.settings.batch_size
        xs, ys = self.source.take(draw(self.source.weights(self.settings.balance), size), "strong")
        chosen = draw(self.target.weights(0), size)
        return {
            "xs": xs,
            "ys": ys,
            "waits": self.waits,
            "weak": self.target.take(chosen, "weak")[0],
            "strong": self.target.take(chosen, "strong")[0],
        }

    def step(self, batch: Batch, progress: Tensor, update: Update) -> Losses:
        settings, ys, shares = self.settings, batch["ys"], self.shares
        views = [
            self.source.prepare(batch["xs"], ys, "strong")[0],
            self.target.prepare(batch["weak"], ys, "weak")[0],
            self.target.prepare(batch["strong"], ys, "strong")[0],
        ]
        features, logits = self.model.trained_forward(
            torch.cat(views)
        )  # one batch, so that batch norm sees both domains
        (source_features, target_features, _), (source, weak, strong) = features.chunk(3), logits.chunk(3)
        task = self.source.task.loss(source, ys, settings.smoothing)

        # FixMatch (Sohn et al., 2020): a confident answer for the weak view is the strong view's label.
        teacher = F.linear(target_features, self.teacher_weight, self.teacher_bias) if settings.fitted_teacher else weak
        confidence, guess = teacher.detach().float().softmax(1).max(1)
        consistency = (F.cross_entropy(strong, guess, reduction="none") * (confidence >= self.thresholds[guess])).mean()

        # Information maximisation (Liang et al., 2020): sure answers, with the batch held to the surveyed shares.
        probabilities = weak.softmax(1)
        mean = probabilities.mean(0)
        information = (
            -(probabilities * weak.log_softmax(1)).sum(1).mean() + (mean * ((mean + 1e-8) / shares).log()).sum()
        )

        # The source is weighted to the target's shares, or the discriminator would tell the domains apart by class.
        discriminator, accuracy = self.adversary.learn(
            source_features, target_features, update, len(shares) * shares[ys, None]
        )
        alignment = self.adversary.fool(source_features, target_features)

        early = (1 - 2 * progress).clamp(min=0) * (settings.alignment * alignment + settings.information * information)
        update(task + ~batch["waits"] * (settings.consistency * consistency + early), self.optimisers[0])
        return {
            "task": task,
            "consistency": consistency,
            "information": information,
            "alignment": alignment,
            "discriminator": discriminator,
            "discriminator accuracy": accuracy,
        }
