"""`cyca augment`: adversarial domain samples as ordinary files."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack

from cyca.api.options import TrainingOptions, make_request
from cyca.augmentation.boxes import box_files, described_by, transforms_for
from cyca.augmentation.labels import carried_files, present_in, tables_for
from cyca.augmentation.manifest import describe_samples
from cyca.augmentation.processor import Augmenting, copy_jobs
from cyca.augmentation.scans import augment_scan
from cyca.config.options import MAX_COPIES, PathLike, parse_shard
from cyca.config.registry import AUGMENT_RECIPES
from cyca.data.boxes import boxes_in
from cyca.data.boxes.drawing import with_boxes_as_masks
from cyca.data.layout import Layout
from cyca.data.selection import FilesFrom, narrowed, select
from cyca.data.slices import in_slices
from cyca.errors import UsageError
from cyca.inference.folders import Batching, OnRecord, Summary, check_output_folder, log_summary, write_folder
from cyca.inference.scan_jobs import with_scans
from cyca.io.files import as_path
from cyca.io.held_files import HeldFile
from cyca.io.journal import SIDE_FOLDER, OutputFolder
from cyca.models.checkpoints.spec import ModelSpec
from cyca.runtime.devices import keep_freed_memory
from cyca.stages.augment_setup import sampler_for
from cyca.tasks.base import Task
from cyca.tasks.choice import task_for

log = logging.getLogger(__name__)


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
    request = make_request(out / SIDE_FOLDER, options, AUGMENT_RECIPES, folder=True)
    whole = select(
        src, None, (), options.get("exclude", ()), out, masks=options.get("masks"), splits=("train",), whole=True
    )
    boxes, (task, whole, parts) = boxes_in(whole), _labelled(whole, request.model)
    wanted = {sample.path for sample in narrowed(whole, files_from, include, without=out).samples}
    layout = replace(whole, samples=[sample for sample in whole.samples if sample.path in wanted])
    sampler, checkpoint, fingerprint = sampler_for(request, task, parts, strength, copies, transforms_for(boxes, parts))
    sampler.has_boxes = bool(boxes)
    log.info("Transforms in use: %s.", ", ".join(sampler.transforms) or "none, only the ascent")

    label_of, problems = task.training.labels(parts, checkpoint.card, list(map(str, request.ignore)))
    jobs = copy_jobs(
        whole,
        layout,
        copies,
        fingerprint,
        {path.rpartition("@")[0] if isinstance(path, HeldFile) else path: str(reason) for path, reason in problems},
    )
    outputs = OutputFolder(out, [*map(str, (src, *request.files.values())), *whole.paths])
    carried = carried_files(layout, originals)
    present = present_in(whole, outputs, {*(job.target for job in jobs), *(one.relative for one in carried)})
    sound = present - {job.target for job in jobs if job.error}
    made = [*tables_for(whole, present), *box_files(boxes, sound, sampler, request.general.seed)]
    carried += described_by(
        boxes, layout, originals, {file.relative for file, _ in made} | {one.relative for one in carried}
    )
    by_path = {sample.path: sample for sample in parts.samples}
    keep_freed_memory()
    summary = write_folder(
        layout,
        jobs,
        outputs,
        lambda publish: Augmenting(
            sampler, checkpoint.card, lambda one: label_of(by_path[one.path]), request.general.seed, publish
        ),
        "Augmenting",
        Batching(part, request.ranks, request.overwrite, on_record),
        carried,
        made,
        lambda jobs, processor: with_scans(functools.partial(augment_scan, processor, by_path), jobs, processor),
    )
    if request.ranks.is_main:
        describe_samples(out, checkpoint.card)
    log_summary(summary)
    log.info("Look at %s. Each sample's source and losses are in manifest.jsonl beside it.", request.out / "sheet.png")
    return summary


def _labelled(whole: Layout, model: ModelSpec) -> tuple[Task, Layout, Layout]:
    """The files to augment, and what a model learns from: their slices, and their boxes as masks."""
    parts = in_slices(with_boxes_as_masks(whole))
    task = task_for([parts], model)
    if parts.drawn_classes:
        return task, whole, parts
    whole = task.training.labelled(whole)
    return task, whole, parts if any(sample.volume for sample in parts.samples) else whole


def _check_options(copies: int, strength: float, options: TrainingOptions) -> None:
    if not 1 <= copies <= MAX_COPIES or not 0 < strength <= 3:
        raise UsageError(f"--copies is from 1 to {MAX_COPIES}, and --strength is over 0 and up to 3.")
    if options.get("dry_run"):
        raise UsageError("augment has no dry run. Check the images with `cyca info`, or try a few with --include.")
    if options.get("ckpt") and (unused := [name for name in ("weights", "tensorboard") if options.get(name)]):
        raise UsageError(f"--{unused[0]} is for training a model, and --ckpt gives one. Drop one of them.")
