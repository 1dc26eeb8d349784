"""Stages that give the target's frames masks, for a segmenter to learn from."""

import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from cyca.config.registry import MODEL_RECIPES
from cyca.data.dataset import KEPT_BYTES, Dataset, as_unit
from cyca.engine.loaders import Loader
from cyca.engine.loop import seed_of
from cyca.errors import CycaError, LostRank
from cyca.methods.distillation import MaskDistillation
from cyca.models.backbones import DEFAULT_BACKBONE, SMALL_SIDE
from cyca.models.checkpoints.format import load_own_model
from cyca.selection.overlap import estimate_miou
from cyca.stages.base import DONE, Stage
from cyca.stages.estimate import can_keep
from cyca.stages.estimate_masks import is_clear_gain
from cyca.stages.fit import Adapt, TrainSourceModel
from cyca.stages.model_run import ModelContext, run_model_recipe
from cyca.stages.prepare import transforms_for
from cyca.tasks.segmentation.masks import LabelledFrames
from cyca.teachers.frames import Eyes, Labelling, labelling
from cyca.teachers.witnesses import Witness, renormalised, witness_in, witness_of

log = logging.getLogger(__name__)
LEAST_STEPS, LEAST_SECONDS = 1000, 600  # with less, neither tutor nor student would get far
OF_TIME = 0.3  # of what is left of --time, for labelling
RECALLED_FRAMES = 40  # of the source, beside one more for each class, that a trained model goes on seeing
NORMALISED_FRAMES = 24
LEAST_VIEWS = 200  # cached, of the target
MOST_REPEATS, GIVEN_SHARE = 8, 1 / 3  # of each frame that the user labelled, and of all frames that those then make


def is_taught(context: ModelContext) -> bool:
    """A network that learns from nothing, on a source, does better teaching itself as it goes."""
    request, model = context.request, context.model
    if not context.has_source or request.tutor or any(sample.mask for sample in context.targets):
        return True
    self_trains = request.config.method.keys() - MaskDistillation.Settings.model_fields.keys()
    return model.pretrained and min(model.preprocessing.size) > SMALL_SIDE and request.teaches_masks and not self_trains


class PrepareSource(Stage[ModelContext]):
    """Choose the augmentations, and cache the output of frozen layers for the source."""

    name = "prepare"

    def applies(self, context: ModelContext) -> bool:
        return context.has_source

    def run(self, context: ModelContext) -> None:
        images, transforms = context.source_images, transforms_for(context)
        context.transforms = transforms
        if context.request.model.ckpt and context.model.frozen_macs:  # each view would cost a pass
            random = torch.Generator().manual_seed(seed_of(context.general.seed, self.name))
            images, transforms = images.part(images.spread(RECALLED_FRAMES + context.classes, random)), []
        loaders = context.cached(context.loaders([images], transforms), context.run.schedule)
        context.source = context.training_source = loaders[0]


class TrainFirstModel(TrainSourceModel):
    """Train a model on the source's labels, since there is no --ckpt."""

    fraction = 0.6

    def applies(self, context: ModelContext) -> bool:
        return context.has_source and super().applies(context)


class TrainTutor(Stage[ModelContext]):
    """Train the default backbone on the source, since it sees classes that a light network overlooks in the target."""

    name, has_own_default, fraction = "tutor", True, 0.4

    def applies(self, context: ModelContext) -> bool:
        steps, seconds = context.general.steps or math.inf, context.request.config.seconds or math.inf
        other = context.model.pretrained and context.checkpoint.card.architecture.name != DEFAULT_BACKBONE
        wanted = context.has_source and context.settings.tutor and "dinov2" in context.general.teachers
        return wanted and other and steps >= LEAST_STEPS and seconds >= LEAST_SECONDS

    def run(self, context: ModelContext) -> None:
        try:
            context.tutor_file = self._trained(context)
            context.outcomes[self.name] = DONE
        except LostRank:
            raise
        except CycaError as error:
            context.fail(self, error, "the model teaches itself")

    def _trained(self, context: ModelContext) -> Path:
        file, budget = context.run.folder / "tutor.safetensors", context.budget_of(self)
        frozen = {"trained_gmacs": 0} if context.request.profile.trained_macs_per_pixel == math.inf else {}
        log.info("Training the default backbone first, to label the target for this model.")
        run_model_recipe(
            MODEL_RECIPES, context.request.nested(file, budget, frozen, MODEL_RECIPES), context.training.twin()
        )
        context.steps += budget.steps or 0
        return file


