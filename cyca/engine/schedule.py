"""Dividing --time between training and the work around it, from the speed of this model on this machine."""

from dataclasses import dataclass

import torch

from cyca.models.base import TaskModel
from cyca.runtime.devices import mixed_precision, seconds_of

# Fractions of the time that is left once the images are read. Training gets the rest.
CHECK, CACHE, SCORING = 0.08, 0.25, 0.08
CACHE_FOR_A_FIT = 0.75  # where a head is fitted in closed form, caching is nearly all of the training
REFILL = 0.05  # a cache that costs more than this is filled only once
REPORT_SECONDS = 1.0
LEAST_SCORED = 8  # images, however short the time
TIMED_PIXELS = 2**17


@dataclass(frozen=True)
class Schedule:
    """Without --time, nothing is limited."""

    check_seconds: float | None = None  # for the augmentation check
    cached_views: int | None = None  # through the frozen layers
    refilled_views: int | None = None  # the largest cache that may be filled again as training goes on
    scored_images: int | None = None  # of each domain, at the end
    closing_seconds: float = REPORT_SECONDS  # for that scoring, and the report
    forward_seconds: float = 0.0  # of one image


UNLIMITED = Schedule()


def make_schedule(
    model: TaskModel, seconds: float, passes: int, most_scored: int, fits_head: bool, cached: bool
) -> Schedule:
    """Each scored image takes `passes` through the trained layers, and as many through the others unless `cached`."""
    x = model.example(min(max(TIMED_PIXELS // model.example(1)[0, 0].numel(), 1), 32))
    with torch.no_grad(), mixed_precision(x.device):
        frozen = model.eval().frozen_forward(x)
        frozen_seconds, trained_seconds = (
            seconds_of(work) / len(x)
            for work in (lambda: model.frozen_forward(x), lambda: model.trained_forward(frozen)[1])
        )
    each = passes * (trained_seconds + frozen_seconds * (not cached))
    scored = int(min(max(SCORING * seconds / each, LEAST_SCORED), most_scored))
    return Schedule(
        check_seconds=CHECK * seconds,
        cached_views=int((CACHE_FOR_A_FIT if fits_head else CACHE) * seconds / frozen_seconds),
        refilled_views=int(REFILL * seconds / frozen_seconds),
        scored_images=scored,
        closing_seconds=REPORT_SECONDS + scored * each,
        forward_seconds=frozen_seconds + trained_seconds,
    )
