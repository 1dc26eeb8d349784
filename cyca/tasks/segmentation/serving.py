"""Running, scoring and exporting a segmenter."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cyca.config.options import Shard, Windows
from cyca.data.layout import Layout, Sample, has_masks
from cyca.engine.objective import confusion_matrix
from cyca.errors import UsageError
from cyca.inference.folders import Batching, Summary, log_summary, write_folder
from cyca.inference.onnx_graphs import Graph, bare_graph, image_graph
from cyca.inference.predictors import Predictor, TorchPredictor
from cyca.inference.scan_jobs import with_scans
from cyca.io.files import digest_of_bytes, digest_of_file
from cyca.io.journal import OutputFolder
from cyca.io.pixels import resize_labels
from cyca.models.base import TaskModel
from cyca.models.checkpoints.foreign_segmenters import recognise_segmenter
from cyca.models.checkpoints.format import ModelCheckpoint, SegmenterCard, StoredValues, is_whole_export
from cyca.models.checkpoints.spec import ModelSpec
from cyca.models.decoder import resized
from cyca.models.segmenter import Segmenter
from cyca.runtime.distributed import Ranks
from cyca.tasks.segmentation import TASK
from cyca.tasks.segmentation.loading import load_runnable, load_segmenter, open_described
from cyca.tasks.segmentation.mask_values import class_list
from cyca.tasks.segmentation.mask_writing import MaskWriting, mask_job, scan_format
from cyca.tasks.segmentation.masks import Masks
from cyca.tasks.segmentation.scores import BOUNDARY_COUNTS, boundary_counts, more_scores
from cyca.tasks.segmentation.windows import logits_of, masks_of, window_counts
from cyca.tasks.serving import Serving, facts_of

log = logging.getLogger(__name__)


class SegmentationServing(Serving):
    task, more_counts = TASK, BOUNDARY_COUNTS

    def load(self, samples: Sequence[Sample] = (), labelled: Layout | None = None) -> ModelCheckpoint:
        masks = Masks([labelled]) if labelled is not None and has_masks(labelled) else None
        return load_segmenter(self.model, getattr(masks or labelled, "samples", samples), masks)

    def load_to_run(self, samples: Sequence[Sample]) -> ModelCheckpoint:
        return load_runnable(self.model, samples)

    def predictor_of(self, checkpoint: ModelCheckpoint) -> Predictor:
        return Segmenting(checkpoint, *self.arithmetic(), self.windows)

    def classes_in(self, outputs: Tensor) -> Tensor:
        return outputs

    def check_destination(self, out: Path | None, overlay: bool, piped: bool) -> None:
        if out is None or piped:
            remedy = "Name image files with --src, and a folder for their masks with --out."
            raise UsageError(f"{self.model.path} is a segmenter. {remedy}")

    def predict(self, layout: Layout, out: Path | None, overlay: bool, batching: Batching) -> Summary:
        assert out is not None
        predictor, ckpt = self.predictor(layout.samples), self.model.path
        card = predictor.card.model_dump(mode="json")
        settings = [digest_of_file(ckpt), card, self.model.key, self.precision, self.windows]
        values = self._values_to_write(predictor.card)
        settings += [self.mask_values] * bool(values)  # the default adds nothing, so earlier masks still count as done
        fingerprint = digest_of_bytes(json.dumps(settings).encode())
        jobs = [mask_job(sample, fingerprint, overlay) for sample in layout.distinct]
        predictor.expect(len(jobs))
        names = Sample(str(ckpt), "classes.txt"), class_list(card["classes"], values).encode()
        outputs = OutputFolder(out, [str(ckpt), *layout.paths])
        summary = write_folder(
            layout,
            jobs,
            outputs,
            lambda publish: MaskWriting(predictor, publish, values),
            "Segmenting",
            batching,
            made=[names],
            run=lambda jobs, writing: with_scans(writing.on_scan, jobs, writing, scan_format),
        )
        log_summary(summary)
        return summary

    def _values_to_write(self, card: Any) -> StoredValues | None:
        if self.mask_values == "source" and card.mask_values is None:
            remedy = f"Show it some: cyca export --ckpt {self.model.ckpt} --src MASKED_FOLDER --out model.safetensors"
            remedy = "Drop the option." if self.model.is_black_box else remedy
            raise UsageError(f"--mask-values: {self.model.ckpt} does not say what its source's masks held. {remedy}")
        return card.mask_values if self.mask_values == "source" else None

    def evaluate(self, layout: Layout, ignore: Sequence[str], shard: Shard, ranks: Ranks) -> dict[str, Any]:
        predictor: Any = self.predictor() if is_whole_export(self.model.path) else None  # options come first
        if not has_masks(layout):
            raise UsageError(f"--src: {layout.src} has no masks to score a segmenter on. Name them with --masks.")
        (masks := Masks([layout])).check_files()
        if predictor is not None:
            masks.interpret([*predictor.card.ignore, *ignore], predictor.card.classes).check()
        else:
            predictor = self.predictor_of(load_runnable(self.model, masks.samples, masks, ignore, search=False))

        def compare(sample: Sample, mask: np.ndarray) -> tuple[object, np.ndarray]:
            truth, found = torch.from_numpy(masks.read(sample))[None], torch.from_numpy(mask)[None]
            found = found if found.shape == truth.shape else resize_labels(found, truth.shape[1:])
            borders = boundary_counts(truth[0].numpy(), found[0].numpy(), len(masks.classes))
            return ..., np.hstack([confusion_matrix(truth, found, len(masks.classes)), borders])

        return self.score(masks.samples, predictor, compare, shard, ranks)

    def more_scores(self, confusion: np.ndarray, counts: np.ndarray, classes: list[str]) -> dict[str, Any]:
        return more_scores(confusion, counts, classes)

    def graph(self, checkpoint: Any, bare: bool) -> Graph:
        model, card, (high, wide) = checkpoint.network.eval(), checkpoint.card, checkpoint.card.frame
        if bare:
            return bare_graph(card, _BareSegmenter(model))
        # Traced where there are several windows each way, since one is a special case to the tracer.
        shapes = (2, 3 * high // 2 + 1, 15 * wide // 4), (1, high, wide), (1, high * 2 // 3 + 1, 2 * wide + 3)
        graph = image_graph(card, _ImageToMask(model, card.frame, self.windows), shapes, "mask", "uint8 class indices")
        graph.metadata.update(colours=json.dumps(card.colours), windows=self.windows)
        return graph

    def recognise(self) -> dict[str, Any]:
        return facts_of(open_described(self.model, None) or recognise_segmenter(self.model))


def segmenter_at(
    model: ModelSpec, device: torch.device, samples: Sequence[Sample], masks: Masks | None = None
) -> Predictor:
    """Of any segmenter that can be run, for images like `samples`.

    `masks` of its own domain settle and check how someone else's is fed, and are left reading as its classes.
    """
    serving = SegmentationServing(model, torch.device(model.device_for(str(device))))
    if masks is None or is_whole_export(model.path):
        return serving.predictor(samples)
    return serving.predictor_of(load_runnable(model, samples, masks))


class Segmenting(TorchPredictor):
    card: SegmenterCard

    def __init__(self, checkpoint: ModelCheckpoint, device: torch.device, precision: str, windows: Windows) -> None:
        super().__init__(checkpoint, device, precision)
        self.windows, self._has_cut = windows, False

    @torch.inference_mode()
    def run(self, pixels: Tensor, variant: Any = None, contexts: Any = ()) -> Tensor:
        preprocessing, (_, height, width, _) = self.card.preprocessing, pixels.shape
        at_once = self.batch_size(preprocessing.size, None)
        counts = window_counts(height, width, self.card.frame, self.windows)
        if counts != (1, 1) and self.windows == "auto" and not self._has_cut:
            self._has_cut = True
            log.info(
                "Taking a %dx%d image for a mosaic of %dx%d frames. If it is one view, use --windows never.",
                *(width, height, *self.card.frame[::-1]),
            )
        return masks_of(
            pixels.to(self.device, non_blocking=True),
            lambda x: torch.cat([self.logits(part) for part in x.split(at_once)]),
            preprocessing,
            counts,
        )


class _ImageToMask(nn.Module):
    def __init__(self, model: TaskModel, frame: tuple[int, int], windows: Windows) -> None:
        super().__init__()
        self.model, self.frame, self.windows = model, frame, windows

    def forward(self, image: Tensor) -> Tensor:
        size = image.shape[1:3]
        logits = logits_of(
            image, self.model, self.model.preprocessing, window_counts(size[0], size[1], self.frame, self.windows)
        )
        return resized(logits, size).argmax(1).byte()


class _BareSegmenter(nn.Module):
    def __init__(self, model: Segmenter) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return resized(self.model.decode(self.model.encode(x))[1], x.shape[2:])
