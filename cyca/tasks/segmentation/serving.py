"""Running, scoring and exporting a segmenter."""

import json
import logging
import os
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
from cyca.inference.folders import Batching, Job, Publish, Summary, log_summary, write_folder
from cyca.inference.onnx_graphs import Graph, bare_graph, image_graph
from cyca.inference.pipeline import Loaded
from cyca.inference.predictors import Predictor, TorchPredictor
from cyca.io.files import digest_of_bytes, digest_of_file
from cyca.io.images import Image, decode, encode, read_input
from cyca.io.journal import OutputFolder
from cyca.io.pixels import resize_labels
from cyca.models.base import TaskModel
from cyca.models.checkpoints.format import ModelCheckpoint, SegmenterCard
from cyca.models.decoder import resized
from cyca.models.segmenter import Segmenter
from cyca.runtime.distributed import Ranks
from cyca.tasks.segmentation import TASK
from cyca.tasks.segmentation.loading import load_segmenter, recognise_segmenter
from cyca.tasks.segmentation.masks import Masks, encode_mask, overlaid
from cyca.tasks.segmentation.windows import logits_of, mask_of, window_counts
from cyca.tasks.serving import Serving

log = logging.getLogger(__name__)


class SegmentationServing(Serving):
    task = TASK

    def load(self, samples: Sequence[Sample] = (), labelled: Layout | None = None) -> ModelCheckpoint:
        masks = Masks([labelled]) if labelled is not None and has_masks(labelled) else None
        return load_segmenter(self.model, getattr(masks or labelled, "samples", samples), masks)

    def predictor_of(self, checkpoint: ModelCheckpoint) -> Predictor:
        return Segmenting(checkpoint, self.device, self.precision, self.windows)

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
        fingerprint = digest_of_bytes(json.dumps(settings).encode())
        jobs = [_mask_job(sample, fingerprint, overlay) for sample in layout.distinct]
        predictor.expect(len(jobs))
        names = Sample(str(ckpt), "classes.txt"), "".join(f"{name}\n" for name in card["classes"]).encode()
        outputs = OutputFolder(out, [str(ckpt), *layout.paths])
        summary = write_folder(
            layout,
            jobs,
            outputs,
            lambda publish: _MaskWriting(predictor, publish),
            "Segmenting",
            batching,
            made=[names],
        )
        log_summary(summary)
        return summary

    def evaluate(self, layout: Layout, ignore: Sequence[str], shard: Shard, ranks: Ranks) -> dict[str, Any]:
        predictor: Any = self.predictor() if self.model.is_onnx else None  # its options are checked first
        if not has_masks(layout):
            raise UsageError(f"--src: {layout.src} has no masks to score a segmenter on. Name them with --masks.")
        (masks := Masks([layout])).check_files()
        if predictor is not None:
            masks.interpret([*predictor.card.ignore, *ignore], predictor.card.classes).check()
        else:
            predictor = self.predictor_of(load_segmenter(self.model, masks.samples, masks, ignore, search=False))

        def compare(sample: Sample, mask: np.ndarray) -> tuple[object, np.ndarray]:
            truth, found = torch.from_numpy(masks.read(sample))[None], torch.from_numpy(mask)[None]
            found = found if found.shape == truth.shape else resize_labels(found, truth.shape[1:])
            return ..., confusion_matrix(truth, found, len(masks.classes))

        return self.score(masks.samples, predictor, compare, shard, ranks)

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
        architecture, outputs, _ = recognise_segmenter(self.model)
        return {"network": str(architecture), "outputs": outputs}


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
        logits = logits_of(
            pixels.to(self.device, non_blocking=True),
            lambda x: torch.cat([self.logits(part) for part in x.split(at_once)]),
            preprocessing,
            counts,
        )
        return mask_of(logits, (height, width))


def _mask_job(sample: Sample, settings: str, overlay: bool) -> Job:
    stem = os.path.splitext(sample.relative)[0]
    return Job(sample, f"{stem}.png", settings, more=[Job(sample, f"overlays/{stem}.jpg", settings)] * overlay)


class _MaskWriting:
    """The pipeline's processor."""

    def __init__(self, predictor: Predictor, publish: Publish) -> None:
        assert isinstance(predictor.card, SegmenterCard)
        self.predictor, self.device, self.publish, self.card = predictor, predictor.device, publish, predictor.card
        self.batch_size, self.run = predictor.batch_size, predictor.run

    def load(self, job: Job) -> Loaded[tuple[np.ndarray, str]]:
        data = read_input(job.sample.path)
        pixels = self.predictor.prepare(decode(data).pixels)
        return Loaded(pixels, None, (pixels, digest_of_bytes(data)))

    def finish(self, job: Job, context: tuple[np.ndarray, str], result: np.ndarray) -> dict[str, Any]:
        pixels, digest = context
        if pixels.dtype == np.uint16 and job.more:
            pixels = np.interp(pixels, self.card.preprocessing.input_range or (0, 65_535), (0, 255)).astype(np.uint8)
        for other in job.more:
            self.publish(other, digest, encode(Image(overlaid(pixels, result, self.card.colours)), "jpeg"))
        self.publish(job, digest, encode_mask(result, self.card.colours))
        return {}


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
