"""`translate` as a processor for the pipeline."""

import contextlib
import functools
import logging
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cyca.config.options import STANDARD_STREAM
from cyca.data.layout import Sample, folder_of
from cyca.errors import CycaError, UsageError
from cyca.inference.folders import Job, OnRecord, Publish, Record, Summary
from cyca.inference.pipeline import Loaded, stream
from cyca.inference.precision import thumbnail
from cyca.io.files import check_replaceable, digest_of_bytes, write_whole
from cyca.io.images import Image, check_levels, decode, encode, losses_in, read_file, read_image, read_input
from cyca.models.checkpoints.format import Intensities
from cyca.translation.opening import AnyTranslator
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
            if path not in self._seen:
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
        if image.pixels.dtype == np.uint16:
            check_levels(image.pixels, self.intensities.input_range)
        return Loaded(image.pixels, self.translator.precisions_for(image.pixels), (image, digest_of_bytes(data)))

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


def through_pipe(
    source: Path, target: Path, processor: Callable[..., Translating], overwrite: bool, on_record: OnRecord
) -> Summary:
    piped, summary = str(target) == STANDARD_STREAM, Summary(target)
    if not piped:
        check_replaceable(target, overwrite)
    elif sys.stdout.isatty():
        raise UsageError("--out -: an image cannot be shown on a terminal. Redirect it, as in > out.png.")

    def publish(job: Job, digest: str, content: bytes) -> None:
        if piped:
            sys.stdout.buffer.write(content)
            sys.stdout.buffer.flush()
        else:
            write_whole(target, content)

    sample = Sample(str(source), source.name)
    processing = processor(Example([sample]), publish)
    processing.read = functools.cache(read_input)  # it is read again if memory runs out
    for _, outcome in stream([Job(sample, str(target), "")], processing):
        if isinstance(outcome, CycaError):
            raise CycaError(f"{'standard input' if str(source) == STANDARD_STREAM else source}: {outcome}")
    summary.written = 1
    if not piped:
        on_record({"src": str(source), "out": str(target)})
    return summary
