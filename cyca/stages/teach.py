"""Stages that label the target, where no source is at hand or where teachers know more than the model does."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from cyca.data.dataset import Dataset, turn_in_class
from cyca.engine.loaders import Loader
from cyca.engine.loop import seed_of
from cyca.engine.method import snapshot
from cyca.errors import CycaError
from cyca.methods.distillation import Distillation, cross_validated_logits, teach_head
from cyca.methods.head_fitting import refit_head
from cyca.models.backbones import DEFAULT_BACKBONE
from cyca.models.classifier import Classifier
from cyca.stages.base import DONE, Stage
from cyca.stages.fit import Adapt
from cyca.stages.model_run import ModelContext
from cyca.stages.prepare import transforms_for
from cyca.tasks.classification.serving import logits_of, predictor_at
from cyca.tasks.classification.training import is_large
from cyca.teachers import panel
from cyca.teachers.consensus import OWN, Testimony, consensus, lead_on_labels

SOURCE_ONE_IN = 3  # of the target's images, in number
OF_TIME = 0.5  # of --time, for the passes of the teachers and the model
LEAST_TAUGHT = 32  # images, however short the time
MOST_STAND_INS, SURER_SHARE = 8000, 0.5
ENOUGH_AGREEMENT = 0.9  # of a head with the teachers, on images that it did not learn from
LEAST_THAWED, THAWED_MACS = 100, 3e12  # images, and their one pass through the stem: 900 for a ResNet-50
type Labelled = tuple[Tensor, Tensor]


def is_taught(context: ModelContext) -> bool:
    """Teachers know photos. A new model with no source has nobody else."""
    config = context.request.config
    if not (context.has_source or context.request.model.ckpt) or context.request.tutor:
        return True
    self_trains = config.source or config.method.keys() - Distillation.Settings.model_fields.keys()
    return is_large(context.model) and not self_trains and not context.run.continues(Adapt.name, "source")


def _clean(context: ModelContext, images: Dataset) -> Loader:
    return context.cached(context.loaders([images], ()))[0]


def _first(images: Dataset, most: int, seed: int) -> Tensor:
    """Some images in their order, with all that have a rare class or one of the user's few labels."""
    return images.spread(most, torch.Generator().manual_seed(seed_of(seed, "taught"))).sort().values


class StandIn(Stage[ModelContext]):
    """With no --src, take the surer half of each predicted class of the target for a source."""

    name, labels_target = "stand in", True

    def applies(self, context: ModelContext) -> bool:
        return not context.has_source

    def run(self, context: ModelContext) -> None:
        target = context.target_images
        loader = _clean(context, target.part(_first(target, MOST_STAND_INS, context.general.seed)))
        _, logits, given = (part.cpu() for part in loader.read(context.model, torch.arange(len(loader))))
        confidence, labels = logits.log_softmax(1).max(1)
        labels, order = given.where(given >= 0, labels), confidence.masked_fill(given >= 0, 1).argsort(descending=True)
        surer = order[turn_in_class(labels[order]) < SURER_SHARE * labels.bincount()[labels[order]]]
        context.source_images = loader.images.part(loader.members[surer]).with_classes(labels[surer])


