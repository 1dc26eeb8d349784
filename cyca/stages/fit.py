"""Stages that train a classifier or a segmenter."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch

from cyca.engine.loaders import Loader
from cyca.engine.loop import seed_of, train
from cyca.engine.method import Method, snapshot
from cyca.engine.objective import skill
from cyca.errors import CycaError
from cyca.methods.head_fitting import refit_head
from cyca.runtime.devices import seed_rngs
from cyca.stages.base import DONE, Stage
from cyca.stages.model_run import ModelContext
from cyca.tasks.training import Defaults

log = logging.getLogger(__name__)
LEAST_LEARNT = 0.25  # of the way from chance to perfect, by the mean recall of the classes
TRIAL_STEPS = 20  # whoever asks for fewer is trying the command out, and expects no model
SCORED_BATCHES = 2  # of held-out and of training images, so that scoring is a few percent of a run
LEAST_BATCH = 2  # on each rank, for batch norm


@dataclass(frozen=True, eq=False)
class Fit(Stage[ModelContext]):
    tables: ClassVar[tuple[str, ...]]  # of --config
    method: Any
    defaults: Defaults
    augments: bool = False
    least_epochs: int = 0  # over the source, when no budget is given

    def stated(self, context: ModelContext) -> dict[str, Any]:
        return {name: value for one in self.tables for name, value in getattr(context.request.config, one).items()}

    def settings(self, context: ModelContext) -> Any:
        if (key := (id(self.defaults), self.tables)) not in context.settings_by_stage:
            defaults = context.training.defaults(context.model, self.defaults)
            settings = context.request.settings(self.method.Settings, defaults, self.stated(context), LEAST_BATCH)
            context.settings_by_stage[key] = settings
        return context.settings_by_stage[key]

    def reads(self, context: ModelContext) -> set[str]:
        idle = self.settings(context).unused()
        idle |= {"ascent_share", "ascent_levels"} if context.model.frozen_macs else set()
        idle |= set() if context.model.is_dense else {"dice"}
        idle |= {"encoder_share"} if context.model.trains_head_alone else set()
        keys = (key for table in self.tables for key in context.request.config.keys_of(table))
        return {key for key in keys if key.rpartition(".")[2] not in idle}

    def score(self, context: ModelContext) -> Callable[[Method, int], float] | None:
        """To end early by."""
        return None

    def fit(self, context: ModelContext, *loaders: Loader) -> None:
        """Leave the model with the result."""
        settings = self.settings(context).within(context.request.config.seconds, context.run.schedule.forward_seconds)
        loop = replace(context.loop_of(self), score=self.score(context))
        torch.manual_seed(seed_of(loop.seed, loop.name))
        method = self.method(context.model, *loaders, settings)
        context.steps += train(method, loop).step
        if method.ema is not None:
            context.model.load_state_dict(method.ema.network.state_dict())
        context.model.eval()
        context.outcomes[self.name] = DONE


@dataclass(frozen=True, eq=False)
class Train(Fit):
    """Train on the source's labels."""

    name = "source"
    tables: ClassVar[tuple[str, ...]] = "source", "method"
    fraction = 1.0
    stops_early: bool = False

    def score(self, context: ModelContext) -> Callable[[Method, int], float] | None:
        """The mean probability of the true class, on fixed strong views.

        It goes on rising for as long as a model grows more robust, well after accuracy on clean images has levelled
        off. Training images count too, since a small set has few others. A stated budget is always used up.
        """
        if context.request.has_budget or not self.stops_early:
            return None
        held_out = context.loaders([context.held_out], context.transforms) if len(context.held_out) else []
        loaders = [context.source, *(context.cached(held_out) if held_out else [])]

        def measure(method: Method, step: int) -> float:
            model = method.ema.network if method.ema else context.model
            most = SCORED_BATCHES * self.settings(context).batch_size
            seed_rngs(context.source.device, seed_of(context.general.seed, "score"))  # each step seeds itself anew
            passes = [one for loader in loaders for one in loader.passes(model, loader.sample(most), "strong")]
            losses = torch.cat([context.objective.each_loss(logits, y) for _, logits, y in passes])
            return losses.neg().exp().mean().item()

        return measure

    def run(self, context: ModelContext) -> None:
        is_new = not context.request.model.ckpt
        if context.fine_tunes:
            context.models["source"] = snapshot(context.model)
        if is_new and context.training.head_starts_fitted(context.model):
            torch.manual_seed(seed_of(context.general.seed, self.name))
            refit_head(context.model, context.source)
        if not context.head_suffices:
            self.fit(context, context.source)
        if is_new and context.general.guard:
            _check_learnt(context)


class TrainSourceModel(Train):
    """Train a model on the source's labels, since there is no --ckpt."""

    tables = ("source",)
    fraction = 0.3

    def applies(self, context: ModelContext) -> bool:
        return not context.request.model.ckpt


@dataclass(frozen=True, eq=False)
class KeepSourceModel(Stage[ModelContext]):
    """Keep the model as it is, to compare the result with."""

    name = "keep"
    recipe: str  # of `train model`, that a source model is made by
    writes_given: bool = False  # whether a later stage needs even --ckpt as one of cyca's files

    def run(self, context: ModelContext) -> None:
        if self.writes_given or (context.has_source and not context.request.model.ckpt):
            context.keep("source", name=self.recipe)
        context.checkpoint = context.training.aimed_at(context.checkpoint, context.targets)
        context.models["source"] = snapshot(context.model)


@dataclass(frozen=True, eq=False)
class Adapt(Fit):
    """Train on the labelled source and the unlabelled target together."""

    name, tables = "adapt", ("method",)
    fraction = 1.0
    kept_as: str | None = None  # among the side files

    def run(self, context: ModelContext) -> None:
        self.fit(context, context.training_source, context.training_target)
        if self.kept_as:
            context.keep(self.kept_as)


class FitHead(Stage[ModelContext]):
    """Fit the head in closed form, on the source's labels and the target's pseudo-labels."""

    name, on_first_rank = "head", True

    def run(self, context: ModelContext) -> None:
        torch.manual_seed(seed_of(context.general.seed, "guard"))
        refit_head(context.model, context.source, context.target)
        context.outcomes[self.name] = DONE


def _check_learnt(context: ModelContext) -> None:
    """Refuse a model that cannot tell its own training images apart."""
    source, run = context.source, context.run

    def measure() -> float:
        images = source.images.part(source.members)
        sample = images.spread(context.training.most_checked, torch.Generator().manual_seed(0))
        return skill(source.confusion(context.model, sample))

    if (learnt := run.ranks.on_leader(measure)) >= LEAST_LEARNT:
        return
    fault = (
        f"By step {context.steps} the model has not learnt --src. On its own training images it got "
        f"{max(learnt, 0):.0%} of the way from chance to perfect"
    )
    if run.budget.steps and context.steps < TRIAL_STEPS:
        log.warning("%s. It will only do for trying the commands out.", fault)
        context.summary["learnt"] = False
        return
    run.forget("budget of source", "seconds before source")
    raise CycaError(
        f"{fault}, so it is not written. Check the labels with `cyca info`, or run the command again with more "
        f"{'--time' if context.request.config.seconds else '--steps'}, which goes on from here."
    )
