"""`cyca augment`: adversarial domain samples as ordinary files."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor

from cyca.augmentation.labels import carried_files, files_of_images, tables_for
from cyca.augmentation.manifest import describe_samples
from cyca.augmentation.sampling import Sampler
from cyca.config.options import MAX_COPIES, PathLike, parse_shard
from cyca.data.labels import class_indices, copy_name, labelled_items
from cyca.data.layout import Item, Layout, for_segmenter
from cyca.data.masks import Masks, has_masks
from cyca.data.selection import FilesFrom, narrowed, select
from cyca.engine.loop import seed_of
from cyca.errors import UsageError
from cyca.inference.folders import (
    Job,
    OnRecord,
    Publish,
    Record,
    Summary,
    check_output_folder,
    log_summary,
    write_folder,
)
from cyca.inference.pipeline import Loaded
from cyca.io.files import as_path, digest_of_bytes, digest_of_file
from cyca.io.images import Picture, check_levels, decode, encode, read_file
from cyca.io.journal import SIDE_FOLDER, OutputFolder
from cyca.io.pixels import FULL_RANGE, from_signed, resize_image, to_signed
from cyca.methods.ascent import Ascent
from cyca.methods.recipes import AUGMENT_RECIPES, ascent_defaults
from cyca.models.checkpoints.format import ModelCard, SegmenterCard
from cyca.runtime.devices import keep_freed_memory
from cyca.tasks.segmentation import resize_labels
from cyca.workflows.augment_setup import sampler_for
from cyca.workflows.plans import TrainingOptions, checked, make_plan

log = logging.getLogger(__name__)
BATCH_PIXELS = {"cpu": 2**17, "mps": 2**19, "cuda": 2**21}
BATCH_SIZES = 257, 103, 31, 7, 1  # primes, so that every Nth image still fills a batch's rows evenly


def augment(
    src: PathLike,
    out: PathLike,
    *,
    copies: int = 3,
    strength: float = 1.0,
    originals: bool = False,
    files_from: FilesFrom | None = None,
    include: Sequence[str] = (),
    shard: str | None = None,
    on_record: OnRecord = lambda record: None,
    **options: Unpack[TrainingOptions],
) -> Summary:
    """Write `copies` samples of each labelled image. An image that fails is listed in the summary's `failed`."""
    _check_options(copies, strength, options)
    src, out, part = as_path(src), as_path(out), parse_shard(shard)
    check_output_folder(out, src)
    if options.get("ckpt"):
        options["ckpt"] = as_path(str(options["ckpt"]))
    plan = make_plan(out / SIDE_FOLDER, options, AUGMENT_RECIPES, folder=True)
    settings = checked(Ascent, ascent_defaults(plan.general.recipe, strength) | plan.method)
    whole = select(src, None, (), options.get("exclude", ()), out, masks=options.get("masks"), splits=("train",))
    whole = _labelled(whole, src)
    wanted = {item.path for item in narrowed(whole, files_from, include, without=out).items}
    layout = replace(whole, items=[item for item in whole.items if item.path in wanted])
    sampler, checkpoint, fingerprint = sampler_for(plan, src, whole, settings, strength, copies)
    log.info("Styles in use: %s.", ", ".join(sampler.families) or "none, only the ascent")

    label_of, problems = _labels(whole, checkpoint.card, list(map(str, options.get("ignore") or ())))
    jobs = _jobs(whole, layout, copies, fingerprint, problems)
    outputs = OutputFolder(
        out, [str(options.get("ckpt")), str(src), *(one.path for one in (*whole.items, *whole.companions))]
    )
    carried = carried_files(layout, originals)
    keep_freed_memory()
    summary = write_folder(
        layout,
        jobs,
        outputs,
        lambda publish: _Augmenting(sampler, checkpoint.card, label_of, plan.general.seed, publish),
        label="Augmenting",
        shard=part,
        ranks=plan.ranks,
        overwrite=options.get("overwrite", False),
        on_record=on_record,
        carried=carried,
        made=tables_for(whole, outputs, {*(job.target for job in jobs), *(one.relative for one in carried)}),
    )
    if plan.ranks.is_main:
        describe_samples(out, checkpoint.card)
    log_summary(summary)
    log.info("Look at %s. Each sample's source and losses are in manifest.jsonl beside it.", plan.out / "sheet.png")
    return summary


def _check_options(copies: int, strength: float, options: TrainingOptions) -> None:
    if not 1 <= copies <= MAX_COPIES or not 0 < strength <= 3:
        raise UsageError(f"--copies is from 1 to {MAX_COPIES}, and --strength is over 0 and up to 3.")
    if options.get("dry_run"):
        raise UsageError("augment has no dry run. Check the images with `cyca info`, or try a few with --include.")
    if options.get("ckpt") and (unused := [name for name in ("weights", "tensorboard") if options.get(name)]):
        raise UsageError(f"--{unused[0]} is for training a model, and --ckpt gives one. Drop one of them.")


