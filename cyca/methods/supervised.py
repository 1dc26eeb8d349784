"""Training on labelled images."""

import torch
from torch import Tensor

from cyca.config.schema import Fraction, Optimisation, Positive, Weight, muon_setting, setting
from cyca.engine.loaders import Loader
from cyca.engine.method import Batch, Draw, Ema, Losses, Method, Update, model_optimiser
from cyca.methods.ascent import Ascent, ascend
from cyca.models.base import TaskModel


class Supervision(Optimisation, frozen=True):
    ascent_share: Fraction = setting(0.0, "The fraction of each batch that takes one step of M-ADA's ascent.")
    ascent_levels: Positive = setting(2.0, "The size of that step, in levels of 255.")
    dice: Weight = setting(0.0, "For a segmenter, the weight of the Dice loss.")
    muon: Weight = muon_setting()

    def unused(self) -> set[str]:
        return set() if self.ascent_share else {"ascent_levels"}


class Supervised(Method):
    Settings = Supervision

    def __init__(self, model: TaskModel, source: Loader, settings: Supervision) -> None:
        super().__init__()
        self.model, self.source, self.settings = model, source, settings
        self.fetches_ahead = source.keeps_gpu_waiting
        self.ema = Ema(model, settings.average_decay)
        self.optimisers = [model_optimiser(model, settings, settings.muon)]

    def prepare(self, step: int, progress: float) -> None:
        self.source.turn_to(step)

    def fetch(self, draw: Draw) -> Batch:
        x, y = self.source.take(draw(self.source.weights(self.settings.balance), self.settings.batch_size), "strong")
        return {"x": x, "y": y}

    def step(self, batch: Batch, progress: Tensor, update: Update) -> Losses:
        x, y = self.source.prepare(batch["x"], batch["y"], "strong")
        if (count := int(self.settings.ascent_share * len(x))) and not self.model.frozen_macs:
            one_step = Ascent(ascent_steps=1, ascent_levels=self.settings.ascent_levels)
            x = torch.cat([ascend(x[:count], y[:count], self.model.eval(), self.source.objective, one_step), x[count:]])
            self.model.train()
        settings, logits = self.settings, self.model.trained_forward(x)[1]
        loss = self.source.objective.loss(logits, y, settings.smoothing, settings.balance, settings.dice)
        update(loss, self.optimisers[0])
        return {"task": loss}
