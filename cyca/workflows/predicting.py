"""`cyca predict` and `cyca eval`: a task model on a stream of images."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from cyca.data.images import decode, read_input
from cyca.data.labels import class_indices, class_names, labelled_items
from cyca.data.layout import Item, Layout
from cyca.data.selection import FilesFrom, select
from cyca.devices import choose_device
from cyca.errors import CycaError
from cyca.files import as_path
from cyca.inference.pipeline import Loaded, stream
from cyca.inference.predictors import OnnxPredictor, Predictor, TorchPredictor
from cyca.progress import progress
from cyca.settings import STANDARD_STREAM, PathLike, Precision, parse_shard
from cyca.tasks.classification import Classification
from cyca.workflows.folders import OnRecord, Summary
from cyca.workflows.loading import Hints, load_model


def predict(
    ckpt: PathLike,
    src: PathLike | None = None,
    *,
    files_from: FilesFrom | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    shard: str | None = None,
    precision: Precision = "auto",
    range: str | None = None,
    key: str | None = None,
    device: str = "auto",
    on_record: OnRecord | None = None,
    **hints: Unpack[Hints],
) -> Summary:
    """Classify images. Each record goes to `on_record`, or without one to the summary's `records`."""
    start, part, summary = time.monotonic(), parse_shard(shard), Summary(None)
    on_record = on_record or summary.records.append
    if src == STANDARD_STREAM:
        layout = Layout("images", Path(), [Item(STANDARD_STREAM, STANDARD_STREAM)])
    else:
        layout = select(None if src is None else as_path(src), files_from, include, exclude)
    predictor = _predictor(as_path(ckpt), None, device, precision, key, range, hints)
    for path, reason in layout.unreadable:
        summary.fail(path, reason, on_record)
    for item, outcome in _classify(layout.items[part.number :: part.total], predictor):
        if isinstance(outcome, CycaError):
            summary.fail(item.path, outcome, on_record)
        else:
            on_record(
                {"src": item.path, "label": predictor.card.classes[outcome[0]], "confidence": round(outcome[1], 6)}
            )
    summary.seconds = time.monotonic() - start
    return summary


def evaluate(
    ckpt: PathLike,
    src: PathLike,
    *,
    files_from: FilesFrom | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    shard: str | None = None,
    precision: Precision = "auto",
    range: str | None = None,
    key: str | None = None,
    device: str = "auto",
    **hints: Unpack[Hints],
) -> dict[str, Any]:
    """Score a model on labelled images, and return what `--json` prints. Unreadable images are counted in `failed`."""
    part, summary, src = parse_shard(shard), Summary(None), as_path(src)
    items = labelled_items(select(src, files_from, include, exclude), src)
    # These labels may be a target's, so stated preprocessing is taken as it is and not tuned on them.
    told = hints.get("mean") is not None and hints.get("std") is not None
    if told and hints.get("classes") is None:
        hints["classes"] = sorted(class_names(items))
    predictor = _predictor(as_path(ckpt), None if told else items, device, precision, key, range, hints)
    classes, items = predictor.card.classes, items[part.number :: part.total]
    confusion = np.zeros((len(classes), len(classes)), np.int64)
    for truth, (item, outcome) in zip(class_indices(items, classes), _classify(items, predictor), strict=True):
        if isinstance(outcome, CycaError):
            summary.fail(item.path, outcome, lambda record: None)
        else:
            confusion[truth, outcome[0]] += 1
    if not confusion.any():
        raise CycaError(f"--src: no image in {src} could be scored.")
    counts = {"images": len(items) - len(summary.failed), "failed": len(summary.failed)}
    return Classification().scores(confusion, classes) | counts | {"classes": classes, "confusion": confusion.tolist()}


def _predictor(
    ckpt: Path, known: list[Item] | None, device: str, precision: str, key: str | None, range: str | None, hints: Hints
) -> Predictor:
    chosen = choose_device(device)
    if ckpt.suffix.lower() == ".onnx":
        return OnnxPredictor(ckpt)
    return TorchPredictor(load_model(ckpt, known, key=key, range=range, **hints), chosen, precision)


class _Classifying:
    """The pipeline's stages."""

    def __init__(self, predictor: Predictor) -> None:
        self.predictor, self.device = predictor, predictor.device
        self.batch_size, self.run = predictor.batch_size, predictor.run

    def load(self, job: Item) -> Loaded[None]:
        return Loaded(self.predictor.prepare(decode(read_input(job.path)).pixels), None, None)

    def finish(self, job: Item, context: None, result: np.ndarray) -> tuple[int, float]:
        return int(result.argmax()), float(result.max())


def _classify(items: list[Item], predictor: Predictor) -> Iterator[tuple[Item, tuple[int, float] | CycaError]]:
    with progress("Predicting", len(items)) as advance:
        for done, outcome in enumerate(stream(items, _Classifying(predictor)), 1):
            yield outcome
            advance(done)
