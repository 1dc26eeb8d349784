"""The stage that gives the target a teacher's pseudo-labels."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path

import torch

from cyca.config.registry import ADAPT_RECIPES, TEACHERS
from cyca.data.dataset import KEPT_BYTES
from cyca.engine.loop import seed_of
from cyca.errors import CycaError, LostRank
from cyca.models.backbones import DEFAULT_BACKBONE
from cyca.stages.base import DONE, Stage
from cyca.stages.model_run import ModelContext, run_model_recipe

log = logging.getLogger(__name__)
LEAST_STEPS, LEAST_SECONDS = 1000, 600  # with less, neither teacher nor student would get far


def gains_from_default_backbone(context: ModelContext) -> bool:
    """Not that backbone itself, nor the network that needs no download, nor on a budget of minutes."""
    steps, seconds = context.general.steps or math.inf, context.request.config.seconds or math.inf
    other = context.model.pretrained and context.checkpoint.card.architecture.name != DEFAULT_BACKBONE
    return other and steps >= LEAST_STEPS and seconds >= LEAST_SECONDS


@dataclass(frozen=True, eq=False)
class LabelTarget(Stage[ModelContext]):
    """Have a teacher label the target, if it beats the model on the source."""

    name, has_own_default = "tutor", True
    teacher: str
    fraction = 0.4

    def run(self, context: ModelContext) -> None:
        model, seed, classes = context.model, context.general.seed, context.checkpoint.card.classes
        try:
            teacher = TEACHERS.load(self.teacher)(classes, context.run.ranks.device, lambda: self._adapted(context))
        except LostRank:
            raise
        except CycaError as error:
            context.fail(self, error, "the model teaches itself")
            return
        torch.manual_seed(seed_of(seed, self.name))
        most = context.training.most_judged // 2
        if not context.run.once("tutor is better", lambda: teacher.beats(model, context.source, most)):
            log.info("The model does better on the source than the teacher, so it teaches itself.")
            context.outcomes[self.name] = f"{DONE}, but not used: it is worse on the source"
            return
        fitting = KEPT_BYTES // (4 * math.prod(model.preprocessing.size))  # three channels and a label
        images = teacher.labelled(
            context.target_images, min(context.request.profile.pseudo_labelled_images, fitting), seed
        )
        loaders = context.loaders([images], [] if model.frozen_macs else context.transforms)
        context.training_target = context.cached(loaders)[0]
        context.outcomes[self.name], context.summary[self.name] = DONE, teacher.name

    def _adapted(self, context: ModelContext) -> Path:
        file, budget = context.run.folder / "tutor.safetensors", context.budget_of(self)
        frozen = {"trained_gmacs": 0} if context.request.profile.trained_macs_per_pixel == math.inf else {}
        log.info("Adapting the default backbone first, to label the target for this model.")
        request = context.request.nested(file, budget, frozen, ADAPT_RECIPES)
        run_model_recipe(ADAPT_RECIPES, request, context.training.twin(), context.unlabelled)
        context.steps += budget.steps or 0
        return file
