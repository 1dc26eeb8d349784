"""`cyca translate`: images in another domain's style, with a generator."""

import functools
import json
import logging
import os
from collections.abc import Callable, Generator, Sequence
from pathlib import Path

from cyca.config.options import (
    MIN_TILE,
    STANDARD_STREAM,
    BatchNormStatistics,
    PathLike,
    Precision,
    parse_format,
    parse_shard,
)
from cyca.config.registry import FORMAT_OF_SUFFIX, FORMATS, SCAN_OF_SUFFIX
from cyca.data.boxes import boxes_in
from cyca.data.boxes.base import Output
from cyca.data.labels import natural_key
from cyca.data.layout import Layout, Sample, folder_of
from cyca.data.selection import FilesFrom, select
from cyca.data.tables import TABLE_SUFFIXES
from cyca.errors import UsageError
from cyca.inference.folders import (
    Batching,
    Job,
    OnRecord,
    Publish,
    Record,
    Summary,
    check_output_folder,
    log_summary,
    write_folder,
)
from cyca.inference.pipeline import attempt
from cyca.inference.precision import float_type
from cyca.inference.scan_jobs import with_scans
from cyca.io import scans
from cyca.io.files import (
    as_path,
    digest_of_bytes,
    digest_of_file,
    run_folder,
)
from cyca.io.images import (
    has_image_suffix,
    suffix_of,
)
from cyca.io.journal import OutputFolder
from cyca.io.videos import CONTAINERS, is_video, require_library, written_name
from cyca.models.checkpoints.spec import ModelSpec
from cyca.runtime.distributed import Ranks
from cyca.translation.opening import AnyTranslator, open_generator
from cyca.translation.processor import Example, InSequence, Translating, through_pipe
from cyca.translation.scans import ScanTranslating

log = logging.getLogger(__name__)


def translate(
    src: PathLike | None = None,
    ckpt: PathLike | None = None,
    out: PathLike | None = None,
    *,
    labeler: PathLike | None = None,
    masks: PathLike | None = None,
    files_from: FilesFrom | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    shard: str | None = None,
    format: str | None = None,
    sequence: bool = False,
    precision: Precision = "auto",
    tile: int | None = None,
    range: str | None = None,
    key: str | None = None,
    batch_norm: BatchNormStatistics | None = None,
    values: str | None = None,
    trust: bool | None = None,
    device: str = "auto",
    overwrite: bool = False,
    on_record: OnRecord = lambda record: None,
) -> Summary:
    """Translate a folder, a list, one image or one video. The arguments are the command's options.

    `on_record` is called for each image, in order, with what `--json` prints. An image that fails does not raise: it
    is listed in the summary's `failed`.
    """
    if ckpt is None:
        raise UsageError("Name the generator with --ckpt.")
    part, kind, spec = parse_shard(shard), parse_format(format), ModelSpec(ckpt, key, range, trust=trust)
    ranks, ckpt = Ranks.join(spec.device_for(device)), spec.path
    _check_options(tile, precision, ranks, sequence and (part.total > 1 or ranks.count > 1))
    source = None if src is None else as_path(src)
    target, to_folder, kind = _destination(source, out, kind)
    translator_for, intensities, stated, _ = open_generator(spec, ranks.device, precision, tile, batch_norm, values)

    def processor(example: Example, publish: Publish, images: int = 1) -> Translating:
        processing = InSequence if sequence else Translating
        return processing(translator_for(example, images), intensities, kind, publish, example)

    settings = [digest_of_file(ckpt), stated, key, kind, precision, tile]
    if STANDARD_STREAM in (str(source), str(target)):
        assert source is not None
        _check_pipe(source, labeler, ranks)
        return through_pipe(source, target, processor, overwrite, on_record, json.dumps(settings))

    layout = select(
        source, files_from, include, exclude, without=target if to_folder else None, masks=masks, whole=True
    )
    jobs = _jobs(
        layout, settings, sequence, lambda one: _renamed(one.relative, kind, one.path) if to_folder else target.name
    )
    inputs = [str(ckpt), str(source), *layout.paths]
    outputs = OutputFolder(target, inputs) if to_folder else OutputFolder(target.parent, inputs, run_folder(target))
    tables = dict([*_tables_for(layout, kind), *_boxes_for(layout, jobs, outputs if to_folder else None)])
    carried = [sample for sample in layout.sidecars if sample not in tables]
    _announce_sidecars(carried)
    if labeler is not None:
        from cyca.translation.label_check import with_labels_kept  # it brings in all of the tasks

        on_record = with_labels_kept(on_record, as_path(labeler), layout, intensities, ranks.device)
    summary = write_folder(
        layout,
        jobs,
        outputs,
        functools.partial(processor, Example(layout.samples), images=len(jobs)),
        "Translating",
        Batching(part, ranks, overwrite, on_record),
        carried,
        list(tables.items()),
        functools.partial(_images_then_videos, layout, translator_for, outputs.side),
    )
    summary.out = target
    log_summary(summary, "file" if any(is_video(job.sample.path) for job in jobs) else "image")
    return summary


