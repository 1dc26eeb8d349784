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
from cyca.io.images import Image, decode, read_input
from cyca.io.levels import ends, for_network
from cyca.io.pixels import from_signed, levels_of, to_signed, type_for, with_channels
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

    def prepare(self, image: Image) -> np.ndarray:
        """What can be done for one image, on any thread."""
        return for_network(image, self.card.preprocessing.input_range)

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
        levels, dtype = preprocessing.input_range, type_for(preprocessing.input_range)
        if pixels.dtype != dtype or pixels.shape[3] != preprocessing.channels:
            x = with_channels(to_signed(pixels, levels_of(pixels.dtype, levels)), preprocessing.channels)
            pixels = from_signed(x if dtype.is_floating_point else x.clamp(-1, 1), levels_of(dtype, levels), dtype)
        if levels and dtype.is_floating_point:  # the graph has the range built in
            low, span = map(torch.from_numpy, ends(levels))
            pixels = pixels * span + low
        return torch.from_numpy(run_session(self.session, pixels))


class _Predicting[Outcome]:
    """The pipeline's processor."""

    def __init__(self, predictor: Predictor, conclude: Callable[[Sample, np.ndarray], Outcome]) -> None:
        self.predictor, self.device, self.conclude = predictor, predictor.device, conclude
        self.batch_size, self.run = predictor.batch_size, predictor.run

    def load(self, job: Sample) -> Loaded[None]:
        return Loaded(self.predictor.prepare(decode(read_input(job.path))), None, None)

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
