"""`cyca augment`: adversarial domain samples as ordinary files."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack

from cyca.api.options import TrainingOptions, make_request
from cyca.augmentation.labels import carried_files, tables_for
from cyca.augmentation.manifest import describe_samples
from cyca.augmentation.processor import Augmenting, copy_jobs
from cyca.config.options import MAX_COPIES, PathLike, parse_shard
from cyca.config.registry import AUGMENT_RECIPES
from cyca.data.selection import FilesFrom, narrowed, select
from cyca.errors import UsageError
from cyca.inference.folders import Batching, OnRecord, Summary, check_output_folder, log_summary, write_folder
from cyca.io.files import as_path
from cyca.io.journal import SIDE_FOLDER, OutputFolder
from cyca.runtime.devices import keep_freed_memory
from cyca.stages.augment_setup import sampler_for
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
    whole = select(src, None, (), options.get("exclude", ()), out, masks=options.get("masks"), splits=("train",))
    task = task_for([whole], request.model)
    whole = task.training.labelled(whole)
    wanted = {sample.path for sample in narrowed(whole, files_from, include, without=out).samples}
    layout = replace(whole, samples=[sample for sample in whole.samples if sample.path in wanted])
    sampler, checkpoint, fingerprint = sampler_for(request, task, whole, strength, copies)
    log.info("Transforms in use: %s.", ", ".join(sampler.transforms) or "none, only the ascent")

    label_of, problems = task.training.labels(whole, checkpoint.card, list(map(str, request.ignore)))
    jobs = copy_jobs(whole, layout, copies, fingerprint, {path: str(reason) for path, reason in problems})
    outputs = OutputFolder(out, [*map(str, (src, *request.files.values())), *whole.paths])
    carried = carried_files(layout, originals)
    keep_freed_memory()
    summary = write_folder(
        layout,
        jobs,
        outputs,
        lambda publish: Augmenting(sampler, checkpoint.card, label_of, request.general.seed, publish),
        "Augmenting",
        Batching(part, request.ranks, request.overwrite, on_record),
        carried,
        tables_for(whole, outputs, {*(job.target for job in jobs), *(one.relative for one in carried)}),
    )
    if request.ranks.is_main:
        describe_samples(out, checkpoint.card)
    log_summary(summary)
    log.info("Look at %s. Each sample's source and losses are in manifest.jsonl beside it.", request.out / "sheet.png")
    return summary


def _check_options(copies: int, strength: float, options: TrainingOptions) -> None:
    if not 1 <= copies <= MAX_COPIES or not 0 < strength <= 3:
        raise UsageError(f"--copies is from 1 to {MAX_COPIES}, and --strength is over 0 and up to 3.")
    if options.get("dry_run"):
        raise UsageError("augment has no dry run. Check the images with `cyca info`, or try a few with --include.")
    if options.get("ckpt") and (unused := [name for name in ("weights", "tensorboard") if options.get(name)]):
        raise UsageError(f"--{unused[0]} is for training a model, and --ckpt gives one. Drop one of them.")
