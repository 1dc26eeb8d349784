"""Judging two segmenters by the source's labels, carried over to points of the target."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from cyca.data.dataset import as_unit
from cyca.engine.loaders import Loader
from cyca.engine.objective import confusion_matrix
from cyca.io.pixels import as_picture, resize_labels
from cyca.models.base import TaskModel
from cyca.models.decoder import resized
from cyca.reports.page import Section, inline_image
from cyca.runtime.devices import mixed_precision
from cyca.selection import referees
from cyca.selection.evidence import Decision, Evidence, at_points, grids, joined
from cyca.selection.guard import Referee, Subset
from cyca.tasks.segmentation import TASK
from cyca.tasks.segmentation.masks import overlaid

SOURCE_LOSS, SOURCE_LOSS_PER_CHANGE = 0.04, 0.1  # beyond these, classes are spilling over
LEAD_PER_CHANGE = 0.15  # the least lead, since the witness errs in step with the pixels that changed
COLOUR_BLURS = 4, 16  # pixels
LEAST_CONTRAST = 0.02  # a blank image is not stretched into noise
SHOWN_FRAMES = 6


class Onlooker(Referee):
    """It shows what changed, and leaves the verdict to the teachers."""

    def sections(self, decision: Decision, target: Loader, card: Any, chosen: str) -> list[Section]:
        old, new = (list(decision.sides.values())[end].predictions for end in (0, -1))  # a student has no "before"
        assert old is not None and new is not None
        rows = (old != new).flatten(1).sum(1).argsort(descending=True, stable=True)[:SHOWN_FRAMES]
        indices, images = target.members[decision.positions[rows]], []
        for row, frame, index in zip(rows.tolist(), target.images.take(indices)[0], indices.tolist(), strict=True):
            images.append((inline_image(frame), "", target.images.sample_at(index).relative))
            pixels = as_picture(frame.permute(1, 2, 0)).numpy()
            for when, side in decision.sides.items():
                assert side.predictions is not None
                mask = resize_labels(side.predictions[row, None], frame.shape[1:])[0].numpy()
                covered = torch.from_numpy(overlaid(pixels, mask, card.colours)).permute(2, 0, 1)
                images.append((inline_image(covered), f"{when} adapting", ""))
        frequencies, *maps = decision.sections(card.classes)
        frequencies.colours = card.colours
        note = (
            "The frames that changed most, segmented before and after."
            if old is not new
            else "As the student segments them."
        )
        return [Section("Target frames", note, images=images, across=1 + len(decision.sides)), frequencies, *maps]


class SegmentationReferee(Onlooker):
    def labels(self, model: TaskModel, evidence: Evidence, source: Subset, target: Subset) -> list[Tensor]:
        known, points = _describe_points(model, *source), _describe_points(model, *target)
        return referees.pixel_labels(known, evidence.source_labels, points, len(evidence.frequencies))

    def leads(self, old: Evidence, new: Evidence, labels: list[Tensor]) -> dict[str, tuple[float, float]]:
        def miou(truth: Tensor, side: Evidence) -> float:
            return TASK.objective.score_of(confusion_matrix(truth, side.labels, len(side.frequencies)))

        lead = sum(miou(truth, new) - miou(truth, old) for truth in labels) / len(labels)
        return {"lead_by_source": (lead, LEAD_PER_CHANGE * new.changed_from(old))}

    def passes(self, model: TaskModel) -> int:
        return 1 if model.frozen_macs else 2

    def is_harmed(self, old: Evidence, new: Evidence) -> bool:
        return old.source_score - new.source_score > max(SOURCE_LOSS, SOURCE_LOSS_PER_CHANGE * new.changed_from(old))


@torch.no_grad()
def _describe_points(segmenter: Any, loader: Loader, positions: Tensor) -> list[Tensor]:
    """The backbone's features, and the colours within each image, at the points that `observe` looks at."""
    parts = []
    for chunk, grid in zip(positions.split(loader.chunk), grids(loader, positions), strict=True):
        with mixed_precision(loader.device, loader.mixed):
            x, labels = (one.to(loader.device) for one in loader.take(chunk, "clean"))
            maps = segmenter.maps(loader.prepare(x, labels, "clean")[0])
        x = as_unit(loader.images.take(loader.members[chunk])[0])
        spread, mean = torch.std_mean(x, (2, 3), keepdim=True)
        x = (x - mean) / (spread + LEAST_CONTRAST)
        colours = [x, *(resized(F.avg_pool2d(x, side, ceil_mode=True), x.shape[2:]) for side in COLOUR_BLURS)]
        parts.append([torch.cat([at_points(one, grid) for one in group], 1) for group in (maps, colours)])
    return joined(parts)
