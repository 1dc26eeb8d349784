"""SHOT (Liang et al., 2020): the head stays as it is, and the encoder fits the target to it. It reads no source."""

import torch
from torch import Tensor
from torch.nn import functional as F

from cyca.config.schema import Optimisation, Weight, setting
from cyca.engine.loaders import Loader
from cyca.engine.method import Batch, Draw, Losses, Method, Update, adam, model_groups
from cyca.models.base import TaskModel

STEPS_PER_SURVEY, SURVEYED = 100, 2048  # images, for the centroids


class ShotSettings(Optimisation, frozen=True):
    pseudo_labels: Weight = setting(0.3, "The weight of the loss on the centroids' labels, the paper's beta.")

    @property
    def trains_on_source(self) -> bool:
        return False

    def unused(self) -> set[str]:
        return {"smoothing", "balance", "average_decay", "encoder_share"}


class Shot(Method):
    Settings = ShotSettings
    centroids: Tensor

    def __init__(self, model: TaskModel, source: Loader, target: Loader, settings: ShotSettings) -> None:
        super().__init__()
        self.model, self.target, self.settings = model, target, settings
        self.fetches_ahead = target.keeps_gpu_waiting
        self.optimisers = [adam(model_groups(model, settings.learning_rate, 1)[1:], settings.weight_decay)]
        features, logits, _ = target.read(model, torch.arange(1))
        self.register_buffer("centroids", features.new_zeros(logits.shape[1], features.shape[1]))

    def prepare(self, step: int, progress: float) -> None:
        self.target.turn_to(step)
        if step % STEPS_PER_SURVEY == 0:
            features, logits, _ = self.target.read(self.model, self.target.sample(SURVEYED))
            self.centroids.copy_(centroids_of(features.nan_to_num(), logits.nan_to_num().softmax(1)))

    def fetch(self, draw: Draw) -> Batch:
        x, y = self.target.take(draw(self.target.weights(0), self.settings.batch_size), "weak")
        return {"x": x, "y": y}

    def step(self, batch: Batch, progress: Tensor, update: Update) -> Losses:
        features, logits = self.model.trained_forward(self.target.prepare(batch["x"], batch["y"], "weak")[0])
        probabilities = logits.softmax(1)
        mean = probabilities.mean(0)  # eq. 3 draws it towards even classes
        information = -(probabilities * logits.log_softmax(1)).sum(1).mean() + (mean * (mean + 1e-8).log()).sum()
        nearest = F.linear(features.detach(), self.centroids).argmax(1)  # eq. 6
        labelled = F.cross_entropy(logits, torch.where(batch["y"] < 0, nearest, batch["y"]))
        update(information + self.settings.pseudo_labels * labelled, self.optimisers[0])  # eq. 7
        return {"information": information, "pseudo-labels": labelled}


def centroids_of(features: Tensor, probabilities: Tensor) -> Tensor:
    """Of unit length: weighted by the probabilities (eq. 4), and then by the labels that those give (eq. 5 and 6)."""
    unit = F.normalize(features)
    nearest = F.linear(unit, F.normalize(probabilities.T @ unit)).argmax(1)
    return F.normalize(F.one_hot(nearest, probabilities.shape[1]).T.float() @ unit)
