"""The stages of `train translator`."""

import functools
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from cyca.config.load import check_nested
from cyca.config.registry import MODEL_RECIPES
from cyca.data.dataset import KEPT_BYTES, Dataset, as_unit
from cyca.engine.crop_loader import Annotate, CropLoader
from cyca.engine.loop import LoopSpec, seed_of, train
from cyca.engine.method import Method
from cyca.engine.run import Run
from cyca.engine.schedule import Schedule
from cyca.errors import UsageError
from cyca.io.pixels import IGNORED
from cyca.methods.cyclegan import CycleGan
from cyca.methods.supervised import Supervision
from cyca.models.checkpoints.spec import ModelSpec
from cyca.models.labeler import Labeler
from cyca.models.textures import EarlyFeatures
from cyca.runtime.devices import seconds_of
from cyca.stages.base import Stage
from cyca.stages.model_run import run_model_recipe
from cyca.stages.translator_run import TranslatorContext
from cyca.tasks.choice import task_for
from cyca.tasks.serving import labeler_at
from cyca.translation.held_out import Distance, first_images
from cyca.translation.monitor import Monitor, translated
from cyca.translation.regions import FITTED_FRAMES, clusters
from cyca.translation.setup import GeneratorDefaults

log = logging.getLogger(__name__)
# Under --time: for each domain's regions; frames to cluster, for each second of it; for the last sheet and report.
ANNOTATING_FRACTION, FITTED_FRAMES_PER_SECOND, CLOSING_SECONDS = 0.08, 0.3, 2.0
MOST_IMAGES = 50_000  # of a domain, in memory at one time
JUDGED_IMAGES, LEAST_SECONDS_TO_JUDGE = 20, 120  # of each domain, and of --time, to say what recolouring leaves
LEAST_SPEED_TO_REFILL = 4  # times the images on offer that there is time to annotate


@dataclass(frozen=True, kw_only=True, eq=False)
class TrainLabeler(Stage[TranslatorContext]):
    """Train a model on the source's labels, to judge what translation keeps."""

    name, has_own_default = "labeler", True
    fraction = 0.2
    required: bool = False  # by the semantic loss

    def reads(self, context: TranslatorContext) -> set[str]:
        check_nested(Supervision, context.request.config.source)
        if self.required and context.settings.semantic and not (context.data.labels_itself or context.data.labeler):
            remedy = "Without, use default or cyclegan."
            raise UsageError(f"--recipe {context.general.recipe} needs labels in --src, or a --labeler. {remedy}")
        return context.request.config.keys_of("source")

    def applies(self, context: TranslatorContext) -> bool:
        return context.uses_labels and context.data.labels_itself

    def run(self, context: TranslatorContext) -> None:
        outer, layouts, budget = context.request, context.data.layouts, context.budget_of(self)
        context.labeler_file = context.run.folder / "labeler.safetensors"
        log.info("Training a model on the labels of --src first, to judge what translation keeps.")
        request = outer.nested(context.labeler_file, budget, outer.config.source, MODEL_RECIPES)
        training = task_for(layouts, ModelSpec()).training(layouts, outer.ignore)
        run_model_recipe(MODEL_RECIPES, replace(request, weights=outer.weights), training)
        context.steps += budget.steps or 0


