"""`cyca predict`: a task model on a stream of images."""

import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from cyca.config.options import STANDARD_STREAM, PathLike, Precision, Shard, Windows, parse_shard
from cyca.data.layout import Item, Layout
from cyca.data.masks import encode_mask
from cyca.data.masks import overlay as covered
from cyca.data.selection import FilesFrom, select
from cyca.errors import CycaError, UsageError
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
from cyca.inference.predictors import Predictor, predictor_for
from cyca.io.files import as_path, digest_of_bytes, digest_of_file
from cyca.io.images import Picture, decode, encode, read_input
from cyca.io.journal import OutputFolder
from cyca.models.checkpoints.format import SegmenterCard, kind_of
from cyca.runtime.distributed import Ranks
from cyca.runtime.progress import progress
from cyca.workflows.loading import InferenceHints, device_for, exported_model, load_model, load_segmenter, refuse_unused


def predict(
    ckpt: PathLike,
    src: PathLike | None = None,
    out: PathLike | None = None,
    *,
    overlay: bool = False,
    windows: Windows = "auto",
    masks: PathLike | None = None,
    files_from: FilesFrom | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    shard: str | None = None,
    precision: Precision = "auto",
    range: str | None = None,
    key: str | None = None,
    device: str = "auto",
    overwrite: bool = False,
    on_record: OnRecord | None = None,
    **hints: Unpack[InferenceHints],
) -> Summary:
    """Classify images, or write their masks under `out`.

    Each record goes to `on_record`, or without one to the summary's `records`.
    """
    start, part, ranks, ckpt = time.monotonic(), parse_shard(shard), Ranks.join(device_for(ckpt, device)), as_path(ckpt)
    source, target = (None if path is None else as_path(path) for path in (src, out))
    records: list[Record] = []
    on_record, segments = on_record or records.append, kind_of(ckpt, hints.get("arch")) == "segmenter"
    if segments and (target is None or STANDARD_STREAM in (src, out)):
        raise UsageError(
            f"{ckpt} is a segmenter. Name image files with --src, and a folder for their masks with --out."
        )
    if not segments and (target is not None or overlay):
        raise UsageError(f"--out and --overlay are for a segmenter's masks, and {ckpt} is none. Use > classes.tsv.")
    if target is not None:
        check_output_folder(target, source)
    if src == STANDARD_STREAM:
        ranks.refuse_sharing("An image in a pipe")
        layout = Layout("images", Path(), [Item(STANDARD_STREAM, STANDARD_STREAM)])
    else:
        layout = select(source, files_from, include, exclude, without=target, masks=masks)
    predictor = _predictor(ckpt, segments, layout.items, ranks, precision, windows, range=range, key=key, **hints)
    if target is None:
        part = ranks.part_of(part, [item.relative for item in layout.items])
        summary = _classify(layout, part, predictor, on_record).merged(ranks)
    else:
        card = predictor.card.model_dump(mode="json")
        settings = digest_of_bytes(json.dumps([digest_of_file(ckpt), card, key, precision, windows]).encode())
        inputs = [str(ckpt), *(item.path for item in (*layout.items, *layout.companions))]
        summary = write_folder(
            layout,
            [_mask_job(item, settings, overlay) for item in {item.path: item for item in layout.items}.values()],
            OutputFolder(target, inputs),
            lambda publish: _MaskWriting(predictor, publish),
            label="Segmenting",
            shard=part,
            ranks=ranks,
            overwrite=overwrite,
            on_record=on_record,
            made=[(Item(str(ckpt), "classes.txt"), "".join(f"{name}\n" for name in card["classes"]).encode())],
        )
        log_summary(summary)
    summary.records, summary.seconds = records, time.monotonic() - start
    return summary


def _predictor(
    ckpt: Path, segments: bool, items: Sequence[Item], ranks: Ranks, precision: str, windows: Windows, **options: Any
) -> Predictor:
    if ckpt.suffix.lower() == ".onnx":
        return exported_model(ckpt, windows, precision, **options)
    if segments:
        return predictor_for(load_segmenter(ckpt, items, **options), ranks.device, precision, windows)
    refuse_unused("a classifier", windows=windows)
    return predictor_for(load_model(ckpt, None, **options), ranks.device, precision)


def _classify(layout: Layout, part: Shard, predictor: Predictor, on_record: OnRecord) -> Summary:
    summary, classes = Summary(None), predictor.card.classes
    for path, reason in part.of(layout.unreadable):
        summary.fail(path, reason, on_record)
    for item, best in answers(
        part.of(layout.items), predictor, lambda _, shares: (int(shares.argmax()), float(shares.max()))
    ):
        if isinstance(best, CycaError):
            summary.fail(item.path, best, on_record)
        else:
            on_record({"src": item.path, "label": classes[best[0]], "confidence": round(best[1], 6)})
    return summary


class _Answering[Outcome]:
    """The pipeline's stages."""

    def __init__(self, predictor: Predictor, conclude: Callable[[Item, np.ndarray], Outcome]) -> None:
        self.predictor, self.device, self.conclude = predictor, predictor.device, conclude
        self.batch_size, self.run = predictor.batch_size, predictor.run

    def load(self, job: Item) -> Loaded[None]:
        return Loaded(self.predictor.prepare(decode(read_input(job.path)).pixels), None, None)

    def finish(self, job: Item, context: None, result: np.ndarray) -> Outcome:
        return self.conclude(job, result)


def answers[Outcome](
    items: Sequence[Item], predictor: Predictor, conclude: Callable[[Item, np.ndarray], Outcome]
) -> Iterator[tuple[Item, Outcome | CycaError]]:
    """What `conclude` makes of the model's output for each image, in order."""
    with progress("Predicting", len(items)) as advance:
        for done, outcome in enumerate(stream(items, _Answering(predictor, conclude)), 1):
            yield outcome
            advance(done)


def _mask_job(item: Item, settings: str, overlay: bool) -> Job:
    stem = os.path.splitext(item.relative)[0]
    return Job(item, f"{stem}.png", settings, more=[Job(item, f"overlays/{stem}.jpg", settings)] * overlay)


class _MaskWriting:
    """The pipeline's stages."""

    def __init__(self, predictor: Predictor, publish: Publish) -> None:
        assert isinstance(predictor.card, SegmenterCard)
        self.predictor, self.device, self.publish, self.card = predictor, predictor.device, publish, predictor.card
        self.batch_size, self.run = predictor.batch_size, predictor.run

    def load(self, job: Job) -> Loaded[tuple[np.ndarray, str]]:
        data = read_input(job.item.path)
        pixels = self.predictor.prepare(decode(data).pixels)
        return Loaded(pixels, None, (pixels, digest_of_bytes(data)))

    def finish(self, job: Job, context: tuple[np.ndarray, str], result: np.ndarray) -> dict[str, Any]:
        pixels, digest = context
        if pixels.dtype == np.uint16 and job.more:
            pixels = np.interp(pixels, self.card.preprocessing.input_range or (0, 65_535), (0, 255)).astype(np.uint8)
        for other in job.more:
            self.publish(other, digest, encode(Picture(covered(pixels, result, self.card.colours)), "jpeg"))
        self.publish(job, digest, encode_mask(result, self.card.colours))
        return {}
