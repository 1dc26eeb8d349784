"""How much of what a frozen model sees in an image survives its translation."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cyca.data.boxes.base import Annotation, Thing
from cyca.data.boxes.drawing import with_drawn_masks
from cyca.data.discovery.looks import spread
from cyca.data.layout import Layout, Sample
from cyca.data.slices import in_slices
from cyca.errors import CycaError, is_out_of_memory
from cyca.inference.folders import OnRecord, Record
from cyca.io.images import Image, read_image
from cyca.io.levels import AnyRange, ends, for_network, learnt_range, some_values
from cyca.io.pixels import levels_of, to_signed, with_channels
from cyca.io.videos import is_video
from cyca.models.checkpoints.format import Intensities
from cyca.models.detectors import CONFIDENT, Detector, detector_at, share_kept
from cyca.runtime.progress import progress
from cyca.tasks.serving import labeler_at

log = logging.getLogger(__name__)
JUDGED_SLICES = 8  # of a volume
DETECTED_IMAGES = 300  # of a source, for a labeler to learn from


class LabelCheck:
    """The share of a model's predictions that translation leaves alone: an image's class, its pixels' or its boxes."""

    def __init__(self, path: Path, samples: Sequence[Sample], device: torch.device) -> None:
        self.detector = detector_at(path, device)
        if self.detector is None:
            self.serving = labeler_at(path, device)
            self.predictor = self.serving.predictor(samples)

    def __call__(self, before: Image, after: Image) -> float | None:
        if self.detector:
            levels = _own_range(before)
            share = share_kept(*(self.detector(_as_photo(one, levels)) for one in (before, after)))
            return share and round(share, 6)
        if before.is_measured and self.predictor.card.preprocessing.input_range is None:  # a model of 8-bit pictures
            photos = [_as_photo(one, _own_range(before)).clamp(0, 1).permute(1, 2, 0) for one in (before, after)]
            before, after = (Image((255 * one).round().byte().contiguous().numpy()) for one in photos)
        results = [self.predictor.run(torch.from_numpy(self.predictor.prepare(one))[None]) for one in (before, after)]
        old, new = map(self.serving.classes_in, results)
        return round((old == new).float().mean().item(), 6)


def _own_range(image: Image) -> AnyRange | None:
    return None if image.pixels.dtype == np.uint8 and not image.is_measured else learnt_range([some_values(image)])


def _as_photo(image: Image, levels: AnyRange | None) -> Tensor:
    pixels = torch.from_numpy(for_network(image, levels))
    return with_channels((to_signed(pixels[None], levels_of(pixels.dtype, levels)) + 1) / 2, 3)[0].permute(2, 0, 1)


def with_detections(layout: Layout, detector: Detector) -> Layout:
    """With the detector's boxes as its masks. A part of the images will do, if it is plainly a part."""
    samples = layout.samples if len(layout.samples) <= 2 * DETECTED_IMAGES else spread(layout.samples, DETECTED_IMAGES)
    found = {}
    with progress("Detecting objects", len(samples)) as advance:
        for sample in samples:
            try:
                image = read_image(sample.path)
                boxes, _, labels = detector(_as_photo(image, _own_range(image))).over(CONFIDENT)
            except CycaError as error:
                raise CycaError(f"--src: {sample.path}: {error}") from None
            things = [Thing(f"class {label}", box) for label, box in zip(labels.tolist(), boxes.tolist(), strict=True)]
            found[sample.path] = Annotation(sample, things, image.pixels.shape[:2])
            advance(len(found))
    if not any(one.things for one in found.values()):
        raise CycaError(f"--labeler finds no objects in {layout.src}. Name a detector for these images, or drop it.")
    unlabelled = [replace(sample, label=None, mask=None) for sample in layout.samples]
    return with_drawn_masks(replace(layout, samples=unlabelled), found)


def with_labels_kept(
    on_record: OnRecord, labeler: Path, layout: Layout, ranges: Intensities, device: torch.device
) -> OnRecord:
    """Judged on the files themselves, so that outputs of an earlier run get their figure too."""
    check = LabelCheck(labeler, layout.samples, device)

    def judged(record: Record) -> float | None:
        given, made = (
            in_slices(Layout("images", Path(), [Sample(str(record[name]), "")]), quiet=True) for name in ("src", "out")
        )
        pairs = spread(list(zip(given.samples, made.samples, strict=False)), JUDGED_SLICES)
        shares = [
            check(read_image(one.path), relevelled(read_image(other.path), ranges.output_range, ranges.input_range))
            for one, other in pairs
        ]
        return round(float(np.mean(known)), 6) if (known := [one for one in shares if one is not None]) else None

    def extended(record: Record) -> None:
        if "out" in record and not is_video(str(record["out"])):
            try:
                record["labels_kept"] = judged(record)
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                log.warning("%s: out of memory in --labeler, so it is not judged.", record["src"])
                record["labels_kept"] = None
        on_record(record)

    return extended


def relevelled(image: Image, levels: AnyRange | None, wanted: AnyRange | None) -> Image:
    """A generator's output in its input's range, which is the one that the labeler knows."""
    if (
        levels is None
        or wanted is None
        or levels == wanted
        or (image.pixels.dtype == np.uint8 and not image.is_measured)
    ):
        return image
    (low, span), (new_low, new_span) = ends(levels), ends(wanted)
    if len(new_low) not in (1, image.pixels.shape[2]):
        return image
    values = (image.pixels - low) * (new_span / span) + new_low
    return replace(image, pixels=values if image.is_measured else np.rint(values).astype(np.uint16))
