"""A task model, or its exported file, as the pipeline's network stage."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cyca.config.options import Windows
from cyca.errors import CycaError, UsageError
from cyca.inference.precision import float_type, precisions
from cyca.io.images import check_levels
from cyca.io.pixels import FULL_RANGE, from_signed, to_signed, with_channels
from cyca.models.checkpoints.format import ModelCard, ModelCheckpoint, SegmenterCard, read_card, read_onnx_metadata
from cyca.models.folding import fold_batch_norms, store_weights_as
from cyca.models.windows import logits_of, mask_of, window_counts
from cyca.runtime.devices import keep_freed_memory

log = logging.getLogger(__name__)
BATCH_PIXELS = {"cpu": 2**18, "cuda": 2**23, "mps": 2**21}


class Predictor:
    card: ModelCard
    device: torch.device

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
        if precision == "int8":
            raise UsageError("--precision: int8 is for generators. Choose auto, float32 or bfloat16.")
        if precision == "auto":  # small classifiers wait for their files anyway
            small = self.card.architecture.library == "cyca" and max(self.card.preprocessing.size) <= 128
            precision = "float32" if small else next(name for name in precisions(device) if name != "int8")
        self.dtype = float_type(precision, device)
        self.model = checkpoint.network.eval()
        if any(isinstance(module, nn.BatchNorm2d) for module in self.model.modules()):
            fold_batch_norms(self.model, self.model.example(1))
        self.model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        store_weights_as(self.model, self.dtype)
        keep_freed_memory()

    def logits(self, x: Tensor) -> Tensor:
        with torch.autocast(self.device.type, self.dtype, self.dtype != torch.float32):
            return self.model(x).float()


class Classifying(TorchPredictor):
    def prepare(self, pixels: np.ndarray) -> np.ndarray:
        """Photos are resized here, so that those of different sizes can share a batch."""
        pixels, preprocessing = super().prepare(pixels), self.card.preprocessing
        if pixels.shape[:2] == preprocessing.size or max(pixels.shape) <= 64:
            return pixels
        return preprocessing.to_unit(torch.from_numpy(pixels)[None])[0].permute(1, 2, 0).numpy()

    @torch.inference_mode()
    def run(self, pixels: Tensor, variant: Any = None, contexts: Any = ()) -> Tensor:
        pixels = pixels.to(self.device, non_blocking=True)
        x = pixels.permute(0, 3, 1, 2) if pixels.is_floating_point() else self.card.preprocessing.to_unit(pixels)
        return self.logits(x).softmax(1)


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


def predictor_for(
    checkpoint: ModelCheckpoint, device: torch.device, precision: str, windows: Windows = "auto"
) -> Predictor:
    if checkpoint.card.kind == "segmenter":
        return Segmenting(checkpoint, device, precision, windows)
    return Classifying(checkpoint, device, precision)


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
