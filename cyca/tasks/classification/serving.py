"""Running, scoring and exporting a classifier."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cyca.config.options import Shard, refuse_unused
from cyca.config.profiles import PROFILES
from cyca.data.dataset import refuse
from cyca.data.labels import class_indices, labelled_samples
from cyca.data.layout import Layout, Sample
from cyca.data.slices import in_slices
from cyca.engine.feature_store import holds_features
from cyca.errors import CycaError, UsageError
from cyca.inference.folders import Batching, Summary
from cyca.inference.onnx_graphs import Graph, bare_graph, image_graph
from cyca.inference.predictors import Predictor, TorchPredictor, predictions
from cyca.inference.programs import check_trusted
from cyca.io.images import Image
from cyca.models.base import TaskModel
from cyca.models.checkpoints.foreign_classifiers import recognise_classifier
from cyca.models.checkpoints.format import ModelCheckpoint, is_whole_export
from cyca.models.checkpoints.spec import ModelSpec
from cyca.runtime.distributed import Ranks
from cyca.tasks.classification import TASK
from cyca.tasks.classification.loading import load_classifier, load_for_scoring, load_runnable, open_described
from cyca.tasks.classification.recalling import Recalling
from cyca.tasks.serving import Serving, facts_of

LEAST_RECALLED = 32  # images; fewer take less time than finding the stem does


class ClassificationServing(Serving):
    task = TASK

    def load(self, samples: Sequence[Sample] = (), labelled: Layout | None = None) -> ModelCheckpoint:
        refuse_unused("a classifier", windows=self.windows)
        return load_classifier(self.model, None if labelled is None else labelled_samples(labelled))

    def load_to_run(self, samples: Sequence[Sample]) -> ModelCheckpoint:
        refuse_unused("a classifier", windows=self.windows)
        return load_runnable(self.model, None)

    def predictor_of(self, checkpoint: ModelCheckpoint) -> Predictor:
        return Classifying(checkpoint, *self.arithmetic())

    def classes_in(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(1)

    def check_destination(self, out: Path | None, overlay: bool, piped: bool) -> None:
        check_trusted(self.model)  # until then, a segmenter's program passes for a classifier's
        refuse_unused("a classifier", mask_values=self.mask_values != "index")
        if out is not None or overlay:
            what = f"are for a segmenter's masks, and {self.model.path} is none"
            raise UsageError(f"--out and --overlay {what}. Use > classes.tsv.")

    def predict(self, layout: Layout, out: Path | None, overlay: bool, batching: Batching) -> Summary:
        layout = in_slices(layout)
        summary, predictor, on_record = Summary(None), self.predictor(), batching.on_record
        shard = batching.ranks.part_of(batching.shard, [sample.relative for sample in layout.samples])
        for path, reason in shard.of(layout.unreadable):
            summary.fail(path, reason, on_record)
        for sample, best in predictions(shard.of(layout.samples), predictor, lambda _, p: (p.argmax(), float(p.max()))):
            if isinstance(best, CycaError):
                summary.fail(sample.path, best, on_record)
            else:
                on_record(
                    {"src": sample.path, "label": predictor.card.classes[best[0]], "confidence": round(best[1], 6)}
                )
        return summary.merged(batching.ranks)

    def evaluate(self, layout: Layout, ignore: Sequence[str], shard: Shard, ranks: Ranks) -> dict[str, Any]:
        """Labels that have steered the model's preprocessing would flatter it, so their images are left out."""
        check_trusted(self.model)
        is_export = is_whole_export(self.model.path)
        refuse_unused("a classifier", ignore=ignore, windows=None if is_export else self.windows)
        samples = labelled_samples(layout)
        checkpoint, used = (None, []) if is_export else load_for_scoring(self.model, samples)
        predictor = self.predictor() if checkpoint is None else self._scorer(checkpoint, len(samples))
        left_out = {sample.path for sample in used}
        samples = [sample for sample in samples if sample.path not in left_out]
        truths = dict(zip(samples, class_indices(samples, predictor.card.classes), strict=True))
        scores = self.score(samples, predictor, lambda sample, p: ((truths[sample], p.argmax()), 1), shard, ranks)
        return scores | {"left_out": len(used)} if scores and used else scores

    def _scorer(self, checkpoint: ModelCheckpoint, images: int) -> Predictor:
        worth_it = images >= LEAST_RECALLED and checkpoint.card.architecture.provider.PRETRAINED
        worth_it &= not self.model.is_black_box
        if worth_it and self.precision == "auto" and PROFILES[self.device.type].caches_features and holds_features():
            return Recalling(checkpoint, self.predictor_of)
        return self.predictor_of(checkpoint)

    def graph(self, checkpoint: ModelCheckpoint, bare: bool) -> Graph:
        model, card, (height, width) = checkpoint.network.eval(), checkpoint.card, checkpoint.card.preprocessing.size
        if bare:
            return bare_graph(card, model.network)
        shapes = (2, height + 9, width + 14), (1, height, width), (3, 2 * height + 7, width // 2 + 1)
        return image_graph(card, _ImageToClasses(model), shapes, "probabilities", "class probabilities")

    def recognise(self) -> dict[str, Any]:
        return facts_of(open_described(self.model, None) or recognise_classifier(self.model))


def predictor_at(model: ModelSpec, device: torch.device) -> Predictor:
    """Of any classifier that can be run."""
    return ClassificationServing(model, torch.device(model.device_for(str(device)))).predictor()


def logits_of(predictor: Predictor, samples: Sequence[Sample]) -> Tensor:
    found = list(predictions(samples, predictor, lambda _, probabilities: probabilities.copy()))
    refuse([(sample.path, outcome) for sample, outcome in found if isinstance(outcome, CycaError)])
    return torch.tensor(np.array([outcome for _, outcome in found])).float().clamp(min=1e-9).log()


class Classifying(TorchPredictor):
    def prepare(self, image: Image) -> np.ndarray:
        """Photos are resized here, so that those of different sizes can share a batch."""
        pixels, preprocessing = super().prepare(image), self.card.preprocessing
        if pixels.dtype != np.float32 and (pixels.shape[:2] == preprocessing.size or max(pixels.shape) <= 64):
            return pixels
        return preprocessing.to_unit(torch.from_numpy(pixels)[None])[0].permute(1, 2, 0).numpy()

    @torch.inference_mode()
    def run(self, pixels: Tensor, variant: Any = None, contexts: Any = ()) -> Tensor:
        pixels = pixels.to(self.device, non_blocking=True)
        x = pixels.permute(0, 3, 1, 2) if pixels.is_floating_point() else self.card.preprocessing.to_unit(pixels)
        return self.logits(x).softmax(1)


class _ImageToClasses(nn.Module):
    def __init__(self, model: TaskModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: Tensor) -> Tensor:
        return self.model(self.model.preprocessing.to_unit(image)).softmax(1)
