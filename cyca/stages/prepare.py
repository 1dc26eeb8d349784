"""Stages that ready the data."""

import logging
from dataclasses import dataclass

import torch

from cyca.augmentation.transform_check import checked_transforms
from cyca.data.dataset import Dataset, turn_in_class
from cyca.data.labels import original_of
from cyca.engine.loop import seed_of
from cyca.methods.head_fitting import MOST_VALIDATED, cross_validated_recall
from cyca.stages.base import Stage
from cyca.stages.fit import Fit
from cyca.stages.model_run import ModelContext

log = logging.getLogger(__name__)
ENOUGH_RECALL = 0.98  # it bounds what fine-tuning could still gain
ONE_IN = 20  # of each class is held out
ONE_IN_FEW, FEW_HELD_OUT = 5, 200  # fine-tuning needs evidence even from a handful of images


class HoldOut(Stage[ModelContext]):
    """Set some of each class's images aside, for scoring."""

    name = "hold out"

    def run(self, context: ModelContext) -> None:
        most = context.run.schedule.scored_images or context.training.most_held_out
        parts = hold_out(context.source_images, context.general.seed, most, context.fine_tunes)
        context.source_images, context.held_out = parts


class TryHead(Stage[ModelContext]):
    """Freeze the whole backbone, if a head alone leaves next to nothing for fine-tuning to gain."""

    name = "try head"

    def applies(self, context: ModelContext) -> bool:
        request, model = context.request, context.model
        config, general = request.config, context.general.model_fields_set & {"trained_gmacs", "augmentations"}
        stated = config.method or config.source or general or request.model.ckpt or request.has_budget
        if stated or not context.training.head_starts_fitted(model) or model.trains_head_alone:
            return False
        return model.head.bias is not None  # the closed form needs one

    def run(self, context: ModelContext) -> None:
        def measure() -> float:
            if context.run.has_state:  # fine-tuning has begun
                return 0.0
            torch.manual_seed(seed_of(context.general.seed, self.name))
            images = context.source_images.part(context.source_images.spread(MOST_VALIDATED))
            return cross_validated_recall(context.model, context.cached(context.loaders([images], ()))[0])

        if (recall := context.run.once("recall of head", measure)) >= ENOUGH_RECALL:
            log.info("A head alone gets %.1f%% right in cross-validation, so the backbone stays frozen.", 100 * recall)
            context.model.freeze(0)
            context.head_suffices = context.training.has_linear_head_alone(context.model)


@dataclass(frozen=True, kw_only=True, eq=False)
class Prepare(Stage[ModelContext]):
    """Choose the augmentations, and cache the output of frozen layers."""

    name = "prepare"
    leaves_out: tuple[str, ...] = ()  # transforms
    caches: bool = True  # whether the recipe can do without pixels

    def reads(self, context: ModelContext) -> set[str]:
        return {"augmentations", "trained_gmacs", "guard"}

    def run(self, context: ModelContext) -> None:
        context.transforms = transforms_for(context, self.leaves_out)
        sets = [context.source_images, *([context.target_images] if context.targets else [])]
        loaders = context.loaders(sets, context.transforms)
        loaders = context.cached(loaders, context.run.schedule) if self.caches else loaders
        context.source = context.training_source = loaders[0]
        context.target = context.training_target = loaders[-1]


def transforms_for(context: ModelContext, leaves_out: tuple[str, ...] = ()) -> list[str]:
    general, training, run = context.general, context.training, context.run
    wanted = any(isinstance(stage, Fit) and stage.augments for stage in context.stages)
    if general.augmentations is not None or not wanted or training.has_linear_head_alone(context.model):
        return general.augmentations or []

    def check() -> list[str]:
        probe = training.probe(context.checkpoint, context.source_images, general.seed)
        return checked_transforms(probe, general.seed, leaves_out, run.schedule.check_seconds)

    return run.once("augmentations", check)


def _hold_most(groups: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
    """For each image, whether its group has over half of its class, which training cannot spare."""
    _, pairs, together = torch.stack([groups, classes]).unique(dim=1, return_inverse=True, return_counts=True)
    _, kinds, totals = classes.unique(return_inverse=True, return_counts=True)
    return 2 * together[pairs] > totals[kinds]


def hold_out(images: Dataset, seed: int, most: int, fine_tunes: bool) -> tuple[Dataset, Dataset]:
    """Every twentieth image of each class, so that a small class keeps all of its own. Copies go with their image.

    A volume or a raster counts as one image.
    """
    firsts: dict[str, int] = {}
    plainest = sorted(range(len(images)), key=lambda index: len(images.samples[index].relative))
    groups = torch.empty(len(images), dtype=torch.int64)
    volumes: dict[str, str] = {}  # a copy of a slice belongs to its original's volume
    keys = (
        volumes.setdefault(name := original_of(one), one.volume or name)
        for one in map(images.samples.__getitem__, plainest)
    )
    groups[plainest] = torch.tensor([firsts.setdefault(key, index) for key, index in zip(keys, plainest, strict=True)])
    is_slice, classes = (
        torch.tensor([bool(sample.volume) for sample in images.samples]),
        images.classes_of(torch.arange(len(images))),
    )
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(seed_of(seed, "held out")))
    order = order[(groups[order] == order) & ~torch.isin(order, groups[is_slice & _hold_most(groups, classes)])]
    turns = turn_in_class(images.classes_of(order))
    held = turns % ONE_IN == ONE_IN - 1
    if fine_tunes and held.sum() < FEW_HELD_OUT:
        held, most = turns % ONE_IN_FEW == 1, min(most, FEW_HELD_OUT)
    chosen = order[held & (held.cumsum(0) <= most)]
    is_held = torch.isin(groups, chosen)
    slices = is_slice.index_fill(0, chosen, False) & is_held
    return images.part((~is_held).nonzero()[:, 0]), images.part(torch.cat([chosen, slices.nonzero()[:, 0]]))
