"""The default way to adapt a classifier: ADDA's alignment on one tied encoder, with self-training.

Nothing here takes classes to be even, or even present. Wherever a method would assume so, it uses the class
frequencies that the model itself predicts for the target.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from cyca.config.schema import Fraction, Positive, Weight, muon_setting, setting
from cyca.engine.loaders import Loader, View
from cyca.engine.method import Batch, Draw, Ema, Losses, Method, Update, model_optimiser
from cyca.methods.adda import Alignment, DomainDiscriminator, Widths
from cyca.methods.head_fitting import fit_head
from cyca.models.base import TaskModel
from cyca.selection.neighbours import cohesion, mutual_neighbours

STEPS_PER_SURVEY, SURVEYED = 100, 2048  # images; enough for frequencies within a point or two
FRAGILE_DROP, FRAGILE_SAMPLE = 0.2, 512  # of accuracy on the source, under strong augmentation
NEIGHBOURS = 10
# A class is absent where under half of its members' neighbours are its own, and surely present from 65%.
ABSENT_COHESION, COHESION_RAMP = 0.5, 0.15
LABELLED_SHARE = 0.125  # of the target's batch, at least, where some of its images have labels
KEPT_FREQUENCY = 0.7  # of a present class's first frequency


class SelfTrainingSettings(Alignment, frozen=True):
    balance: Fraction = 1.0
    alignment: Weight = 0.1
    discriminator_widths: Widths = (256, 256)
    discriminator_rate: Positive = 1e-3
    information: Weight = setting(0.3, "The weight of information maximisation on the target.")
    consistency: Weight = setting(1.0, "The weight of the loss on pseudo-labels.")
    confidence: Fraction = setting(0.9, "The probability that a pseudo-label needs.")
    source_first: Fraction = setting(0.1, "The fraction of the run for which a fragile model learns the source alone.")
    fitted_teacher: bool = setting(False, "Whether pseudo-labels come from a head that is fitted in closed form.")
    muon: Weight = muon_setting()
    source_fades: bool = setting(False, "Whether the loss on the source's labels ends half way through the run.")

    @property
    def trains_on_source(self) -> bool:
        return not self.source_fades

    def unused(self) -> set[str]:
        return {"source_first"} if self.fitted_teacher else set()


class SelfTraining(Method):
    Settings = SelfTrainingSettings
    waits: Tensor
    present: Tensor
    thresholds: Tensor
    floors: Tensor
    frequencies: Tensor
    teacher_weight: Tensor
    teacher_bias: Tensor

    def __init__(self, model: TaskModel, source: Loader, target: Loader, settings: SelfTrainingSettings) -> None:
        super().__init__()
        self.model, self.source, self.target, self.settings = model, source, target, settings
        self.fetches_ahead = source.keeps_gpu_waiting or target.keeps_gpu_waiting
        features, logits, _ = source.read(model, torch.arange(1))
        self.discriminator = DomainDiscriminator(features.shape[1], settings, source.device)
        self.ema = Ema(model, settings.average_decay)
        self.optimisers = [model_optimiser(model, settings, settings.muon), self.discriminator.optimiser]
        self.register_buffer("waits", torch.tensor(False))
        for name in "present", "thresholds", "floors", "frequencies":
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
        """A model trained without augmentation labels badly, until the source's strong views have taught it."""
        sample = self.source.sample(FRAGILE_SAMPLE)
        views: tuple[View, View] = "clean", "strong"
        readings = (self.source.read(self.model, sample, view) for view in views)
        clean, strong = ((logits.argmax(1) == labels).float().mean() for _, logits, labels in readings)
        return bool(clean - strong > FRAGILE_DROP)

    def _survey(self, first: bool) -> None:
        """Count the predicted classes.

        A class that began as a cluster of its own is taken to be present. It keeps a part of its frequency, and its
        threshold follows its confidence, or a surer neighbour would swallow it. One that began as the fringes of
        others is free to vanish.
        """
        assert self.ema is not None
        features, logits, _ = self.target.read(self.ema.network, self.target.sample(SURVEYED))
        features = features.nan_to_num()
        if self.settings.fitted_teacher:
            known, _, labels = self.source.read(self.ema.network, self.source.sample(SURVEYED))
            weight, bias = fit_head(known.nan_to_num(), labels, features, len(self.frequencies))
            logits = F.linear(features, self.teacher_weight.copy_(weight), self.teacher_bias.copy_(bias))
        confidence, pseudo_labels = logits.nan_to_num().softmax(1).max(1)
        counted = pseudo_labels.bincount(minlength=len(self.frequencies)) / len(pseudo_labels)
        if first:
            clustered = cohesion(pseudo_labels, *mutual_neighbours(features, NEIGHBOURS), len(self.frequencies))
            self.present.copy_(((clustered - ABSENT_COHESION) / COHESION_RAMP).clamp(0, 1))
            self.floors.copy_(KEPT_FREQUENCY * counted * self.present)
        typical = pseudo_labels.bincount(confidence, len(counted)) / (counted * len(pseudo_labels)).clamp(min=1)
        self.thresholds.copy_(
            self.settings.confidence * torch.lerp(torch.ones_like(typical), typical / typical.max(), self.present)
        )
        frequencies = torch.maximum(counted, self.floors)
        self.frequencies.copy_(frequencies / frequencies.sum() + 1e-4)

    def fetch(self, draw: Draw) -> Batch:
        size = self.settings.batch_size
        xs, ys = self.source.take(draw(self.source.weights(self.settings.balance), size), "strong")
        chosen = draw(self.target.favouring_labelled(LABELLED_SHARE), size)
        weak, yt = self.target.take(chosen, "weak")
        return {
            "xs": xs,
            "ys": ys,
            "waits": self.waits,
            "weak": weak,
            "yt": yt,
            "strong": self.target.take(chosen, "strong")[0],
        }

    def step(self, batch: Batch, progress: Tensor, update: Update) -> Losses:
        settings, ys, frequencies = self.settings, batch["ys"], self.frequencies
        views = [
            self.source.prepare(batch["xs"], ys, "strong")[0],
            self.target.prepare(batch["weak"], ys, "weak")[0],
            self.target.prepare(batch["strong"], ys, "strong")[0],
        ]
        features, logits = self.model.trained_forward(torch.cat(views))  # so that batch norm sees both domains
        (source_features, target_features, _), (source, weak, strong) = features.chunk(3), logits.chunk(3)
        task = self.source.objective.loss(source, ys, settings.smoothing)

        # FixMatch (Sohn et al., 2020): a confident prediction for the weak view is the strong view's label.
        teacher = F.linear(target_features, self.teacher_weight, self.teacher_bias) if settings.fitted_teacher else weak
        confidence, pseudo_label = teacher.detach().float().softmax(1).max(1)
        known = batch["yt"] >= 0
        counts = known | (confidence >= self.thresholds[pseudo_label])
        consistency = (
            F.cross_entropy(strong, batch["yt"].where(known, pseudo_label), reduction="none") * counts
        ).mean()

        # Information maximisation (Liang et al., 2020): low entropy, with the batch held to the surveyed frequencies.
        probabilities = weak.softmax(1)
        mean = probabilities.mean(0)
        information = (
            -(probabilities * weak.log_softmax(1)).sum(1).mean() + (mean * ((mean + 1e-8) / frequencies).log()).sum()
        )

        # The source is weighted to the target's class frequencies, or the discriminator would go by class.
        discriminator, accuracy = self.discriminator.learn(
            source_features, target_features, update, len(frequencies) * frequencies[ys, None]
        )
        alignment = self.discriminator.fool(source_features, target_features)

        fading = (1 - 2 * progress).clamp(min=0)
        early = fading * (settings.alignment * alignment + settings.information * information)
        on_source = fading * task if settings.source_fades else task
        update(on_source + ~batch["waits"] * (settings.consistency * consistency + early), self.optimisers[0])
        return {
            "task": task,
            "consistency": consistency,
            "information": information,
            "alignment": alignment,
            "discriminator": discriminator,
            "discriminator accuracy": accuracy,
        }