@dataclass(frozen=True, kw_only=True, eq=False)
class AskTeachers(Stage[ModelContext]):
    """Have foundation models and the model itself label the target, each with the weight that it earns."""

    name, labels_target = "teachers", True

    def reads(self, context: ModelContext) -> set[str]:
        return {"teachers", "trained_gmacs", "guard"}

    def run(self, context: ModelContext) -> None:
        request, model, seed = context.request, context.model, context.general.seed
        most = context.run.once("taught images", lambda: _affordable(context))
        source = context.source_images
        source = source.part(_first(source, max(most // SOURCE_ONE_IN, 2 * context.classes), seed))
        context.target = _clean(context, context.target_images.part(_first(context.target_images, most, seed)))
        context.source = _clean(context, source) if context.has_source else context.target
        context.training_source, context.training_target, context.transforms = context.source, context.target, []
        if not request.model.ckpt:
            _begin(context)
        lesson, context.before, missing = context.run.ranks.on_leader(lambda: _lesson(context))
        context.lesson, context.summary["teachers"] = lesson, lesson.rounded_weights
        context.summary |= {"teachers_missing": missing} if missing else {}
        context.outcomes[self.name], context.models["source"] = DONE, snapshot(model)
        context.given = context.target.images.part(context.target.members)
        context.target_images = context.given.with_classes(lesson.labels)
        if not context.has_source:
            context.source_images = context.target_images
            context.source = context.training_source = context.target.with_classes(lesson.labels)
        elif request.profile.caches_features:  # the rest would each cost a pass through the frozen layers
            context.source_images = source


def _affordable(context: ModelContext) -> int:
    most, seconds = context.request.profile.taught_images, context.run.seconds_left()
    if seconds is None:
        return most
    each = context.run.schedule.forward_seconds * (1 + 1e9 * panel.GMACS / context.model.macs())
    return min(max(int(OF_TIME * seconds / each / (1 + context.has_source / SOURCE_ONE_IN)), LEAST_TAUGHT), most)


def _begin(context: ModelContext) -> None:
    """A new model's head knows the source, if there is one, and otherwise nothing."""
    for parameter in context.model.head.parameters():
        parameter.detach().zero_()
    if context.has_source and is_large(context.model):
        torch.manual_seed(seed_of(context.general.seed, "source"))
        refit_head(context.model, context.source)
        context.keep("source", name="default")


def _lesson(context: ModelContext) -> tuple:
    """The consensus, the logits of the model that came in, and the teachers that were not at hand."""
    request, card, loaders = context.request, context.checkpoint.card, [context.source] * context.has_source
    loaders.append(context.target)
    samples = [loader.images.sample_at(index) for loader in loaders for index in loader.members.tolist()]
    labels = [loader.images.classes_of(loader.members) for loader in loaders]
    device, levels, logits = context.run.ranks.device, card.preprocessing.input_range, None
    features, cosines, missing = panel.ask(context.general.teachers, samples, context.texts, levels, device)
    if request.tutor:
        logits = logits_of(
            predictor_at(request.tutor, device), samples[-len(context.target) :] if features else samples
        )
        features, logits = features or {OWN: logits}, logits[-len(context.target) :]
    elif request.model.ckpt or context.has_source:
        readings = [loader.read(context.model, torch.arange(len(loader))) for loader in loaders]
        features[OWN], logits = torch.cat([one[0] for one in readings]).cpu().nan_to_num(), readings[-1][1].cpu()
    if logits is None and cosines is None:
        remedy = "Connect to the internet for one run, and leave `teachers` out of --config."
        raise CycaError(f"With --classes alone, this needs the teachers, and CLIP is not at hand. {remedy}")
    known = labels[0] if context.has_source else labels[0][:0]
    said = Testimony(context.classes, known, labels[-1], features, cosines, logits)
    return replace(consensus(said), lead=lead_on_labels(said)), logits, missing


class Distil(Adapt):
    """Train the model's last layers on the teachers' labels, unless its head alone can learn them."""

    name = "distil"

    def applies(self, context: ModelContext) -> bool:
        return not context.training.has_linear_head_alone(context.model) or _may_thaw(context)

    def run(self, context: ModelContext) -> None:
        if context.training.has_linear_head_alone(context.model):
            agreement = _agreement_of_head(context)
            if context.run.once("agreement of head", lambda: agreement) >= ENOUGH_AGREEMENT:
                return
            _thaw(context)
        super().run(context)


def _may_thaw(context: ModelContext) -> bool:
    """Where the profile froze all but the head, and the target is small enough to leave time for more."""
    model = context.model
    if context.request.has_budget or context.general.trained_gmacs is not None or not isinstance(model, Classifier):
        return False
    if context.checkpoint.card.architecture.name == DEFAULT_BACKBONE:  # a teacher itself, and dear in extra views
        return False
    return model.can_thaw and LEAST_THAWED <= len(context.targets) <= THAWED_MACS / model.stem_macs


def _agreement_of_head(context: ModelContext) -> float:
    return (_unseen_logits(context).argmax(1) == _lessons(context)[0][1]).float().mean().item()


def _thaw(context: ModelContext) -> None:
    model: Any = context.model
    teach_head(model.head, *_lessons(context))  # or its errors would send noise into the layers below
    model.thaw()
    first, context.models["source"] = context.models["source"].state_dict(), snapshot(model)
    context.models["source"].load_state_dict(first)
    context.transforms = transforms_for(context)
    context.source = context.training_source = _clean(context, context.source_images)
    target = context.loaders([context.target_images], context.transforms)
    context.target = context.training_target = context.cached(target)[0]


def _lessons(context: ModelContext) -> tuple[Labelled, Labelled]:
    """Features with their labels: the target's, and those that the head must not forget."""
    model, target, source = context.model, context.target, context.source
    assert context.lesson is not None
    taught = target.read(model, torch.arange(len(target)))[0].cpu(), context.lesson.labels[target.members]
    torch.manual_seed(seed_of(context.general.seed, TeachHead.name))
    features, labels = source.read(model, source.sample(len(target) + 1000))[::2] if context.has_source else taught
    return taught, (features.cpu(), labels.cpu())


def _unseen_logits(context: ModelContext) -> Tensor:
    """They are kept for the estimate. After thawing, they still say the least that further images will get."""
    if context.unseen is None:
        head: Any = context.model.head
        taught, known = _lessons(context)
        context.unseen = cross_validated_logits(head, taught, known if context.has_source else None)
    return context.unseen


class TeachHead(Stage[ModelContext]):
    """Fit the head to the teachers' labels."""

    name, on_first_rank = "head", True

    def run(self, context: ModelContext) -> None:
        head: Any = context.model.head
        if context.training.has_linear_head_alone(context.model) and len(context.target) >= LEAST_TAUGHT:
            _unseen_logits(context)
        teach_head(head, *_lessons(context))
        context.outcomes[self.name] = DONE