def _check_options(tile: int | None, precision: Precision, ranks: Ranks, splits_sequence: bool) -> None:
    if splits_sequence:
        raise UsageError("--sequence takes frames in order, in one process. Give each run its folders with --include.")
    if tile is not None and tile < MIN_TILE:
        raise UsageError(f"--tile: {tile} is too small. Use {MIN_TILE} or more.")
    if precision != "auto":
        float_type(precision, ranks.device)


def _check_pipe(source: Path, labeler: PathLike | None, ranks: Ranks) -> None:
    ranks.refuse_sharing("An image in a pipe")
    if is_video(str(source)):
        raise UsageError("--out -: a video cannot go through a pipe. Name a file.")
    if labeler is not None:
        raise UsageError("--labeler compares files. Name them with --src and --out, or drop it.")


def _jobs(layout: Layout, settings: list, sequence: bool, target_of: Callable[[Sample], str]) -> list[Job]:
    """Videos come last."""
    fingerprint, samples = digest_of_bytes(json.dumps(settings + ["sequence"] * sequence).encode()), layout.distinct
    if sequence:
        samples.sort(key=lambda sample: (folder_of(sample.relative), natural_key(sample.relative.lower())))
    samples.sort(key=lambda sample: is_video(sample.path))
    return [Job(sample, target_of(sample), fingerprint) for sample in samples]


def _images_then_videos(
    layout: Layout, translator_for: Callable[..., AnyTranslator], side: Path, jobs: list[Job], processor: Translating
) -> Generator[tuple[Job, object]]:
    def translated(job: Job) -> Record:
        require_library()
        from cyca.translation.videos import translate_video

        return translate_video(job, translator_for, side, processor.publish)

    images = [job for job in jobs if not is_video(job.sample.path)]
    on_scan = ScanTranslating(processor.translator, processor.intensities, layout.distinct, processor.publish)
    yield from with_scans(on_scan, images, processor, processor.scan_format)
    for job in jobs[len(images) :]:
        yield job, attempt(translated, job)


def _destination(source: Path | None, out: PathLike | None, kind: str | None) -> tuple[Path, bool, str | None]:
    """Where to write, whether that is a folder, and in which format."""
    from_pipe = str(source) == STANDARD_STREAM
    one_image = from_pipe or (source is not None and source.is_file() and source.suffix.lower() not in TABLE_SUFFIXES)
    target = _default_out(source, one_image, kind) if out is None else as_path(out)
    named = None if target.is_dir() else FORMAT_OF_SUFFIX.get(target.suffix.lower())
    if one_image and (out is None or str(target) == STANDARD_STREAM):
        return target, False, kind
    if one_image and not target.is_dir() and (named or is_video(target.name)):
        _check_kinds(source, target)
    if one_image and not from_pipe and not target.is_dir() and _names_scan(source, target):
        return target, False, kind
    if one_image and is_video(target.name) and not target.is_dir():
        return target, False, kind
    if one_image and named:
        if kind not in (None, named):
            raise UsageError(f"--format {kind} does not go with --out {target}. Drop one of them.")
        return target, False, named
    if from_pipe or str(target) == STANDARD_STREAM:
        raise UsageError("A pipe carries one image. Use --src - or an image file, with --out - or a name like out.png.")
    check_output_folder(target, source)
    return target, True, kind


