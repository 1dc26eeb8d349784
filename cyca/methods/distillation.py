"""A student learns the teachers' labels for the target, under strong augmentation, beside the source's own."""

import copy
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cyca.config.schema import Fraction, Optimisation, Weight, muon_setting, setting
from cyca.engine.loaders import Loader, balancing_weights
from cyca.engine.method import Batch, Draw, Ema, Losses, Method, Update, model_optimiser
from cyca.methods.mixing import class_mix
from cyca.models.base import TaskModel

SOURCE_SHARE = 0.25  # of each batch, and of the head's loss
KEPT_SPREAD = 2.0  # of the old head's logits, which go on counting, so that a class that the target lacks survives
FOLDS = 4
GAIN, DECAY, ITERATIONS = 10.0, 1e-4, 100  # of the head's change: its scale, its penalty, and the steps of L-BFGS


class Distillation(Method):
    Settings: ClassVar[type[Optimisation]] = Optimisation

    def __init__(self, model: TaskModel, source: Loader, target: Loader, settings: Optimisation) -> None:
        super().__init__()
        self.model, self.source, self.target, self.settings = model, source, target, settings
        self.fetches_ahead = source.keeps_gpu_waiting or target.keeps_gpu_waiting
        self.ema = Ema(model, settings.average_decay)
        self.optimisers = [model_optimiser(model, settings, getattr(settings, "muon", 0.0))]

    def prepare(self, step: int, progress: float) -> None:
        self.source.turn_to(step)
        self.target.turn_to(step)

    def fetch(self, draw: Draw) -> Batch:
        size, balance = self.settings.batch_size, self.settings.balance
        xt, yt = self.target.take(draw(self.target.weights(balance), size), "strong")
        replaced = int(SOURCE_SHARE * len(xt))
        xs, ys = self.source.take(draw(self.source.weights(1), size)[: max(replaced, 1)], "strong")
        return {"x": torch.cat([xs[:replaced], xt[replaced:]]), "y": torch.cat([ys[:replaced], yt[replaced:]])}

    def step(self, batch: Batch, progress: Tensor, update: Update) -> Losses:
        x, y = self.target.prepare(batch["x"], batch["y"], "strong")
        update(loss := self.loss(x, y), self.optimisers[0])
        return {"task": loss}

    def loss(self, x: Tensor, labels: Tensor) -> Tensor:
        return self.target.objective.loss(self.model.trained_forward(x)[1], labels, self.settings.smoothing)


class MaskLearning(Optimisation, frozen=True):
    dice: Weight = setting(0.0, "The weight of the Dice loss.")
    muon: Weight = muon_setting()
    mixing: Fraction = setting(0.5, "The fraction of an image's classes that is pasted on another (ClassMix).")
    tutor: bool = setting(True, "Whether the default backbone is trained first, to label the target for any other.")


class MaskDistillation(Distillation):
    Settings = MaskLearning
    settings: MaskLearning

    def loss(self, x: Tensor, labels: Tensor) -> Tensor:
        settings = self.settings
        if settings.mixing:
            x, labels = class_mix(x.roll(1, 0), labels.roll(1, 0), x, labels, settings.mixing)
        logits = self.model.trained_forward(x)[1]
        return self.target.objective.loss(logits, labels, settings.smoothing, settings.balance, settings.dice)


def teach_head(head: nn.Linear, target: tuple[Tensor, Tensor], source: tuple[Tensor, Tensor]) -> None:
    """Logistic regression on features with their labels, for the least change to the head."""
    features, labels = (torch.cat(pair).cpu() for pair in zip(target, source, strict=True))
    shares = (1 - SOURCE_SHARE, balancing_weights(target[1], 0.5)), (SOURCE_SHARE, balancing_weights(source[1], 1))
    weights = torch.cat([share * each.cpu() / each.sum().item() for share, each in shares])
    has_bias = head.bias is not None
    centre = features.mean(0) * has_bias
    scale = GAIN / ((features - centre).square().sum(1).mean().sqrt() + 1e-12)
    x = F.pad((features - centre) * scale, (0, 1), value=GAIN / 4 * has_bias)
    with torch.no_grad():
        old = head(features.to(head.weight.device)).cpu()
        kept = KEPT_SPREAD / spread if (spread := float((old - old.mean(1, keepdim=True)).std())) else 0.0
    change = torch.zeros(head.out_features, x.shape[1], requires_grad=True)
    optimiser = torch.optim.LBFGS([change], max_iter=ITERATIONS, history_size=10, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        total = weights @ F.cross_entropy(kept * old + x @ change.T, labels, reduction="none")
        (total := total + DECAY * change.square().sum()).backward()
        return total

    optimiser.step(loss)
    with torch.no_grad():
        head.weight.mul_(kept).add_((weight := change[:, :-1] * scale).to(head.weight))
        if head.bias is not None:
            head.bias.mul_(kept).add_((change[:, -1] * GAIN / 4 - weight @ centre).to(head.bias))


def cross_validated_logits(
    head: nn.Linear, target: tuple[Tensor, Tensor], source: tuple[Tensor, Tensor] | None
) -> Tensor:
    """For each image of the target, those of a head that was taught without it. `head` stays as it is."""
    features, labels = target
    logits, folds = torch.empty(len(labels), head.out_features), torch.arange(len(labels)) % FOLDS
    for fold in range(FOLDS):
        rest, twin = (features[folds != fold], labels[folds != fold]), copy.deepcopy(head).cpu()
        teach_head(twin, rest, source or rest)
        logits[folds == fold] = twin(features[folds == fold]).detach()
    return logits


@torch.no_grad()
def calibrate(head: nn.Module, logits: Tensor, accuracy: float) -> float:
    """Scale a head so that its mean confidence is the accuracy (Guo et al., 2017). Returns the factor."""
    factors = torch.logspace(-2, 1, 121)
    confidences = torch.stack([(factor * logits).softmax(1).amax(1).mean() for factor in factors])
    factor = float(factors[(confidences - accuracy).abs().argmin()])
    for parameter in head.parameters():
        parameter.mul_(factor)
    return factor
