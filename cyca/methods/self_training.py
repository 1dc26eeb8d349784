"""The default way to adapt a classifier: ADDA's alignment on one tied encoder, with self-training.

Nothing here takes classes to be even, or even present. Wherever a method would assume so, it uses the shares that the
model itself predicts for the target.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from cyca.methods.adda import Adversary
from cyca.methods.head_fitting import fit_head
from cyca.nets.models import TaskModel
from cyca.training.config import SelfTraining as Settings
from cyca.training.feeds import Feed
from cyca.training.method import Average, Batch, Draw, Losses, Method, Update, adam, model_groups

STEPS_PER_SURVEY = 100
SURVEYED = 3072


class SelfTraining(Method):
    shares: Tensor
    teacher_weight: Tensor
    teacher_bias: Tensor

    def __init__(self, model: TaskModel, source: Feed, target: Feed, settings: Settings) -> None:
        super().__init__()
        self.model, self.source, self.target, self.settings = model, source, target, settings
        features, logits, _ = source.read(model, torch.arange(1))
        self.adversary = Adversary(features.shape[1], settings, source.device)
        self.average = Average(model, settings.average_decay)
        groups = model_groups(model, settings.learning_rate, settings.encoder_share)
        self.optimisers = [adam(groups, settings.weight_decay), self.adversary.optimiser]
        self.register_buffer("shares", torch.zeros_like(logits[0]))
        self.register_buffer("teacher_weight", features.new_zeros(logits.shape[1], features.shape[1]))
        self.register_buffer("teacher_bias", torch.zeros_like(logits[0]))

    def prepare(self, step: int, progress: float) -> None:
        self.source.turn_to(step)
        self.target.turn_to(step)
        if step % STEPS_PER_SURVEY:
            return
        features, logits, _ = self.target.read(self.model, self.target.sample(SURVEYED))
        if self.settings.fitted_teacher and features.isfinite().all():
            known, _, labels = self.source.read(self.model, self.source.sample(SURVEYED))
            weight, bias = fit_head(known, labels, features, len(self.shares))
            logits = F.linear(features, self.teacher_weight.copy_(weight), self.teacher_bias.copy_(bias))
        self.shares.copy_(logits.argmax(1).bincount(minlength=len(self.shares)) / len(logits) + 1e-4)

    def fetch(self, draw: Draw) -> Batch:
        size = self.settings.batch_size
        xs, ys = self.source.take(draw(self.source.weights(1), size), "strong")
        chosen = draw(self.target.weights(0), size)
        return {
            "xs": xs,
            "ys": ys,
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
        features, logits = self.model.late(torch.cat(views))  # one batch, so that batch norm sees both domains
        (source_features, target_features, _), (source, weak, strong) = features.chunk(3), logits.chunk(3)
        task = self.source.task.loss(source, ys, settings.smoothing)

        # FixMatch (Sohn et al., 2020): a confident answer for the weak view is the strong view's label.
        teacher = F.linear(target_features, self.teacher_weight, self.teacher_bias) if settings.fitted_teacher else weak
        confidence, guess = teacher.detach().float().softmax(1).max(1)
        consistency = (F.cross_entropy(strong, guess, reduction="none") * (confidence >= settings.confidence)).mean()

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

        # A model that was trained without augmentation guesses badly, until the source's strong views have taught it.
        on_target = progress >= settings.source_first
        early = (1 - 2 * progress).clamp(min=0) * (settings.alignment * alignment + settings.information * information)
        update(task + on_target * (settings.consistency * consistency + early), self.optimisers[0])
        return {
            "task": task,
            "consistency": consistency,
            "information": information,
            "alignment": alignment,
            "discriminator": discriminator,
            "discriminator accuracy": accuracy,
        }