class FindRegions(Stage[TranslatorContext]):
    """Find what each part of each image shows, where the discriminators compare like with like."""

    name = "regions"

    def run(self, context: TranslatorContext) -> None:
        device, file = context.run.ranks.device, context.labeler_file if context.uses_labels else None
        model = labeler_at(file, device).load(context.data.source.samples).network if file else None
        torch.manual_seed(seed_of(context.general.seed, "translator"))
        context.labeler = None if model is None else Labeler(model.on(device), context.sizes[0][1])
        annotators, context.kinds = _annotators(context)
        most = MOST_IMAGES if context.is_small or context.kinds == 1 else context.request.profile.annotated_photos
        context.loaders = []
        for side, (images, (size, crop)) in enumerate(zip(context.images, context.sizes, strict=True)):
            capacity = min(KEPT_BYTES // (6 * math.prod(size)), most)  # three channels of each of two domains
            timely = context.run.once(
                f"gallery {side}", functools.partial(_affordable, images, annotators[side], context.run)
            )
            count, seed = max(min(capacity, timely or capacity), 2), seed_of(context.general.seed, side)
            refills = not timely or timely > LEAST_SPEED_TO_REFILL * count
            context.loaders.append(CropLoader(images, crop, count, seed, annotators[side], refills))


def _annotators(context: TranslatorContext) -> tuple[Sequence[Annotate | None], int]:
    """For each domain, and the number of kinds of region. A photo's one class says nothing of its parts."""
    labeler, regions, request, device = (
        context.labeler,
        context.settings.regions,
        context.request,
        context.run.ranks.device,
    )
    if context.shapes[0].family == "redraw" and not context.has_classes:
        return [None, None], 1
    if regions and labeler is not None and (labeler.whole.is_dense or context.is_small):
        outputs = labeler(torch.zeros(1, 1, *context.sizes[0][1], device=device)).shape[1]
        return ([labeler.predictions] * 2, outputs) if outputs <= IGNORED else ([None, None], 1)
    if not regions or context.is_small:
        return [None, None], 1
    frames = int(min(FITTED_FRAMES, max((request.config.seconds or math.inf) * FITTED_FRAMES_PER_SECOND, 2)))
    weights = request.files.get("weights", request.general.pretrained)
    return clusters(context.images, context.sizes[0][0], regions, weights, device, frames), regions


def _affordable(images: Dataset, annotate: Annotate | None, run: Run) -> int | None:
    """How many of a domain's images there is time to find the regions of."""
    if annotate is None or (left := run.seconds_left()) is None:
        return None
    x = as_unit(images.take(torch.arange(2))[0])
    return max(int(ANNOTATING_FRACTION * left * len(x) / seconds_of(lambda: annotate(x))), 2)


@dataclass(frozen=True, eq=False)
class TrainGenerators(Stage[TranslatorContext]):
    """Train a generator each way, and write those that are sound."""

    name = "translator"
    defaults: GeneratorDefaults
    method: Any = CycleGan
    families: tuple[str, ...] = "resnet", "light"
    fraction = 1.0

    def reads(self, context: TranslatorContext) -> set[str]:
        if (family := context.shapes[0].family) not in self.families:
            raise UsageError(
                f"--recipe {context.general.recipe} does not train a {family} generator. Drop one of them."
            )
        return context.request.config.keys_of("method") - context.settings.unused()

    def plan(self, context: TranslatorContext) -> None:
        context.run.schedule = Schedule(closing_seconds=CLOSING_SECONDS)

    def run(self, context: TranslatorContext) -> None:
        settings, run, device = context.settings, context.run, context.run.ranks.device
        # With --weights there may be no connection, so texture is then measured by plain filters.
        downloads = settings.moments and settings.regions and not context.request.weights and context.general.pretrained
        texture = EarlyFeatures().to(device) if downloads else None
        labeler = context.labeler if settings.semantic else None
        method = CycleGan(context.generators, context.loaders, settings, labeler, context.kinds, device, texture)
        watched(monitor := context.monitor(method), method, context.loop_of(self))
        if downloads and run.ranks.is_main and min(map(len, context.images)) >= JUDGED_IMAGES:
            _say_what_is_left(context, monitor)
        context.summary = run.ranks.on_leader(lambda: monitor.publish(finished=True))


def watched(monitor: Monitor, method: Method, loop: LoopSpec) -> None:
    try:
        monitor.steps = train(method, replace(loop, saved=monitor.saved)).step
    except KeyboardInterrupt:
        if loop.ranks.is_main and monitor.steps:
            monitor.publish(finished=False)
        raise


def _say_what_is_left(context: TranslatorContext, monitor: Monitor) -> None:
    """Colours alone cannot close every gap."""
    if context.shapes[0].family != "light" or (context.request.config.seconds or math.inf) < LEAST_SECONDS_TO_JUDGE:
        return
    source, target = (first_images(images, JUDGED_IMAGES).to(context.run.ranks.device) for images in context.images)
    monitor.facts["kid_left"] = left = Distance(source, target, True)(translated(monitor.generators[0], source))[
        "kid_left"
    ]
    if left > 0.5:
        monitor.advice = (
            f" Recolouring leaves {min(left, 1):.0%} of the distance to --tgt. If the two differ in texture or local "
            "content, and not just in what they show, try --arch redraw."
        )
