"""What `predict`, `eval`, `export` and `info` ask of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from cyca.config.options import MaskValues, Shard, Windows, refuse_unused
from cyca.config.registry import TASKS
from cyca.data.layout import Layout, Sample
from cyca.errors import CycaError, UsageError
from cyca.inference.black_boxes import kind_of_model
from cyca.inference.folders import Batching, Summary
from cyca.inference.onnx_graphs import Graph
from cyca.inference.predictors import OnnxPredictor, Predictor, predictions
from cyca.models.checkpoints.format import ModelCheckpoint, is_whole_export, kind_of
from cyca.models.checkpoints.recognition import Recognised
from cyca.models.checkpoints.spec import ModelSpec
from cyca.models.folders.base import Opened
from cyca.runtime.distributed import Ranks
from cyca.tasks.base import Task


@dataclass(frozen=True)
class Serving(ABC):
    task: ClassVar[Task]
    more_counts: ClassVar[int] = 0  # for each class, beside its row of the confusion matrix
    model: ModelSpec
    device: torch.device
    precision: str = "auto"
    windows: Windows = "auto"
    mask_values: MaskValues = "index"

    @abstractmethod
    def load(self, samples: Sequence[Sample] = (), labelled: Layout | None = None) -> ModelCheckpoint:
        """For these images. Someone else's model is checked on the `labelled` ones, which settle how it is fed."""

    def load_to_run(self, samples: Sequence[Sample]) -> ModelCheckpoint:
        """As `load`, where a black box will do too."""
        return self.load(samples)

    @abstractmethod
    def predictor_of(self, checkpoint: ModelCheckpoint) -> Predictor: ...

    @abstractmethod
    def classes_in(self, outputs: Tensor) -> Tensor:
        """Of a predictor's results."""

    @abstractmethod
    def check_destination(self, out: Path | None, overlay: bool, piped: bool) -> None: ...

    @abstractmethod
    def predict(self, layout: Layout, out: Path | None, overlay: bool, batching: Batching) -> Summary: ...

    @abstractmethod
    def evaluate(self, layout: Layout, ignore: Sequence[str], shard: Shard, ranks: Ranks) -> dict[str, Any]: ...

    @abstractmethod
    def graph(self, checkpoint: ModelCheckpoint, bare: bool) -> Graph: ...

    @abstractmethod
    def recognise(self) -> dict[str, Any]:
        """The `network` in someone else's file, its number of `outputs`, and whatever else it says of itself."""

    def more_scores(self, confusion: np.ndarray, counts: np.ndarray, classes: list[str]) -> dict[str, Any]:
        """Those that only `eval` gives."""
        return {}

    def arithmetic(self) -> tuple[torch.device, str]:
        """The device and the precision, which a black box fixes."""
        if not self.model.is_black_box:
            return self.device, self.precision
        refuse_unused(f"{self.model.path}, which fixes that", precision=self.precision != "float32" and self.precision)
        return torch.device("cpu"), "float32"

    def predictor(self, samples: Sequence[Sample] = ()) -> Predictor:
        if not is_whole_export(self.model.path):
            return self.predictor_of(self.load_to_run(samples))
        predictor = OnnxPredictor(self.model.path)
        refuse_unused(
            f"{self.model.path}, since `cyca export` fixed that",
            windows=None if self.windows == predictor.windows else self.windows,
            precision=None if self.precision == "float32" else self.precision,
            **{"range": self.model.range, "key": self.model.key} | self.model.hints,
        )
        return predictor

    def score(
        self, samples: list[Sample], predictor: Predictor, compare: Callable, shard: Shard, ranks: Ranks
    ) -> dict[str, Any]:
        """`compare` says where an image and its prediction add what, in the confusion matrix and `more_counts`."""
        classes, summary = predictor.card.classes, Summary(None)
        own = ranks.part_of(shard, [sample.relative for sample in samples]).of(samples)
        tally = np.zeros((len(classes), len(classes) + self.more_counts), np.int64)
        for sample, outcome in predictions(own, predictor, compare):
            if isinstance(outcome, CycaError):
                summary.fail(sample.path, outcome, lambda record: None)
            else:
                tally[outcome[0]] += outcome[1]
        tally, summary = np.sum(ranks.gather(tally), 0), summary.merged(ranks)
        confusion, more = np.hsplit(tally, [len(classes)])
        if not ranks.is_main:
            return {}
        if not confusion.any():
            raise CycaError("--src: no image could be scored.")
        counts = {"images": len(shard.of(samples)) - len(summary.failed), "failed": len(summary.failed)}
        scores = self.task.objective.scores(confusion, classes) | self.more_scores(confusion, more, classes)
        return scores | counts | {"classes": classes, "confusion": confusion.tolist()}


def facts_of(found: Opened | list[Recognised]) -> dict[str, Any]:
    """What `recognise` returns."""
    if isinstance(found, list):
        return {"network": " or ".join(str(one.architecture) for one in found), "outputs": found[0].classes}
    stated = {"classes": found.stated.classes, "preprocessing": found.stated.preprocessing}
    return {"network": str(found.architecture), "outputs": found.outputs or None} | stated


def serving_of(model: ModelSpec, device: torch.device, precision: str = "auto", windows: Windows = "auto") -> Serving:
    if (kind := kind_of_model(model)) not in TASKS:
        remedy = "Generators are for `cyca translate`."
        raise CycaError(f"{model.path} is a generator, and this needs a classifier or a segmenter. {remedy}")
    return TASKS.load(kind).serving(model, device, precision, windows)


def labeler_at(path: Path, device: torch.device) -> Serving:
    if kind_of(path) not in TASKS:
        raise UsageError(f"--labeler: {path} is a generator. Name a classifier or a segmenter.")
    return serving_of(ModelSpec(path), device)
