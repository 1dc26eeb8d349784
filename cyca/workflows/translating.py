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

from cyca.checkpoints.format import GeneratorCheckpoint, load_generator
from cyca.data.images import (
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
from cyca.data.layout import Item, Layout
from cyca.data.outputs import OutputFolder
from cyca.data.selection import FilesFrom, select
from cyca.data.tables import TABLE_SUFFIXES
from cyca.devices import choose_device
from cyca.errors import CycaError, UsageError
from cyca.files import (
    as_path,
    check_replaceable,
    digest_of_bytes,
    digest_of_file,
    run_folder,
    write_whole,
)
from cyca.inference.pipeline import Loaded, stream
from cyca.inference.precision import float_type
from cyca.inference.restyler import Restyler
from cyca.settings import (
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

log = logging.getLogger(__name__)


def translate(
    src: PathLike | None = None,
    ckpt: PathLike | None = None,
    out: PathLike | None = None,
    *,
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
    part, kind, chosen_device, ckpt = parse_shard(shard), parse_format(format), choose_device(device), as_path(ckpt)
    if precision != "auto":
        float_type(precision, chosen_device)
    source = None if src is None else as_path(src)
    one_image = src == STANDARD_STREAM or (
        source is not None and source.is_file() and source.suffix.lower() not in TABLE_SUFFIXES
    )
    target = _default_out(source, one_image, kind) if out is None else as_path(out)
    piped = str(target) == STANDARD_STREAM
    to_file = one_image and not target.is_dir() and target.suffix.lower() in FORMAT_OF_SUFFIX
    if to_file and out is not None:
        if kind not in (None, FORMAT_OF_SUFFIX[target.suffix.lower()]):
            raise UsageError(f"--format {format} does not go with --out {target}. Drop one of them.")
        kind = FORMAT_OF_SUFFIX[target.suffix.lower()]
    if (piped and not one_image) or (src == STANDARD_STREAM and not (piped or to_file)):
        raise UsageError("A pipe carries one image. Use --src - or an image file, with --out - or a name like out.png.")
    if not piped and not to_file:
        check_output_folder(target, source)
    checkpoint = load_generator(ckpt, key, batch_norm, range)
    if (
        checkpoint.card.architecture.norm == "batch"
        and batch_norm is None
        and checkpoint.card.recipe.get("name") == "imported"
    ):
        log.info(
            "Using stored batch-norm statistics. To match pix2pix's test script without --eval, add --batch-norm image."
        )

    def translator(sample: Callable[[], np.ndarray | None], publish: Publish) -> _Translator:
        restyler = Restyler(checkpoint.network, chosen_device, precision, tile, sample)
        return _Translator(restyler, checkpoint, kind, publish)

    if piped or src == STANDARD_STREAM:
        assert source is not None
        return _through_pipe(source, target, translator, overwrite, on_record)

    layout = select(source, files_from, include, exclude, without=None if to_file else target)
    settings = [digest_of_file(ckpt), checkpoint.card.model_dump(mode="json"), key, kind, precision, tile]
    fingerprint = digest_of_bytes(json.dumps(settings).encode())
    jobs = [Job(item, target.name if to_file else _renamed(item.relative, kind), fingerprint) for item in layout.items]
    jobs = list({job.item.path: job for job in jobs}.values())
    inputs = [str(ckpt), str(source), *(item.path for item in (*layout.items, *layout.companions))]
    outputs = OutputFolder(target.parent, inputs, run_folder(target)) if to_file else OutputFolder(target, inputs)
    _announce_companions(layout, jobs)
    summary = write_folder(
        layout,
        jobs,
        outputs,
        functools.partial(translator, lambda: _first_readable(layout.items)),
        label="Translating",
        shard=part,
        overwrite=overwrite,
        on_record=on_record,
        carried=layout.companions,
        made=_table_for(layout, kind),
    )
    summary.out = target
    log_summary(summary)
    return summary


class _Translator:
    """The pipeline's stages."""

    def __init__(self, restyler: Restyler, checkpoint: GeneratorCheckpoint, kind: str | None, publish: Publish) -> None:
        self.restyler, self.device, self.kind, self.publish = restyler, restyler.device, kind, publish
        self.intensities = checkpoint.card.preprocessing
        self.read: Callable[[str], bytes] = read_file

    def load(self, job: Job) -> Loaded[tuple[Picture, str]]:
        data = self.read(job.item.path)
        picture = decode(data)
        if picture.pixels.dtype == np.uint16:
            check_levels(picture.pixels, self.intensities.input_range)
        return Loaded(picture.pixels, self.restyler.precisions_for(picture.pixels), (picture, digest_of_bytes(data)))

    def batch_size(self, shape: tuple[int, ...], variant: tuple[str, ...]) -> int:
        return self.restyler.batch_size(shape[0], shape[1], self.restyler.choose(variant))

    def run(self, pixels: Tensor, variant: tuple[str, ...]) -> Tensor:
        levels = (self.intensities.input_range, self.intensities.output_range) if pixels.dtype == torch.uint16 else ()
        return self.restyler(pixels, self.restyler.choose(variant), *levels)

    def finish(self, job: Job, context: tuple[Picture, str], result: np.ndarray) -> Record:
        picture, digest = context
        kind = self.kind or picture.format
        if lost := losses_in(picture, kind):
            log.warning("%s: %s cannot hold its %s. PNG or TIFF would.", job.item.path, kind.upper(), " or ".join(lost))
        self.publish(job, digest, encode(replace(picture, pixels=result), kind))
        return {}


def _through_pipe(
    source: Path, target: Path, translator: Callable[..., _Translator], overwrite: bool, on_record: OnRecord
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
    stages = translator(lambda: _as_sample(decode(read(str(source)))), publish)
    stages.read = read
    for _, outcome in stream([Job(Item(str(source), source.name), str(target), "")], stages):
        if isinstance(outcome, CycaError):
            raise CycaError(f"{'standard input' if str(source) == STANDARD_STREAM else source}: {outcome}")
    summary.written = 1
    if not piped:
        on_record({"src": str(source), "out": str(target)})
    return summary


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
    return picture.pixels if picture.pixels.dtype == np.uint8 else None


def _first_readable(items: list[Item]) -> np.ndarray | None:
    for item in items[:8]:
        with contextlib.suppress(CycaError):
            return _as_sample(read_picture(item.path))
    return None


def _table_for(layout: Layout, kind: str | None) -> list[tuple[Item, bytes]]:
    """A list or CSV goes into the output folder too, naming the outputs."""
    if layout.table is None:
        return []
    file = layout.table.file
    renamed = {item.row: _renamed(item.relative, kind) for item in layout.items if item.row is not None}
    return [(Item(str(file), file.name), layout.table.with_paths(renamed))]


def _announce_companions(layout: Layout, jobs: list[Job]) -> None:
    if not layout.companions:
        return
    places = sorted({item.relative.partition("/")[0] for item in layout.companions})
    log.info("Carried over as they are: %s%s.", ", ".join(places[:6]), ", ..." * (len(places) > 6))
    if any(job.target != job.item.relative for job in jobs):
        log.warning("--format renames images. Annotations that name them, such as COCO's, keep the old names.")
