"""`cyca eval`: scores from one confusion matrix."""

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np
import torch

from cyca.config.options import PathLike, Precision, Shard, Windows, parse_shard
from cyca.data.labels import class_indices, labelled_items
from cyca.data.layout import Item
from cyca.data.masks import Masks, has_masks
from cyca.data.selection import FilesFrom, select
from cyca.errors import CycaError, UsageError
from cyca.inference.folders import Summary
from cyca.inference.predictors import Predictor, predictor_for
from cyca.io.files import as_path
from cyca.models.checkpoints.format import SegmenterCard, kind_of, load_generator
from cyca.runtime.distributed import Ranks
from cyca.tasks.base import Task, confusion_matrix
from cyca.tasks.classification import Classification
from cyca.tasks.segmentation import Segmentation, resize_labels
from cyca.workflows.judging import judge_generator
from cyca.workflows.loading import (
    InferenceHints,
    device_for,
    exported_model,
    load_for_scoring,
    load_segmenter,
    refuse_unused,
)
from cyca.workflows.predicting import answers


def evaluate(
    ckpt: PathLike,
    src: PathLike,
    tgt: PathLike | None = None,
    *,
    labeler: PathLike | None = None,
    weights: PathLike | None = None,
    ignore: Sequence[str | int] = (),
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
    **hints: Unpack[InferenceHints],
) -> dict[str, Any]:
    """Score a model or judge a generator, and return what `--json` prints. `failed` counts unreadable images."""
    part, ranks, ckpt, src = parse_shard(shard), Ranks.join(device_for(ckpt, device)), as_path(ckpt), as_path(src)
    layout = select(src, files_from, include, exclude, masks=masks, splits=("val", "test"))
    ignored = list(map(str, ignore))
    exported, kind = None, kind_of(ckpt, hints.get("arch"))
    if ckpt.suffix.lower() == ".onnx":
        exported = exported_model(ckpt, windows, precision, range=range, key=key, **hints)
    if kind != "segmenter":
        refuse_unused(f"a {kind}", windows=windows, ignore=ignored)
    if kind == "generator":
        refuse_unused("a generator", **hints)
        if tgt is None:
            raise UsageError(f"{ckpt} is a generator. Name images in the wanted style with --tgt.")
        return judge_generator(
            load_generator(ckpt, key, None, range),
            part.of(layout.items),
            select(as_path(tgt), exclude=exclude, option="--tgt").items,
            None if labeler is None else as_path(labeler),
            True if weights is None else as_path(weights),
            ranks,
            precision,
        )
    if tgt or labeler or weights:
        raise UsageError(f"--tgt, --labeler and --weights are for judging a generator, and {ckpt} is none. Drop them.")
    if kind != "segmenter":
        items = labelled_items(layout, src)
        if exported:
            return _score_classes(items, [], exported, part, ranks)
        checkpoint, used = load_for_scoring(ckpt, items, key, range, hints)
        return _score_classes(items, used, predictor_for(checkpoint, ranks.device, precision), part, ranks)
    if not has_masks(layout):
        raise UsageError(f"--src: {src} has no masks to score a segmenter on. Name their folder with --masks.")
    truths = Masks([layout])
    truths.check_files()
    if exported is None:
        checkpoint = load_segmenter(ckpt, truths, ignored, calibrate=False, key=key, range=range, **hints)
    else:
        assert isinstance(exported.card, SegmenterCard)
        truths.interpret([*exported.card.ignore, *ignored], exported.card.classes).check()
    predictor = exported or predictor_for(checkpoint, ranks.device, precision, windows)
    return _score_masks(truths, predictor, part, ranks)


def _score_classes(
    items: list[Item], used: list[Item], predictor: Predictor, part: Shard, ranks: Ranks
) -> dict[str, Any]:
    """The labels of `used` have steered the model's preprocessing, so a score on them would flatter it."""
    left_out = {item.path for item in used}
    items = [item for item in items if item.path not in left_out]
    truths = dict(zip(items, class_indices(items, predictor.card.classes), strict=True))

    def compare(item: Item, shares: np.ndarray) -> tuple[object, int]:
        return (truths[item], shares.argmax()), 1

    scores = _score(items, predictor, Classification(), compare, part, ranks)
    return scores | {"left_out": len(used)} if scores and used else scores


def _score_masks(masks: Masks, predictor: Predictor, part: Shard, ranks: Ranks) -> dict[str, Any]:
    def compare(item: Item, mask: np.ndarray) -> tuple[object, np.ndarray]:
        truth, answer = torch.from_numpy(masks.read(item))[None], torch.from_numpy(mask)[None]
        answer = answer if answer.shape == truth.shape else resize_labels(answer, truth.shape[1:])
        return ..., confusion_matrix(truth, answer, len(masks.classes))

    return _score(masks.items, predictor, Segmentation(), compare, part, ranks)


def _score(
    items: list[Item], predictor: Predictor, task: Task, compare: Any, part: Shard, ranks: Ranks
) -> dict[str, Any]:
    """`compare` says where in the confusion matrix an image adds what."""
    classes, summary = predictor.card.classes, Summary(None)
    own = ranks.part_of(part, [item.relative for item in items]).of(items)
    confusion = np.zeros((len(classes), len(classes)), np.int64)
    for item, outcome in answers(own, predictor, compare):
        if isinstance(outcome, CycaError):
            summary.fail(item.path, outcome, lambda record: None)
        else:
            confusion[outcome[0]] += outcome[1]
    confusion, summary = np.sum(ranks.gather(confusion), 0), summary.merged(ranks)
    if not ranks.is_main:
        return {}
    if not confusion.any():
        raise CycaError("--src: no image could be scored.")
    counts = {"images": len(part.of(items)) - len(summary.failed), "failed": len(summary.failed)}
    return task.scores(confusion, classes) | counts | {"classes": classes, "confusion": confusion.tolist()}