def _labelled(layout: Layout, src: Path) -> Layout:
    if not has_masks(layout):
        return replace(layout, items=labelled_items(replace(layout, unreadable=[]), src))
    carried = {item.path for item in layout.companions}
    if not any(item.mask in carried for item in layout.items):
        raise UsageError(f"--src: the masks lie outside {src}. Name their folder with --masks.")
    return replace(layout, items=for_segmenter(layout))


def _jobs(whole: Layout, part: Layout, copies: int, fingerprint: str, problems: dict[str, str]) -> list[_Sample]:
    places = {item.path: place for place, item in enumerate(whole.items)}
    images, along = {item.path: item for item in part.items}.values(), files_of_images(whole)
    return [
        _Sample(
            item,
            copy_name(item.relative, copy),
            fingerprint,
            error=problems.get(item.path) or problems.get(str(item.mask)),
            more=[Job(other, copy_name(other.relative, copy), fingerprint) for other in along[item.path]],
            copy=copy,
            place=places[item.path],
        )
        for copy in range(copies)
        for item in images
    ]


def _labels(layout: Layout, card: ModelCard, ignored: list[str]) -> tuple[Callable[[Item], Tensor], dict[str, str]]:
    """How to get an image's label, and what is wrong with any."""
    if not isinstance(card, SegmenterCard):
        indices = dict(zip(layout.items, class_indices(layout.items, card.classes), strict=True))
        return lambda item: torch.tensor(indices[item]), {}
    masks = Masks([layout]).interpret([*card.ignore, *ignored], card.classes)
    problems = {path: str(reason) for path, reason in masks.problems}
    return lambda item: resize_labels(torch.from_numpy(masks.read(item))[None], card.preprocessing.size)[0], problems


@dataclass(slots=True)
class _Sample(Job):
    copy: int = 0
    place: int = 0  # among all of the source's images


@dataclass
class _Context:
    job: _Sample
    picture: Picture
    digest: str
    label: Tensor
    content: bytes = b""
    facts: Record | None = None


class _Augmenting:
    """The pipeline's stages.

    Rounding can depend on a batch's shape and on a row's place in it. So batches are padded to one size and each image
    always takes the same row, and its bytes are the same however the work is split.
    """

    def __init__(
        self, sampler: Sampler, card: ModelCard, label_of: Callable[[Item], Tensor], seed: int, publish: Publish
    ) -> None:
        self.sampler, self.card, self.label_of, self.seed, self.publish = sampler, card, label_of, seed, publish
        self.device = sampler.bank.device

    def load(self, job: _Sample) -> Loaded[_Context]:
        picture = decode(data := read_file(job.item.path))
        if picture.pixels.dtype == np.uint16:
            check_levels(picture.pixels, self.card.preprocessing.input_range)
        return Loaded(picture.pixels, job.copy, _Context(job, picture, digest_of_bytes(data), self.label_of(job.item)))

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
            [one.picture.pixels for one in batch],
            torch.stack([one.label for one in batch]).to(self.device),
        )
        dtype, x = torch.from_numpy(sources[0]).dtype, self._unit(sources)
        if dtype == torch.uint8 and self.card.preprocessing.channels == 3:  # grey sources are given colours too
            x = resize_image(x, 3, x.shape[2:]).contiguous()
        made = self.sampler(x, labels, [seed_of(self.seed, copy, one.job.item.relative) for one in batch], copy)
        stored = list(
            from_signed(2 * made.permute(0, 2, 3, 1).cpu() - 1, self._levels(dtype), dtype).contiguous().numpy()
        )
        for row, context in rows.items():
            context.picture = replace(context.picture, pixels=stored[row])
            if not context.picture.lossless:  # what counts is the file as it will be read
                context.content = encode(context.picture, context.picture.format)
                stored[row] = decode(context.content).pixels[..., : made.shape[1]]
        before, after = (self.sampler.losses(one, labels).tolist() for one in (x, self._unit(stored)))
        for row, context in rows.items():
            label = {} if context.job.item.label is None else {"label": context.job.item.label}
            context.facts = label | {
                "copy": copy + 1,
                "loss_before": round(before[row], 6),
                "loss_after": round(after[row], 6),
            }

    def _levels(self, dtype: torch.dtype) -> tuple[int, int]:
        return (dtype == torch.uint16 and self.card.preprocessing.input_range) or FULL_RANGE[dtype]

    def _unit(self, images: list[np.ndarray]) -> Tensor:
        pixels = torch.from_numpy(np.stack(images))
        return (
            ((to_signed(pixels, self._levels(pixels.dtype)) + 1) / 2).permute(0, 3, 1, 2).contiguous().to(self.device)
        )

    def finish(self, job: _Sample, context: _Context, result: np.ndarray) -> Record:
        assert context.facts is not None
        for mask in job.more:
            self.publish(mask, digest_of_file(mask.item.path), Path(mask.item.path))
        content = context.content or encode(context.picture, context.picture.format)
        job.facts = {"src": job.item.path} | context.facts
        self.publish(job, context.digest, content)
        return context.facts
