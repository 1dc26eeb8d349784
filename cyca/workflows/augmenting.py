"""`cyca augment`: adversarial domain samples as ordinary files."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor

from cyca.checkpoints.format import ModelCard, SegmenterCard
from cyca.data.images import Picture, check_levels, decode, encode, read_file
from cyca.data.labels import class_indices, copy_name, labelled_items
from cyca.data.layout import Item, Layout
from cyca.data.legends import find_class_list
from cyca.data.masks import Masks, has_masks
from cyca.data.outputs import SIDE_FOLDER, OutputFolder
from cyca.data.selection import FilesFrom, select
from cyca.devices import keep_freed_memory
from cyca.errors import UsageError
from cyca.files import as_path, digest_of_bytes, digest_of_file
from cyca.inference.pipeline import Loaded
from cyca.methods.ascent import Ascent
from cyca.methods.recipes import AUGMENT_RECIPES, ascent_defaults
from cyca.methods.sampling import Sampler
from cyca.nets.pixels import FULL_RANGE, conformed, from_signed, to_signed
from cyca.settings import MAX_COPIES, PathLike, parse_shard
from cyca.tasks.segmentation import sampled
from cyca.training.loop import seed_of
from cyca.workflows.augment_manifest import describe_samples
from cyca.workflows.augment_setup import sampler_for
from cyca.workflows.folders import (
    Job,
    OnRecord,
    Publish,
    Record,
    Summary,
    check_output_folder,
    log_summary,
    write_folder,
)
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
    if not 1 <= copies <= MAX_COPIES or not 0 < strength <= 3:
        raise UsageError(f"--copies is from 1 to {MAX_COPIES}, and --strength is over 0 and up to 3.")
    src, out, part = as_path(src), as_path(out), parse_shard(shard)
    check_output_folder(out, src)
    if options.get("ckpt"):
        options["ckpt"] = as_path(str(options["ckpt"]))
    plan = make_plan(out / SIDE_FOLDER, options, AUGMENT_RECIPES, folder=True)
    settings = checked(Ascent, ascent_defaults(plan.general.recipe, strength) | plan.method)
    exclude, stated_masks = options.get("exclude", ()), options.get("masks")
    whole = _labelled(select(src, exclude=exclude, without=out, masks=stated_masks, splits=("train",)), src)
    wanted = (
        {item.path for item in select(src, files_from, include, exclude, out, masks=stated_masks).items}
        if files_from or include
        else None
    )
    layout = replace(whole, items=[item for item in whole.items if wanted is None or item.path in wanted])
    sampler, checkpoint, fingerprint = sampler_for(plan, src, whole, settings, strength, copies)
    log.info("Styles in use: %s.", ", ".join(sampler.families) or "none, only the ascent")

    label_of, problems = _labels(whole, checkpoint.card)
    relatives, places = (
        {item.path: item for item in whole.companions},
        {item.path: n for n, item in enumerate(whole.items)},
    )
    jobs = []
    for copy in range(copies):
        for item in {item.path: item for item in layout.items}.values():
            masks = [relatives[item.mask]] if item.mask in relatives else []
            more = [Job(mask, copy_name(mask.relative, copy), fingerprint) for mask in masks]
            error = problems.get(item.path) or problems.get(str(item.mask))
            jobs.append(
                _Sample(
                    item,
                    copy_name(item.relative, copy),
                    fingerprint,
                    error=error,
                    more=more,
                    copy=copy,
                    place=places[item.path],
                )
            )
    inputs = [str(options.get("ckpt")), str(src), *(item.path for item in (*whole.items, *whole.companions))]
    keep_freed_memory()
    summary = write_folder(
        layout,
        jobs,
        OutputFolder(out, inputs),
        lambda publish: _Augmenting(sampler, checkpoint.card, label_of, plan.general.seed, publish),
        label="Augmenting",
        shard=part,
        ranks=plan.ranks,
        overwrite=options.get("overwrite", False),
        on_record=on_record,
        carried=_carried(layout, relatives, originals),
        made=_table_for(layout, copies, originals),
    )
    if plan.ranks.leads:
        describe_samples(out, checkpoint.card)
    log_summary(summary)
    log.info("Look at %s. Each sample's source and losses are in manifest.jsonl beside it.", plan.out / "sheet.png")
    return summary


def _labelled(layout: Layout, src: Path) -> Layout:
    if not has_masks(layout):
        return replace(layout, items=labelled_items(replace(layout, unreadable=[]), src))
    if not layout.companions:
        raise UsageError(f"--src: the masks lie outside {src}. Name the folder that holds both, and use --include.")
    return layout


def _labels(layout: Layout, card: ModelCard) -> tuple[Callable[[Item], Tensor], dict[str, str]]:
    """How to get an image's label, and what is wrong with any."""
    if not isinstance(card, SegmenterCard):
        indices = dict(zip(layout.items, class_indices(layout.items, card.classes), strict=True))
        return lambda item: torch.tensor(indices[item]), {}
    masks = Masks([layout]).interpret(card.ignore, card.classes)
    problems = {path: str(reason) for path, reason in masks.problems}
    return lambda item: sampled(torch.from_numpy(masks.read(item))[None], card.preprocessing.size)[0], problems


def _carried(layout: Layout, companions: dict[str, Item], originals: bool) -> list[Item]:
    masks = [companions[item.mask] for item in layout.items if item.mask in companions]
    names = find_class_list(layout.root, masks[0].path) if masks else None
    return [*([Item(str(names), names.name)] if names else []), *([*layout.items, *masks] if originals else [])]


def _table_for(layout: Layout, copies: int, originals: bool) -> list[tuple[Item, bytes]]:
    if layout.table is None:
        return []
    rows = [(item.row or 0, item.relative) for item in layout.items]
    named = rows * originals + [(row, copy_name(relative, copy)) for copy in range(copies) for row, relative in rows]
    return [(Item(str(layout.table.file), layout.table.file.name), layout.table.with_paths(named))]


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
            x = conformed(x, 3, x.shape[2:]).contiguous()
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