def _names_scan(source: Path | None, target: Path) -> bool:
    """Whether --out is the file for a scan, which keeps its format. A TIFF may also become a picture."""
    given, wanted = suffix_of(str(source)), suffix_of(target.name)
    kind = scans.format_of(str(source))
    if wanted in FORMATS["tiff"].suffixes and kind in (None, "stack", "geotiff"):
        return False
    if kind in ("stack", "geotiff", None):
        kind, is_other = None, wanted in SCAN_OF_SUFFIX
    else:
        is_other = has_image_suffix(wanted and target.name) and (
            wanted != given if kind == "nifti" else SCAN_OF_SUFFIX.get(wanted) != kind
        )
    if is_other:
        raise UsageError(f"--out: {source} cannot be written as {target.name}. Give it the same extension.")
    return kind is not None and wanted in SCAN_OF_SUFFIX


def _check_kinds(source: Path | None, target: Path) -> None:
    if is_video(str(source)) and target.suffix.lower() not in CONTAINERS:
        raise UsageError(f"--out: a video cannot be written as {target.name}. Name a folder, or an .mp4 or .mkv file.")
    if is_video(target.name) and not is_video(str(source)):
        raise UsageError(f"--out: {target.name} is a video's name, and --src is an image. Name an image file.")


def _default_out(source: Path | None, one_image: bool, kind: str | None) -> Path:
    if source is None:
        raise UsageError("Name the images with --src, or use --files-from with --out.")
    if str(source) == STANDARD_STREAM:
        return source
    source = source.resolve() if source.name in ("", "..") else source
    stem = source.name if source.is_dir() else source.name[: -len(suffix_of(source.name)) or None]
    return source.with_name(
        _renamed(f"{stem}-translated{source.name[len(stem) :]}", kind) if one_image else f"{stem}-translated"
    )


def _keeps_format(relative: str, path: str) -> bool:
    return suffix_of(relative) not in FORMAT_OF_SUFFIX and (
        suffix_of(relative) in SCAN_OF_SUFFIX or bool(scans.format_of(path))
    )


def _renamed(relative: str, kind: str | None, path: str = "") -> str:
    if is_video(relative):
        return written_name(relative)
    if kind is None or suffix_of(relative) in FORMATS[kind].suffixes or _keeps_format(relative, path):
        return relative
    return (os.path.splitext(relative)[0] if suffix_of(relative) in FORMAT_OF_SUFFIX else relative) + FORMATS[
        kind
    ].suffixes[0]


def _tables_for(layout: Layout, kind: str | None) -> list[tuple[Sample, bytes]]:
    """A list or CSV goes into the output folder too, naming the outputs. One inside a folder is copied if it can be."""
    if table := layout.table:
        renamed = [(sample.row, _renamed(sample.relative, kind)) for sample in layout.samples if sample.row is not None]
        return [(Sample(str(table.file), table.file.name), table.with_paths(renamed))]
    return [
        (
            file,
            inner.with_paths(
                sorted((rows[one.path], _renamed(one.relative, kind)) for one in layout.samples if one.path in rows)
            ),
        )
        for file, inner, rows in layout.inner_tables
        if kind is not None and file in layout.sidecars
    ]


def _boxes_for(layout: Layout, jobs: list[Job], outputs: OutputFolder | None) -> list[tuple[Sample, bytes]]:
    """Annotations that name images are written anew if the names change, and YOLO's settings if they lead back."""
    is_renamed = any(job.target != job.sample.relative for job in jobs)
    has_settings = any(sample.relative.lower().endswith((".yaml", ".yml")) for sample in layout.sidecars)
    if outputs is None or not (is_renamed or has_settings):
        return []
    made = [Output(job.sample, job.target) for job in jobs]
    return [file for found in boxes_in(layout) if is_renamed or found.name == "YOLO" for file in found.files_for(made)]


def _announce_sidecars(carried: list[Sample]) -> None:
    if places := sorted({sample.relative.partition("/")[0] for sample in carried}):
        log.info("Carried over as they are: %s%s.", ", ".join(places[:6]), ", ..." * (len(places) > 6))