@dataclass(frozen=True, kw_only=True, eq=False)
class LabelFrames(Stage[ModelContext]):
    """Have the most trustworthy model segment the target at its best scale, and clean the masks."""

    name, labels_target = "teachers", True
    teaches_alone: bool = True  # or else the loaders of the source and the unlabelled target stay as they are

    def reads(self, context: ModelContext) -> set[str]:
        return {"teachers", "augmentations", "trained_gmacs", "guard"}

    def applies(self, context: ModelContext) -> bool:
        return self.teaches_alone or TrainTutor().applies(context)

    def run(self, context: ModelContext) -> None:
        targets, random = context.targets, torch.Generator().manual_seed(seed_of(context.general.seed, self.name))
        order = sorted(torch.randperm(len(targets), generator=random).tolist(), key=lambda row: not targets[row].mask)
        images = context.target_images.part(torch.tensor(order))
        passes = context.run.once("labelled frames", lambda: _affordable(context))
        found = context.run.ranks.on_leader(lambda: _labelling(context, images, passes))
        frames = LabelledFrames(images.part(torch.arange(len(found.masks))), found.masks, context.classes)
        context.labelling, context.outcomes[self.name] = found, DONE
        context.summary |= found.summary
        if not context.has_source:
            context.source_images = frames
            context.transforms = transforms_for(context)
        if self.teaches_alone:
            context.target = context.cached(context.loaders([frames.part(torch.arange(len(found.reference)))], ()))[0]
        trains = not self.teaches_alone or _has_lesson(context)
        context.training_target = _lessons(context, frames) if trains else context.target
        if not context.has_source:
            context.source, context.training_source = context.target, context.training_target


def _lessons(context: ModelContext, frames: Dataset) -> Loader:
    """The frames that the user labelled come first, and are repeated."""
    given = min(sum(bool(sample.mask) for sample in context.targets), len(frames))
    repeats = min(int(GIVEN_SHARE * len(frames) / max(given, 1)), MOST_REPEATS)
    taught = frames.part(torch.cat([torch.arange(given).repeat(max(repeats - 1, 0)), torch.arange(len(frames))]))
    schedule = context.run.schedule
    views = min(max(2 * len(taught), LEAST_VIEWS), schedule.cached_views or KEPT_BYTES)
    return context.cached(context.loaders([taught], context.transforms), replace(schedule, cached_views=views))[0]


def _affordable(context: ModelContext) -> int:
    fitting = KEPT_BYTES // (4 * math.prod(context.model.preprocessing.size))  # three channels and a label
    most, seconds = min(context.request.profile.pseudo_labelled_images, fitting), context.run.seconds_left()
    return most if seconds is None else min(int(OF_TIME * seconds / (2 * context.run.schedule.forward_seconds)), most)


def _labelling(context: ModelContext, images: Dataset, passes: int) -> Labelling:
    model, request = context.model, context.request
    training: Any = context.training
    size, samples = model.preprocessing.size, [images.sample_at(index) for index in range(len(images))]
    given = {row: training.given_label(one, context.checkpoint.card) for row, one in enumerate(samples) if one.mask}
    wanted, device = "dinov2" in context.general.teachers, context.run.ranks.device
    eyes = Eyes(wanted, size, request.profile.window_pixels, device, model.eval())
    return labelling(_witnesses(context, images), eyes, images, given, passes)


def _witnesses(context: ModelContext, images: Dataset) -> list[Witness]:
    """The first is the model that came in."""
    request, device, mixed = context.request, context.run.ranks.device, context.general.mixed_precision
    training: Any = context.training
    found = [witness_in("tutor", training.tutor)] if request.tutor else []
    if request.model.ckpt or context.has_source:
        frames = as_unit(images.take(torch.arange(len(images))[:NORMALISED_FRAMES])[0])
        found += [witness_of("model", context.model, mixed), *renormalised(context.model, frames, mixed)]
    if context.tutor_file:
        tutor: Any = load_own_model(context.tutor_file)
        tutor.network.freeze(0)
        found.append(
            witness_of("default backbone", tutor.network.on(device), mixed).speaking(
                tutor.card.classes, context.checkpoint.card.classes
            )
        )
    return found


class DistilMasks(Adapt):
    """Train the model on the teachers' masks, if there is anything to learn from them."""

    name = "distil"

    def run(self, context: ModelContext) -> None:
        if _has_lesson(context):
            super().run(context)
        else:
            context.outcomes[self.name] = "skipped: the teachers' masks are no better than the model's own"


def _has_lesson(context: ModelContext) -> bool:
    if any(sample.mask for sample in context.targets) or not (can_keep(context) and context.general.guard):
        return True
    found = context.labelling
    masks = found.first, found.masks[: len(found.reference)]
    old, new = (estimate_miou(found.reference, one, found.checked).score for one in masks)
    return is_clear_gain(old, new)
