"""`translate` as a processor for the pipeline."""

import contextlib
import functools
import logging
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cyca.config.options import STANDARD_STREAM
from cyca.config.registry import FORMATS
from cyca.data.layout import Sample, folder_of
from cyca.errors import CycaError, UsageError
from cyca.inference.folders import Job, OnRecord, Publish, Record, Summary
from cyca.inference.pipeline import Loaded, attempt
from cyca.inference.precision import thumbnail
from cyca.inference.scan_jobs import with_scans
from cyca.io import scans
from cyca.io.files import check_replaceable, digest_of_bytes, write_whole
from cyca.io.images import Image, decode, encode, losses_in, read_file, read_image, read_input, suffix_of
from cyca.io.levels import bands_for, check_levels, for_bands, is_per_band, whole_range
from cyca.models.checkpoints.format import Intensities
from cyca.translation.opening import AnyTranslator
from cyca.translation.scans import ScanTranslating
from cyca.translation.steadying import Steadied

log = logging.getLogger(__name__)


class Example:
    """A thumbnail to check precisions on, of the first among a job's first images that can tell anything."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self._paths = [sample.path for sample in samples[:4]]
        self._seen: dict[str, np.ndarray | None] = {}

    def note(self, path: str, pixels: np.ndarray) -> None:
        """Then a large image need not be decoded twice. A blank frame says nothing about precision."""
        if path in self._paths:
            tells = pixels.dtype == np.uint8 and (pixels[::4, ::4] != pixels[0, 0]).any()
            self._seen[path] = thumbnail(pixels)[0].numpy() if tells else None

    def __call__(self) -> np.ndarray | None:
        for path in self._paths:
            if path not in self._seen and not scans.format_of(path):
                with contextlib.suppress(CycaError, MemoryError):
                    self.note(path, read_image(path).pixels)
            if (pixels := self._seen.get(path)) is not None:
                return pixels
        return None


class Translating:
    def __init__(
        self,
        translator: AnyTranslator,
        intensities: Intensities,
        kind: str | None,
        publish: Publish,
        example: Example,
    ) -> None:
        self.translator, self.device, self.kind, self.publish = translator, translator.device, kind, publish
        self.intensities, self.example = intensities, example
        self.read: Callable[[str], bytes] = read_file

    def load(self, job: Job) -> Loaded[tuple[Image, str]]:
        data = self.read(job.sample.path)
        image = decode(data)
        self.example.note(job.sample.path, image.pixels)
        self._check(image)
        return Loaded(image.pixels, self.translator.precisions_for(image.pixels), (image, digest_of_bytes(data)))

    def _check(self, image: Image) -> None:
        pixels, levels = image.pixels, self.intensities.input_range
        if pixels.dtype == np.float32 or pixels.shape[2] not in (1, 3):
            raise CycaError(f"{(self.kind or '').upper()} cannot hold its values or its bands. Drop --format.")
        bands_for(image, for_bands((0, 1), self.translator.channels))
        if self.translator.out_channels not in (1, 3) or (pixels.dtype == np.uint16 and is_per_band(levels)):
            raise CycaError("the generator is for scans, and this is a picture. Save it as a TIFF, and drop --format.")
        if pixels.dtype == np.uint16:
            check_levels(pixels, whole_range(levels))

    def scan_format(self, job: Job) -> str | None:
        """Under --format, a TIFF is a picture. To a generator for scans, a plain one is a scan too."""
        path = job.sample.path
        is_tiff = suffix_of(path) in FORMATS["tiff"].suffixes
        if is_tiff and self.kind not in (None, "tiff"):
            return None
        return scans.format_of(path) or ("stack" if is_tiff and is_per_band(self.intensities.input_range) else None)

    def batch_size(self, shape: tuple[int, ...], variant: tuple[str, ...]) -> int:
        return self.translator.batch_size(shape[0], shape[1], self.translator.choose(variant))

    def run(self, pixels: Tensor, variant: tuple[str, ...], contexts: object) -> Tensor:
        return self.translator(pixels, self.translator.choose(variant), *self._levels(pixels))

    def _levels(self, pixels: Tensor) -> tuple[Any, ...]:
        return (self.intensities.input_range, self.intensities.output_range) if pixels.dtype == torch.uint16 else ()

    def finish(self, job: Job, context: tuple[Image, str], result: np.ndarray) -> Record:
        image, digest = context
        kind = self.kind or image.format
        if lost := losses_in(image, kind):
            log.warning(
                "%s: %s cannot hold its %s. PNG or TIFF would.", job.sample.path, kind.upper(), " or ".join(lost)
            )
        self.publish(job, digest, encode(replace(image, pixels=result), kind))
        return {}


class InSequence(Translating):
    """Each folder holds the frames of one video. They go through the network singly and in order."""

    @functools.cached_property
    def _steadied(self) -> Steadied:
        return Steadied(self.translator)

    _folder: str | None = None

    def load(self, job: Job) -> Loaded:
        loaded = super().load(job)
        return replace(loaded, variant=(job.sample.path, folder_of(job.sample.relative), loaded.variant))

    def batch_size(self, shape: tuple[int, ...], variant: Any) -> int:
        return 1

    def run(self, pixels: Tensor, variant: Any, contexts: object) -> Tensor:
        _, folder, allowed = variant
        if folder != self._folder:
            self._steadied.forget()
        self._folder = folder
        return self._steadied(pixels, self.translator.choose(allowed), *self._levels(pixels))


def _deliver(target: Path, job: Job, digest: str, content: Any) -> None:
    if callable(content):  # a scan's library writes to a file
        with tempfile.TemporaryDirectory() as folder:
            content(file := f"{folder}/scan")
            content = Path(file).read_bytes()
    if str(target) == STANDARD_STREAM:
        sys.stdout.buffer.write(content)
        sys.stdout.buffer.flush()
    else:
        write_whole(target, content)


def through_pipe(
    source: Path,
    target: Path,
    processor: Callable[..., Translating],
    overwrite: bool,
    on_record: OnRecord,
    settings: str,
) -> Summary:
    piped, summary = str(target) == STANDARD_STREAM, Summary(target)
    if not piped:
        check_replaceable(target, overwrite)
    elif sys.stdout.isatty():
        raise UsageError("--out -: an image cannot be shown on a terminal. Redirect it, as in > out.png.")

    sample, publish = Sample(str(source), source.name), functools.partial(_deliver, target)
    processing = processor(Example([sample]), publish)
    processing.read = functools.cache(read_input)  # it is read again if memory runs out

    def on_scan(job: Job, kind: str) -> Record:
        translating = ScanTranslating(processing.translator, processing.intensities, [], publish)
        return translating(job, kind, processing.read(sample.path))

    def kind_of(job: Job) -> str | None:
        data = attempt(processing.read, sample.path)
        return scans.format_of(data) if isinstance(data, bytes) and processing.kind in (None, "tiff") else None

    for _, outcome in with_scans(on_scan, [Job(sample, str(target), settings)], processing, kind_of):
        if isinstance(outcome, CycaError):
            raise CycaError(f"{'standard input' if str(source) == STANDARD_STREAM else source}: {outcome}")
    summary.written = 1
    if not piped:
        on_record({"src": str(source), "out": str(target)})
    return summary
