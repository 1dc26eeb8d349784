"""A stronger segmenter's answers for the target, for a light one to learn from.

A light network cannot teach itself the classes that it overlooks. The default backbone, frozen, mostly sees them.
"""

import logging
import math
from pathlib import Path
from typing import Any

import torch

from cyca.data.dataset import KEPT_BYTES, Dataset, as_unit
from cyca.data.labels import class_positions
from cyca.engine.loaders import Loader
from cyca.engine.loop import seed_of
from cyca.models.backbones import DEFAULT_BACKBONE
from cyca.models.checkpoints.format import load_own_model
from cyca.runtime.progress import progress
from cyca.selection.guard import MOST_JUDGED
from cyca.tasks.base import confusion_matrix
from cyca.tasks.segmentation import resize_labels
from cyca.translation.regions import Labeler
from cyca.workflows.runs import Run
from cyca.workflows.workbench import Workbench

log = logging.getLogger(__name__)
LEAST_STEPS, LEAST_SECONDS = 1000, 600
MOST_LABELLED = {"cpu": 600, "mps": 600, "cuda": 10_000}


def gains_from_tutor(bench: Workbench) -> bool:
    """Not the default backbone itself, nor the network that needs no download, nor on a budget of minutes."""
    steps, seconds = bench.general.steps or math.inf, bench.plan.seconds or math.inf
    other = bench.is_pretrained and bench.checkpoint.card.architecture.name != DEFAULT_BACKBONE
    return other and steps >= LEAST_STEPS and seconds >= LEAST_SECONDS


def tutored(bench: Workbench, run: Run, file: Path, source: Loader, target: Loader) -> Loader | None:
    """The target with the tutor's masks as its labels. None if the tutor is no better on the source than the model."""
    checkpoint, classes = load_own_model(file), bench.checkpoint.card.classes
    assert checkpoint is not None
    tutor = Labeler(bench.on_device(checkpoint.network))
    places = class_positions(checkpoint.card.classes, classes)
    ours = torch.tensor([places.get(name, 255) for name in checkpoint.card.classes], dtype=torch.uint8)

    def masks_of(x: torch.Tensor) -> torch.Tensor:
        return resize_labels(ours[tutor.answers(as_unit(x)).cpu()], x.shape[2:])

    def is_better() -> bool:
        known = source.sample(MOST_JUDGED["segmenter"] // 2)
        pairs = (source.images.take(one) for one in source.members[known].split(1))
        theirs: Any = sum(confusion_matrix(y, masks_of(x).clamp(max=len(classes) - 1), len(classes)) for x, y in pairs)
        own, other = (bench.task.scores(one, classes)["miou"] for one in (source.confusion(bench.model, known), theirs))
        return other > own

    torch.manual_seed(seed_of(bench.general.seed, "tutor"))
    if not run.once("tutor is better", is_better):
        log.info("The model does better on the source than the tutor, so it teaches itself.")
        return None
    most = min(MOST_LABELLED[bench.ranks.device.type], KEPT_BYTES // (4 * math.prod(bench.model.preprocessing.size)))
    x = target.images.take(target.images.spread(most, torch.Generator().manual_seed(bench.general.seed)))[0]
    masks = torch.empty(len(x), *x.shape[2:], dtype=torch.uint8)
    with progress("Labelling the target", len(x)) as advance:
        for index in range(len(x)):
            masks[index] = masks_of(x[index : index + 1])
            advance(index)
    return bench.loaders([Dataset.holding(x, masks)], [] if bench.model.frozen_macs else list(source.families))[0]
