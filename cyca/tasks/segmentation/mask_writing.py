"""The files that `predict` writes for a segmenter: a PNG for a picture, and a volume or a raster for one of those."""

import contextlib
import os
from typing import Any

import numpy as np
import torch

from cyca.data.layout import Sample
from cyca.data.slices import TILE
from cyca.errors import CycaError
from cyca.inference.folders import Job, Publish, Record
from cyca.inference.pipeline import Loaded
from cyca.inference.predictors import Predictor
from cyca.inference.scan_jobs import pieces_of, writing
from cyca.io import scans
from cyca.io.files import digest_of_bytes, digest_of_file
from cyca.io.images import Image, decode, encode, read_input, suffix_of
from cyca.io.pixels import as_picture, levels_of
from cyca.io.scans.base import Plane
from cyca.models.checkpoints.format import SegmenterCard, StoredValues
from cyca.tasks.segmentation.mask_values import encode_mask
from cyca.tasks.segmentation.masks import overlaid


def mask_job(sample: Sample, settings: str, overlay: bool) -> Job:
    suffix, wanted = suffix_of(sample.relative), ".png"
    if kind := scans.format_of(sample.path):
        with contextlib.suppress(CycaError, MemoryError), scans.open_scan(sample.path, kind) as scan:
            wanted = scan.mask_suffix or suffix
    # The end of a name that is a DICOM UID is no extension.
    stem = sample.relative[: -len(suffix)] if suffix and not suffix[1:].isdecimal() else sample.relative
    return Job(sample, stem + wanted, settings, more=[Job(sample, f"overlays/{stem}.jpg", settings)] * overlay)


def scan_format(job: Job) -> str | None:
    return None if os.path.splitext(job.target)[1] == ".png" else scans.format_of(job.sample.path)


class MaskWriting:
    """The pipeline's processor."""

    def __init__(self, predictor: Predictor, publish: Publish, values: StoredValues | None) -> None:
        assert isinstance(predictor.card, SegmenterCard)
        self.predictor, self.device, self.publish, self.card = predictor, predictor.device, publish, predictor.card
        self.batch_size, self.run = predictor.batch_size, predictor.run
        self.values = values or StoredValues(levels=list(range(len(self.card.classes))), colours=self.card.colours)

    def load(self, job: Job) -> Loaded[tuple[np.ndarray, str]]:
        data = read_input(job.sample.path)
        pixels = self.predictor.prepare(decode(data))
        return Loaded(pixels, None, (pixels, digest_of_bytes(data)))

    def finish(self, job: Job, context: tuple[np.ndarray, str], result: np.ndarray) -> dict[str, Any]:
        pixels, digest = context
        self._publish_overlay(job, digest, pixels, result)
        self.publish(job, digest, encode_mask(result, self.values))
        return {}

    def _publish_overlay(self, job: Job, digest: str, pixels: np.ndarray, mask: np.ndarray) -> None:
        for other in job.more:
            if pixels.dtype != np.uint8:
                x = torch.from_numpy(pixels)
                low, high = levels_of(x.dtype, self.card.preprocessing.input_range)
                pixels = as_picture((x.float() - low) / (high - low)).numpy()
            self.publish(other, digest, encode(Image(overlaid(pixels, mask, self.card.colours)), "jpeg"))

    def on_scan(self, job: Job, kind: str) -> Record:
        """The overlay shows the slice or window that has least of its commonest class."""
        levels = self.values.levels or list(range(len(self.card.classes)))
        table, digest = np.array(levels, np.min_scalar_type(max(levels))), digest_of_file(job.sample.path)
        colours = (
            dict(zip(levels, self.card.colours, strict=True)) if table.dtype == np.uint8 and 255 not in levels else None
        )
        shown: list[Any] = [2.0]
        with scans.open_scan(job.sample.path, kind) as scan:

            def work(index: int, plane: Plane) -> np.ndarray:
                pixels = self.predictor.prepare(scan.image_of(plane))
                mask = self.run(torch.from_numpy(pixels)[None])[0].cpu().numpy()
                if job.more and (plain := np.bincount(mask.ravel()).max() / mask.size) < shown[0]:
                    shown[:] = plain, pixels, mask
                labels = table[mask][..., None]
                if plane.gaps is not None and kind == "geotiff" and colours:
                    labels[plane.gaps.all(2)] = 255
                return labels

            # A raster is seen at its own scale, in windows like the images that the model learnt from.
            side = max(min(*self.card.frame, 2 * TILE) // 8, 4)
            pieces = pieces_of(scan, work, 6 * side, side)
            self.publish(job, digest, writing(lambda path: scan.write_mask(path, pieces, colours, table.dtype)))
        if job.more:
            self._publish_overlay(job, digest, *shown[1:])
        return {"slices": scan.count} if scan.count > 1 else {}
