"""`cyca translate`: restyle images with a generator."""

import contextlib
import functools
import json
import logging
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cyca.config.options import (
    FORMAT_OF_SUFFIX,
    MIN_TILE,
    STANDARD_STREAM,
    SUFFIXES,
    BatchNormStatistics,
    PathLike,
    Precision,
    parse_format,
    parse_shard,
)
from cyca.data.layout import Item, Layout
from cyca.data.selection import FilesFrom, select
from cyca.data.tables import TABLE_SUFFIXES
from cyca.errors import CycaError, UsageError, is_out_of_memory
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
from cyca.inference.pipeline import Loaded, stream
from cyca.inference.precision import float_type
from cyca.io.files import (
    as_path,
    check_replaceable,
    digest_of_bytes,
    digest_of_file,
    run_folder,
    write_whole,
)
from cyca.io.images import (
    Picture,
    check_levels,
    decode,
    encode,
    losses_in,
    read_file,
    read_input,
    read_picture,
    suffix_of,
)
from cyca.io.journal import OutputFolder
from cyca.models.checkpoints.format import GeneratorCheckpoint, load_generator
from cyca.runtime.distributed import Ranks
from cyca.translation.runtime.translator import Translator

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
    precision: Precision = "auto",
    tile: int | None = None,
    range: str | None = None,
    key: str | None = None,
    batch_norm: BatchNormStatistics | None = None,
    device: str = "auto",
    overwrite: bool = False,
    on_record: OnRecord = lambda record: None,
) -> Summary:
    """Restyle a folder, a list or one image. The arguments are the command's options.

    `on_record` is called for each image, in order, with what `--json` prints. An image that fails does not raise: it
    is listed in the summary's `failed`.
    """
    if ckpt is None:
        raise UsageError("Name the generator with --ckpt.")
    if tile is not None and tile < MIN_TILE:
        raise UsageError(f"--tile: {tile} is too small. Use {MIN_TILE} or more.")
    part, kind, ranks, ckpt = parse_shard(shard), parse_format(format), Ranks.join(device), as_path(ckpt)
    if precision != "auto":
        float_type(precision, ranks.device)
    source = None if src is None else as_path(src)
    target, to_folder, kind = _destination(source, out, kind)
    checkpoint = _generator(ckpt, key, batch_norm, range)

    def processor(sample: Callable[[], np.ndarray | None], publish: Publish) -> _TranslateProcessor:
        return _TranslateProcessor(
            Translator(checkpoint.network, ranks.device, precision, tile, sample), checkpoint, kind, publish
        )

    if STANDARD_STREAM in (str(source), str(target)):
        assert source is not None
        ranks.refuse_sharing("An image in a pipe")
        if labeler is not None:
            raise UsageError("--labeler compares files. Name them with --src and --out, or drop it.")
        return _through_pipe(source, target, processor, overwrite, on_record)

    layout = select(source, files_from, include, exclude, without=target if to_folder else None, masks=masks)
    settings = [digest_of_file(ckpt), checkpoint.card.model_dump(mode="json"), key, kind, precision, tile]
    jobs = _jobs(layout, settings, lambda item: _renamed(item.relative, kind) if to_folder else target.name)
    inputs = [str(ckpt), str(source), *(item.path for item in (*layout.items, *layout.companions))]
    outputs = OutputFolder(target, inputs) if to_folder else OutputFolder(target.parent, inputs, run_folder(target))
    tables = dict(_tables_for(layout, kind))
    carried = [item for item in layout.companions if item not in tables]
    _announce_companions(carried, jobs)
    if labeler is not None:
        on_record = _with_labels_kept(on_record, as_path(labeler), layout, checkpoint, ranks.device)
    summary = write_folder(
        layout,
        jobs,
        outputs,
        functools.partial(processor, lambda: _first_readable(layout.items)),
        label="Translating",
        shard=part,
        ranks=ranks,
        overwrite=overwrite,
        on_record=on_record,
        carried=carried,
        made=list(tables.items()),
    )
    summary.out = target
    log_summary(summary)
    return summary


def _generator(
    ckpt: Path, key: str | None, batch_norm: BatchNormStatistics | None, range: str | None
) -> GeneratorCheckpoint:
    checkpoint = load_generator(ckpt, key, batch_norm, range)
    card = checkpoint.card
    if card.architecture.norm == "batch" and batch_norm is None and card.recipe.get("name") == "imported":
        log.info("Using stored batch-norm statistics. For pix2pix's test.py results, add --batch-norm image.")
    return checkpoint


def _jobs(layout: Layout, settings: object, target_of: Callable[[Item], str]) -> list[Job]:
    fingerprint = digest_of_bytes(json.dumps(settings).encode())
    items = {item.path: item for item in layout.items}.values()  # a list may name an image twice
    return [Job(item, target_of(item), fingerprint) for item in items]


def _with_labels_kept(
    on_record: OnRecord, labeler: Path, layout: Layout, checkpoint: GeneratorCheckpoint, device: torch.device
) -> OnRecord:
    """Judged on the files themselves, so that outputs of an earlier run get their figure too."""
    from cyca.workflows.judging import LabelCheck, relevelled

    check, ranges = LabelCheck(labeler, layout.items, device), checkpoint.card.preprocessing

    def extended(record: Record) -> None:
        if "out" in record:
            try:
                before, after = (read_picture(str(record[name])).pixels for name in ("src", "out"))
                record["labels_kept"] = check(before, relevelled(after, ranges.output_range, ranges.input_range))
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                log.warning("%s: out of memory in --labeler, so it is not judged.", record["src"])
                record["labels_kept"] = None
        on_record(record)

    return extended


