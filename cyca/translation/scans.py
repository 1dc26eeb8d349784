"""Translating scans. All slices of a volume, and all windows of a raster, go through one and the same function."""

import contextlib
import functools
import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from cyca.data.discovery.looks import spread
from cyca.data.layout import Sample
from cyca.errors import CycaError
from cyca.inference.folders import Job, Publish, Record
from cyca.inference.scan_jobs import Storing, holds, pieces_of, writing
from cyca.io import scans
from cyca.io.files import digest_of_bytes, digest_of_file
from cyca.io.images import Image
from cyca.io.levels import AnyRange, bands_for, ends, for_bands, for_network, learnt_range, some_values
from cyca.io.pixels import with_channels
from cyca.io.scans.base import Plane, Result, Scan
from cyca.models.checkpoints.format import Intensities
from cyca.translation.opening import AnyTranslator
from cyca.translation.runtime.fused import RunningNorms

log = logging.getLogger(__name__)
BYTES = 0, 255
TOP = 65_535  # a network is given a range in so many steps
SAMPLED_SLICES, SAMPLED_PIXELS, PATCH = 8, 2**20, 256
MARGIN, WINDOW, WINDOW_VALUES = 128, 1024, 100  # a generator with more values a pixel gets windows of half the side


def translated(
    translator: AnyTranslator, image: Image, levels: AnyRange | None, norms: RunningNorms | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The image with its range at 0 to 1, and its translation on that scale. What lay beyond the range still does."""
    unit = for_network(image, levels)
    top = 255 if unit.dtype == np.uint8 else TOP
    steps = unit if unit.dtype == np.uint8 else np.rint(unit.clip(0, 1) * TOP).astype(np.uint16)
    unit = unit / np.float32(255) if unit.dtype == np.uint8 else unit
    precision = translator.choose(translator.precisions_for(steps))
    by_band = translator.channels == 1
    parts = [np.ascontiguousarray(part) for part in np.dsplit(steps, steps.shape[2] if by_band else 1)]
    results = [translator(torch.from_numpy(one)[None], precision, norms=norms).cpu().float() for one in parts]
    if {translator.channels, translator.out_channels} <= {1, 3}:  # a scan keeps its bands
        results = [with_channels(one, parts[0].shape[2]).round() for one in results]
    made = torch.cat(results, 3)
    if made.shape[3] != steps.shape[2]:
        return unit, made[0].numpy() / top
    return unit, unit + (made[0].numpy() - steps) / top


class ScanTranslating:
    def __init__(
        self, translator: AnyTranslator, intensities: Intensities, samples: Sequence[Sample], publish: Publish
    ) -> None:
        """`samples` are those of all shards, among which a series' files are looked for."""
        self.translator, self.intensities, self.publish = translator, intensities, publish
        self._folders: dict[str, list[str]] = defaultdict(list)
        for sample in samples:
            self._folders[os.path.dirname(sample.path)].append(sample.path)
        self._series_in = functools.lru_cache(1)(self._find_series)
        self._of_series = functools.lru_cache(16)(self._series_statistics)
        self._say = functools.cache(log.info)

    def __call__(self, job: Job, kind: str, data: bytes | None = None) -> Record:
        """`data` stands in for the file."""
        path = job.sample.path
        digest = digest_of_file(path) if data is None else digest_of_bytes(data)
        with scans.open_scan(data or path, kind) as scan:
            first = scan.read(0, next(scan.windows(8)))
            self._check_bands(example := scan.image_of(first))
            if scan.series and scan.count == 1 and data is None and self._needs_sample(example):
                levels, norms = self._of_series(os.path.dirname(path), scan.series, scan.size, scan.bands)
            else:
                levels, norms = self._statistics(scan, example)
            out_levels = levels and (self.intensities.output_range or levels)
            result = self._result(job, scan, first, levels, out_levels)
            storing, is_wide = Storing(result.storage), self.translator.values_per_pixel > WINDOW_VALUES

            def work(index: int, plane: Plane) -> np.ndarray:
                if plane.gaps is not None and plane.gaps.all():
                    return storing.replaced(plane, np.zeros((*plane.stored.shape[:2], result.bands), np.float32))
                given, made = translated(self.translator, scan.image_of(plane), levels, norms)
                (low, span), (out_low, out_span) = (
                    ends(levels or BYTES, given.shape[2]),
                    ends(out_levels or BYTES, made.shape[2]),
                )
                if made.shape != given.shape:
                    return storing.replaced(plane, made * out_span + out_low)
                change = (made - given) * out_span
                if out_levels != levels:
                    change += given * (out_span - span) + (out_low - low)
                return storing.changed(plane, change)

            pieces = pieces_of(scan, work, WINDOW // (1 + is_wide), MARGIN)
            self.publish(job, digest, writing(lambda out: scan.write(out, pieces, result)))
        storing.report(path)
        return {"slices": scan.count} if scan.count > 1 else {}

    def _check_bands(self, image: Image) -> None:
        if self.translator.channels != 1:  # which takes each band by itself
            bands_for(image, for_bands((0, 1), self.translator.channels))

    def _result(self, job: Job, scan: Scan, first: Plane, levels: Any, out_levels: Any) -> Result:
        takes, gives = self.translator.channels, self.translator.out_channels
        bands = scan.bands if takes == gives or {takes, gives} == {1, 3} else gives
        if bands != scan.bands and not scan.has_bands:
            raise CycaError(f"the generator gives {bands} bands, which this file has no place for. Choose another.")
        if out_levels == levels or (bands == scan.bands and holds(first.storage, out_levels)):
            return Result(bands, job.settings)
        low, span = ends(out_levels)
        storage = scan.storage_for(float(low.min()), float((low + span).max()), first.storage)
        self._say(f"The target's values do not go into the source's type, so they are written as {storage.dtype}.")
        return Result(bands, job.settings, storage)

    def _needs_sample(self, example: Image) -> bool:
        return self.translator.has_norms or (example.is_measured and self.intensities.input_range is None)

    def _statistics(self, scan: Scan, example: Image) -> tuple[AnyRange | None, RunningNorms | None]:
        if not self._needs_sample(example):
            return self._settled([example], False)
        if scan.is_windowed:
            return self._settled(_patches(scan), True)
        images = [scan.image_of(scan.read(index)) for index in _middles(range(scan.count), SAMPLED_SLICES)]
        return self._settled(images, scan.count > 1 or images[0].gaps is not None)

    def _find_series(self, folder: str) -> dict[tuple, list[str]]:
        found = defaultdict(list)
        for path in (path for path in self._folders[folder] if scans.format_of(path) == "dicom"):
            with contextlib.suppress(CycaError), scans.open_scan(path, "dicom") as scan:
                found[scan.series, scan.size, scan.bands].append(path)
        return found

    def _series_statistics(self, folder: str, *series: object) -> tuple[AnyRange | None, RunningNorms | None]:
        images = []
        for path in _middles(self._series_in(folder)[series], SAMPLED_SLICES):
            with contextlib.suppress(CycaError), scans.open_scan(path, "dicom") as scan:  # reported in its turn
                images.append(scan.image_of(scan.read()))
        if not images:
            raise CycaError("the other files of its series cannot be read. Copy them again.")
        return self._settled(images, True)

    def _settled(self, images: list[Image], shares_norms: bool) -> tuple[AnyRange | None, RunningNorms | None]:
        """The range and the norms' statistics, from a sample."""
        levels, first = self.intensities.input_range, images[0]
        count = (
            first.pixels.shape[2]
            if self.translator.channels == 1
            else min(self.translator.channels, first.pixels.shape[2])
        )
        if first.pixels.dtype == np.uint8 and count in (1, 3):
            levels = None
        elif levels is None and first.pixels.dtype == np.uint8:
            levels = for_bands(BYTES, count)
        elif levels is None:
            levels = learnt_range([some_values(image)[:, :count] for image in images])
            self._say(
                "The generator knows no range for such values, so each scan is seen in its own. --range states one."
            )
        elif count not in (1, 3):
            levels = for_bands(levels, count)
        if not (shares_norms and self.translator.has_norms):
            return levels, None
        translated(self.translator, _montage(images), levels, norms := RunningNorms())
        norms.share = 0
        return levels, norms


def _middles[Member](members: Sequence[Member], count: int) -> list[Member]:
    """Of so many equal parts."""
    count = min(count, len(members))
    return [members[(2 * part + 1) * len(members) // (2 * count)] for part in range(count)]


def _patches(scan: Scan) -> list[Image]:
    """From all over a raster. Those with the fewest gaps come first."""
    windows = _middles(list(scan.windows(PATCH)), 197)  # a prime, so that they do not line up
    shares = [0 if (gaps := scan.read(0, window).gaps) is None else gaps.mean() for window in windows]
    best = [window for window, share in zip(windows, shares, strict=True) if share <= min(shares) + 0.1]
    return [scan.image_of(scan.read(0, window)) for window in _middles(best, SAMPLED_PIXELS // PATCH**2)]


def _montage(images: Sequence[Image]) -> Image:
    """One image with the statistics of them all, but for their gaps."""
    for side in (None, PATCH, PATCH // 4, PATCH // 16):
        squares = [one for image in images for one in _whole_squares(image, side)]
        if squares and (side or len(squares) == len(images)):
            shape = max((one.shape for one in squares), key=np.prod)
            squares = sorted((one for one in squares if one.shape == shape), key=np.mean)  # whatever the files' order
            most = max(2 * SAMPLED_PIXELS // (shape[0] * shape[1]), 2)
            return replace(images[0], pixels=np.concatenate(spread(squares, most)), gaps=None)
    return images[0]


def _whole_squares(image: Image, side: int | None) -> Iterator[np.ndarray]:
    """With no `side`, the image itself if it has no gaps."""
    height, width, _ = image.pixels.shape
    high, wide = (side, side) if side else (height, width)
    for top in range(0, height - high + 1, high):
        for left in range(0, width - wide + 1, wide):
            window = np.s_[top : top + high, left : left + wide]
            if image.gaps is None or not image.gaps[window].any():
                yield image.pixels[window]
