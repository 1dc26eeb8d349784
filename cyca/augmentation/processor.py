"""`augment` as jobs and a processor for the pipeline."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cyca.augmentation.labels import files_of_images
from cyca.augmentation.sampling import Sampler
from cyca.data.labels import copy_name
from cyca.data.layout import Layout, Sample
from cyca.engine.loop import seed_of
from cyca.errors import CycaError
from cyca.inference.folders import Job, Publish, Record
from cyca.inference.pipeline import Loaded
from cyca.io.files import digest_of_bytes, digest_of_file
from cyca.io.images import Image, decode, encode, read_file
from cyca.io.levels import for_network
from cyca.io.pixels import from_signed, levels_of, resize_image, to_signed
from cyca.models.checkpoints.format import ModelCard

BATCH_PIXELS = {"cpu": 2**17, "mps": 2**19, "cuda": 2**21}
BATCH_SIZES = 257, 103, 31, 7, 1  # primes, so that every Nth image still fills a batch's rows evenly


def copy_jobs(whole: Layout, part: Layout, copies: int, fingerprint: str, problems: dict[str, str]) -> list[_Copy]:
    places = {sample.path: place for place, sample in enumerate(whole.samples)}
    images, along = {sample.path: sample for sample in part.samples}.values(), files_of_images(whole)
    return [
        _Copy(
            sample,
            copy_name(sample.relative, copy),
            fingerprint,
            error=problems.get(sample.path) or problems.get(str(sample.mask)),
            more=[Job(other, copy_name(other.relative, copy), fingerprint) for other in along[sample.path]],
            copy=copy,
            place=places[sample.path],
        )
        for copy in range(copies)
        for sample in images
    ]


@dataclass(slots=True)
class _Copy(Job):
    copy: int = 0
    place: int = 0  # among all of the source's images


@dataclass
class _Context:
    job: _Copy
    image: Image
    digest: str
    label: Tensor
    content: bytes = b""
    facts: Record | None = None


class Augmenting:
    """Rounding can depend on a batch's shape and on a row's place in it. So batches are padded to one size and each
    image always takes the same row, and its bytes are the same however the work is split.
    """

    def __init__(
        self, sampler: Sampler, card: ModelCard, label_of: Callable[[Sample], Tensor], seed: int, publish: Publish
    ) -> None:
        self.sampler, self.card, self.label_of, self.seed, self.publish = sampler, card, label_of, seed, publish
        self.device = sampler.bank.device

    def load(self, job: _Copy) -> Loaded[_Context]:
        image = decode(data := read_file(job.sample.path))
        if for_network(image, self.card.preprocessing.input_range).dtype == np.float32:
            raise CycaError("the model is for scans, and this is a 16-bit picture. Give --src files of one kind.")
        return Loaded(image.pixels, job.copy, _Context(job, image, digest_of_bytes(data), self.label_of(job.sample)))

    def batch_size(self, shape: tuple[int, ...], variant: Any) -> int:
        area = max(shape[0] * shape[1], self.card.preprocessing.size[0] * self.card.preprocessing.size[1])
        return next(size for size in BATCH_SIZES if size * area <= BATCH_PIXELS[self.device.type] or size == 1)

    def run(self, pixels: Tensor, variant: int, contexts: Sequence[_Context]) -> Tensor:
        size = self.batch_size(tuple(pixels.shape[1:]), variant)
        rounds: list[dict[int, _Context]] = []
        for context in contexts:
            row = context.job.place % size
            if all(row in taken for taken in rounds):
                rounds.append({})
            next(taken for taken in rounds if row not in taken)[row] = context
        for rows in rounds:
            padding = next(iter(rows.values()))  # of this round, since earlier ones hold their results by now
            self._make(rows, [rows.get(row, padding) for row in range(size)], variant)
        return torch.zeros(len(contexts))

    def _make(self, rows: dict[int, _Context], batch: list[_Context], copy: int) -> None:
        sources, labels = (
            [one.image.pixels for one in batch],
            torch.stack([one.label for one in batch]).to(self.device),
        )
        dtype, x = torch.from_numpy(sources[0]).dtype, self._unit(sources)
        if dtype == torch.uint8 and self.card.preprocessing.channels == 3:  # grey sources are given colours too
            x = resize_image(x, 3, x.shape[2:]).contiguous()
        made, moved = self.sampler(
            x, labels, [seed_of(self.seed, copy, one.job.sample.relative) for one in batch], copy
        )
        stored = list(
            from_signed(2 * made.permute(0, 2, 3, 1).cpu() - 1, self._levels(dtype), dtype).contiguous().numpy()
        )
        for row, context in rows.items():
            context.image = replace(context.image, pixels=stored[row])
            if not context.image.lossless:  # what counts is the file as it will be read
                context.content = encode(context.image, context.image.format)
                stored[row] = decode(context.content).pixels[..., : made.shape[1]]
        before, after = (self.sampler.losses(*pair).tolist() for pair in ((x, labels), (self._unit(stored), moved)))
        for row, context in rows.items():
            context.facts = self.facts_of(context.job, before[row], after[row])

    @staticmethod
    def facts_of(job: _Copy, before: float, after: float) -> Record:
        label = {} if job.sample.label is None else {"label": job.sample.label}
        return label | {"copy": job.copy + 1, "loss_before": round(before, 6), "loss_after": round(after, 6)}

    def _levels(self, dtype: torch.dtype) -> tuple[int, int]:
        return levels_of(dtype, self.card.preprocessing.input_range)

    def _unit(self, images: list[np.ndarray]) -> Tensor:
        pixels = torch.from_numpy(np.stack(images))
        return (
            ((to_signed(pixels, self._levels(pixels.dtype)) + 1) / 2).permute(0, 3, 1, 2).contiguous().to(self.device)
        )

    def finish(self, job: _Copy, context: _Context, result: np.ndarray) -> Record:
        assert context.facts is not None
        for mask in job.more:
            self.publish(mask, digest_of_file(mask.sample.path), Path(mask.sample.path))
        content = context.content or encode(context.image, context.image.format)
        job.facts = {"src": job.sample.path} | context.facts
        self.publish(job, context.digest, content)
        return context.facts