class _TranslateProcessor:
    """The pipeline's stages."""

    def __init__(
        self, translator: Translator, checkpoint: GeneratorCheckpoint, kind: str | None, publish: Publish
    ) -> None:
        self.translator, self.device, self.kind, self.publish = translator, translator.device, kind, publish
        self.intensities = checkpoint.card.preprocessing
        self.read: Callable[[str], bytes] = read_file

    def load(self, job: Job) -> Loaded[tuple[Picture, str]]:
        data = self.read(job.item.path)
        picture = decode(data)
        if picture.pixels.dtype == np.uint16:
            check_levels(picture.pixels, self.intensities.input_range)
        return Loaded(picture.pixels, self.translator.precisions_for(picture.pixels), (picture, digest_of_bytes(data)))

    def batch_size(self, shape: tuple[int, ...], variant: tuple[str, ...]) -> int:
        return self.translator.batch_size(shape[0], shape[1], self.translator.choose(variant))

    def run(self, pixels: Tensor, variant: tuple[str, ...], contexts: object) -> Tensor:
        levels = (self.intensities.input_range, self.intensities.output_range) if pixels.dtype == torch.uint16 else ()
        return self.translator(pixels, self.translator.choose(variant), *levels)

    def finish(self, job: Job, context: tuple[Picture, str], result: np.ndarray) -> Record:
        picture, digest = context
        kind = self.kind or picture.format
        if lost := losses_in(picture, kind):
            log.warning("%s: %s cannot hold its %s. PNG or TIFF would.", job.item.path, kind.upper(), " or ".join(lost))
        self.publish(job, digest, encode(replace(picture, pixels=result), kind))
        return {}


def _through_pipe(
    source: Path, target: Path, processor: Callable[..., _TranslateProcessor], overwrite: bool, on_record: OnRecord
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
    stages = processor(lambda: _as_sample(decode(read(str(source)))), publish)
    stages.read = read
    for _, outcome in stream([Job(Item(str(source), source.name), str(target), "")], stages):
        if isinstance(outcome, CycaError):
            raise CycaError(f"{'standard input' if str(source) == STANDARD_STREAM else source}: {outcome}")
    summary.written = 1
    if not piped:
        on_record({"src": str(source), "out": str(target)})
    return summary


def _destination(source: Path | None, out: PathLike | None, kind: str | None) -> tuple[Path, bool, str | None]:
    """Where to write, whether that is a folder, and in which format."""
    from_pipe = str(source) == STANDARD_STREAM
    one_image = from_pipe or (source is not None and source.is_file() and source.suffix.lower() not in TABLE_SUFFIXES)
    target = _default_out(source, one_image, kind) if out is None else as_path(out)
    named = None if target.is_dir() else FORMAT_OF_SUFFIX.get(target.suffix.lower())
    if one_image and (out is None or str(target) == STANDARD_STREAM):
        return target, False, kind
    if one_image and named:
        if kind not in (None, named):
            raise UsageError(f"--format {kind} does not go with --out {target}. Drop one of them.")
        return target, False, named
    if from_pipe or str(target) == STANDARD_STREAM:
        raise UsageError("A pipe carries one image. Use --src - or an image file, with --out - or a name like out.png.")
    check_output_folder(target, source)
    return target, True, kind


def _default_out(source: Path | None, one_image: bool, kind: str | None) -> Path:
    if source is None:
        raise UsageError("Name the images with --src, or use --files-from with --out.")
    if str(source) == STANDARD_STREAM:
        return source
    source = source.resolve() if source.name in ("", "..") else source
    name = f"{source.name if source.is_dir() else source.stem}-translated"
    return source.with_name(_renamed(name + source.suffix, kind) if one_image else name)


def _renamed(relative: str, kind: str | None) -> str:
    if kind is None or suffix_of(relative) in SUFFIXES[kind]:
        return relative
    return (os.path.splitext(relative)[0] if suffix_of(relative) in FORMAT_OF_SUFFIX else relative) + SUFFIXES[kind][0]


def _as_sample(picture: Picture) -> np.ndarray | None:
    """A blank frame says nothing about precision."""
    return (
        picture.pixels
        if picture.pixels.dtype == np.uint8 and (picture.pixels[::4, ::4] != picture.pixels[0, 0]).any()
        else None
    )


def _first_readable(items: list[Item]) -> np.ndarray | None:
    for item in items[:4]:
        with contextlib.suppress(CycaError, MemoryError):
            if (sample := _as_sample(read_picture(item.path))) is not None:
                return sample
    return None


def _tables_for(layout: Layout, kind: str | None) -> list[tuple[Item, bytes]]:
    """A list or CSV goes into the output folder too, naming the outputs. One inside a folder is copied if it can be."""
    if table := layout.table:
        renamed = [(item.row, _renamed(item.relative, kind)) for item in layout.items if item.row is not None]
        return [(Item(str(table.file), table.file.name), table.with_paths(renamed))]
    return [
        (
            file,
            inner.with_paths(
                sorted((rows[one.path], _renamed(one.relative, kind)) for one in layout.items if one.path in rows)
            ),
        )
        for file, inner, rows in layout.inner_tables
        if kind is not None and file in layout.companions
    ]


def _announce_companions(carried: list[Item], jobs: list[Job]) -> None:
    if not carried:
        return
    places = sorted({item.relative.partition("/")[0] for item in carried})
    log.info("Carried over as they are: %s%s.", ", ".join(places[:6]), ", ..." * (len(places) > 6))
    if any(job.target != job.item.relative for job in jobs):
        log.warning("--format renames images. Annotations that name them, such as COCO's, keep the old names.")
