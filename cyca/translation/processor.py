"""`translate` as a processor for the pipeline."""

import contextlib
import functools
import logging
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cyca.config.options import STANDARD_STREAM
from cyca.data.layout import Sample
from cyca.errors import CycaError, UsageError
from cyca.inference.folders import Job, OnRecord, Publish, Record, Summary
from cyca.inference.pipeline import Loaded, stream
from cyca.io.files import check_replaceable, digest_of_bytes, write_whole
from cyca.io.images import Image, check_levels, decode, encode, losses_in, read_file, read_image, read_input
from cyca.models.checkpoints.format import GeneratorCheckpoint
from cyca.translation.runtime.translator import Translator

log = logging.getLogger(__name__)


class Translating:
    def __init__(
        self, translator: Translator, checkpoint: GeneratorCheckpoint, kind: str | None, publish: Publish
    ) -> None:
        self.translator, self.device, self.kind, self.publish = translator, translator.device, kind, publish
        self.intensities = checkpoint.card.preprocessing
        self.read: Callable[[str], bytes] = read_file

    def load(self, job: Job) -> Loaded[tuple[Image, str]]:
        data = self.read(job.sample.path)
        image = decode(data)
        if image.pixels.dtype == np.uint16:
            check_levels(image.pixels, self.intensities.input_range)
        return Loaded(image.pixels, self.translator.precisions_for(image.pixels), (image, digest_of_bytes(data)))

    def batch_size(self, shape: tuple[int, ...], variant: tuple[str, ...]) -> int:
        return self.translator.batch_size(shape[0], shape[1], self.translator.choose(variant))

    def run(self, pixels: Tensor, variant: tuple[str, ...], contexts: object) -> Tensor:
        levels = (self.intensities.input_range, self.intensities.output_range) if pixels.dtype == torch.uint16 else ()
        return self.translator(pixels, self.translator.choose(variant), *levels)

    def finish(self, job: Job, context: tuple[Image, str], result: np.ndarray) -> Record:
        image, digest = context
        kind = self.kind or image.format
        if lost := losses_in(image, kind):
            log.warning(
                "%s: %s cannot hold its %s. PNG or TIFF would.", job.sample.path, kind.upper(), " or ".join(lost)
            )
        self.publish(job, digest, encode(replace(image, pixels=result), kind))
        return {}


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

    read = functools.cache(read_input)
    processing = processor(lambda: _if_telling(decode(read(str(source)))), publish)
    processing.read = read
    for _, outcome in stream([Job(Sample(str(source), source.name), str(target), "")], processing):
        if isinstance(outcome, CycaError):
            raise CycaError(f"{'standard input' if str(source) == STANDARD_STREAM else source}: {outcome}")
    summary.written = 1
    if not piped:
        on_record({"src": str(source), "out": str(target)})
    return summary


def _if_telling(image: Image) -> np.ndarray | None:
    """A blank frame says nothing about precision."""
    return (
        image.pixels
        if image.pixels.dtype == np.uint8 and (image.pixels[::4, ::4] != image.pixels[0, 0]).any()
        else None
    )


def first_readable(samples: list[Sample]) -> np.ndarray | None:
    for sample in samples[:4]:
        with contextlib.suppress(CycaError, MemoryError):
            if (pixels := _if_telling(read_image(sample.path))) is not None:
                return pixels
    return None
