"""A task model, or its exported file, as the pipeline's network stage."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cyca.data.layout import Sample
from cyca.errors import CycaError
from cyca.inference.forward import Forward
from cyca.inference.pipeline import Loaded, stream
from cyca.io.images import check_levels, decode, read_input
from cyca.io.pixels import FULL_RANGE, from_signed, to_signed, with_channels
from cyca.models.checkpoints.format import ModelCard, ModelCheckpoint, read_card
from cyca.models.checkpoints.onnx_facts import read_onnx_metadata
from cyca.runtime.devices import keep_freed_memory
from cyca.runtime.progress import progress

BATCH_PIXELS = {"cpu": 2**20, "cuda": 2**23, "mps": 2**21}


class Predictor:
    card: ModelCard
    device: torch.device

    def expect(self, images: int) -> None:
        """Hear the size of the job, before it starts."""

    def prepare(self, pixels: np.ndarray) -> np.ndarray:
        """What can be done for one image, on any thread."""
        if pixels.dtype == np.uint16:
            check_levels(pixels, self.card.preprocessing.input_range)
        return pixels

    def batch_size(self, shape: tuple[int, ...], variant: Any) -> int:
        height, width = self.card.preprocessing.size
        return max(BATCH_PIXELS[self.device.type] // max(height * width, shape[0] * shape[1]), 1)

    def run(self, pixels: Tensor, variant: Any = None, contexts: Any = ()) -> Tensor:
        """A classifier's probabilities, or a segmenter's masks at the images' size."""
        raise NotImplementedError


class TorchPredictor(Predictor):
    def __init__(self, checkpoint: ModelCheckpoint, device: torch.device, precision: str) -> None:
        self.card, self.device = checkpoint.card, device
        self.logits = Forward(checkpoint, device, precision)
        keep_freed_memory()

    def expect(self, images: int) -> None:
        self.logits.images = images


class OnnxPredictor(Predictor):
    def __init__(self, path: Path) -> None:
        from cyca.inference.onnx_files import open_session

        metadata = read_onnx_metadata(path)
        card = read_card(metadata, path)
        if not isinstance(card, ModelCard) or metadata.get("layout") != "NHWC":
            raise CycaError(f"{path} is a generator or a bare graph. Export a classifier or segmenter, without --bare.")
        self.card, self.device, self.session = card, torch.device("cpu"), open_session(path)
        self.windows = metadata.get("windows", "auto")

    def run(self, pixels: Tensor, variant: Any = None, contexts: Any = ()) -> Tensor:
        from cyca.inference.onnx_files import run_session

        preprocessing = self.card.preprocessing
        dtype = torch.uint8 if preprocessing.input_range is None else torch.uint16
        if pixels.dtype != dtype or pixels.shape[3] != preprocessing.channels:
            levels = preprocessing.input_range or FULL_RANGE[dtype]
            x = to_signed(pixels, levels if pixels.dtype == dtype else FULL_RANGE[pixels.dtype])
            pixels = from_signed(with_channels(x, preprocessing.channels), levels, dtype)
        return torch.from_numpy(run_session(self.session, pixels))


class _Predicting[Outcome]:
    """The pipeline's processor."""

    def __init__(self, predictor: Predictor, conclude: Callable[[Sample, np.ndarray], Outcome]) -> None:
        self.predictor, self.device, self.conclude = predictor, predictor.device, conclude
        self.batch_size, self.run = predictor.batch_size, predictor.run

    def load(self, job: Sample) -> Loaded[None]:
        return Loaded(self.predictor.prepare(decode(read_input(job.path)).pixels), None, None)

    def finish(self, job: Sample, context: None, result: np.ndarray) -> Outcome:
        return self.conclude(job, result)


def predictions[Outcome](
    samples: Sequence[Sample], predictor: Predictor, conclude: Callable[[Sample, np.ndarray], Outcome]
) -> Iterator[tuple[Sample, Outcome | CycaError]]:
    """What `conclude` makes of the model's output for each image, in order."""
    predictor.expect(len(samples))
    with progress("Predicting", len(samples)) as advance:
        for done, outcome in enumerate(stream(samples, _Predicting(predictor, conclude)), 1):
            yield outcome
            advance(done)
