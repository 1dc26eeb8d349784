"""Stages that train a generator for one direction, and keep its best state on held-out images."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from cyca.data.dataset import Dataset
from cyca.engine.schedule import Schedule
from cyca.methods.one_way import OneWay
from cyca.stages.base import Context, Stage
from cyca.stages.generators import CLOSING_SECONDS, TrainGenerators, watched
from cyca.stages.translator_run import TranslatorContext
from cyca.translation.held_out import Best, Distance, Judge, first_images
from cyca.translation.monitor import Monitor, translated

ONE_IN, MOST_HELD_OUT, LEAST_HELD_OUT = 10, 48, 4  # with fewer, the run is judged on what it trains on
JUDGED_PIXELS, PIXELS_PER_SECOND = 2**22, 4000  # of each domain, in all and for each second of --time
VERDICT = "it leaves {kid_left:.0%} of the distance to --tgt."
JUDGING_FRACTION = 0.01  # of --time, for the last look


def held_out_count(images: int, pixels: int, seconds: float | None) -> int:
    """Of so many images, each of so many pixels."""
    affordable = int(min(JUDGED_PIXELS, PIXELS_PER_SECOND * (seconds or JUDGED_PIXELS))) // pixels
    return min(max(min(images // ONE_IN, MOST_HELD_OUT, affordable), LEAST_HELD_OUT), images)


def _can_spare(images: int) -> bool:
    return images >= ONE_IN * LEAST_HELD_OUT


def split(images: Dataset, count: int) -> tuple[Dataset, Dataset]:
    """The images to train on, and those to judge by."""
    volumes = images.volumes_of(torch.arange(len(images)))
    sizes = volumes.bincount()  # they are numbered in order, so the first few are held out whole
    held = volumes < ((sizes.cumsum(0) < count).sum() + 1)
    if not _can_spare(len(images)) or 3 * held.sum() > len(images):
        return images, images.part(torch.arange(count))
    return images.part((~held).nonzero()[:, 0]), images.part(held.nonzero()[:count, 0])


class HoldOutImages(Stage[TranslatorContext]):
    """Set some images of each domain aside, to choose the best generator on."""

    name = "hold out"

    def run(self, context: TranslatorContext) -> None:
        counts = (
            held_out_count(len(images), size[0] * size[1], context.request.config.seconds)
            for images, (size, _) in zip(context.images, context.sizes, strict=True)
        )
        parts = list(map(split, context.images, counts, strict=True))
        context.is_held_out = all(
            len(rest) < len(whole) for (rest, _), whole in zip(parts, context.images, strict=True)
        )
        context.images = [rest for rest, _ in parts]
        context.held_out = [first_images(apart, len(apart)) for _, apart in parts]


@dataclass(frozen=True, eq=False)
class TrainOneGenerator(TrainGenerators):
    """Train a generator from the source to the target, until it stops getting nearer."""

    def plan(self, context: TranslatorContext) -> None:
        context.run.schedule = closing_schedule(context)

    def run(self, context: TranslatorContext) -> None:
        device, weights = context.run.ranks.device, context.request.files.get("weights", context.general.pretrained)
        generator: Any = context.generators[0]
        if context.shapes[0].family == "redraw":
            generator.trunk.load(weights)
        labeler = context.labeler if context.settings.semantic else None
        method = self.method(generator, context.loaders, context.settings, device, labeler, context.kinds)
        source, target = (x.to(device) for x in context.held_out)
        monitor = context.monitor(method)
        train_keeping_best(self, context, method, monitor, source, Distance(source, target, weights), VERDICT)


def closing_schedule(context: Context) -> Schedule:
    return Schedule(closing_seconds=CLOSING_SECONDS + JUDGING_FRACTION * (context.request.config.seconds or 0))


def train_keeping_best(
    stage: Stage, context: Any, method: OneWay, monitor: Monitor, held_out: Tensor, judge: Judge, verdict: str
) -> None:
    """The `verdict` has places for the judge's figures."""
    generator = method.ema.network[0]
    best = Best(context.run, generator, lambda: judge(translated(generator, held_out)))
    loop = replace(context.loop_of(stage), score=lambda _, step: best.look(step), stops=not context.request.has_budget)
    watched(monitor, method, loop)

    def conclude() -> dict[str, Any]:
        best.look(monitor.steps)
        monitor.facts = monitor.facts | (figures := best.restore())
        judged = "held-out images" if context.is_held_out else "images that it trained on"
        monitor.advice = f" On {judged} {verdict.format(**figures)} That was its best, at step {figures['best_step']}."
        return monitor.publish(finished=True)

    context.summary = context.run.ranks.on_leader(conclude)
