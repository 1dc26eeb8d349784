"""A task model, or its exported file, as the pipeline's network stage."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cyca.checkpoints.format import ModelCard, ModelCheckpoint, read_card, read_onnx_metadata
from cyca.data.images import check_levels
from cyca.devices import keep_freed_memory
from cyca.errors import CycaError, UsageError
from cyca.inference.precision import float_type, precisions
from cyca.nets.folding import fold_batch_norms
from cyca.nets.pixels import FULL_RANGE, from_signed, to_signed, with_channels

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

    def run(self, pixels: Tensor, variant: Any) -> Tensor:
        """Class probabilities."""
        raise NotImplementedError


class TorchPredictor(Predictor):
    def __init__(self, checkpoint: ModelCheckpoint, device: torch.device, precision: str) -> None:
        self.card, self.device = checkpoint.card, device
        if precision == "int8":
            raise UsageError("--precision: int8 is for generators. Choose auto, float32 or bfloat16.")
        if precision == "auto":  # small networks wait for their files anyway
            small = self.card.architecture.library == "cyca"
            precision = "float32" if small else next(name for name in precisions(device) if name != "int8")
        self.dtype = float_type(precision, device)
        self.model = checkpoint.network.eval()
        fold_batch_norms(self.model, self.model.example(1))
        self.model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        keep_freed_memory()

    def prepare(self, pixels: np.ndarray) -> np.ndarray:
        """Photos are resized here, so that those of different sizes can share a batch."""
        pixels, preprocessing = super().prepare(pixels), self.card.preprocessing
        if pixels.shape[:2] == preprocessing.size or max(pixels.shape) <= 64:
            return pixels
        return preprocessing.to_unit(torch.from_numpy(pixels)[None])[0].permute(1, 2, 0).numpy()

    @torch.inference_mode()
    def run(self, pixels: Tensor, variant: Any) -> Tensor:
        pixels = pixels.to(self.device, non_blocking=True)
        x = pixels.permute(0, 3, 1, 2) if pixels.is_floating_point() else self.card.preprocessing.to_unit(pixels)
        with torch.autocast(self.device.type, self.dtype, self.dtype != torch.float32):
            return self.model(x).float().softmax(1)


class OnnxPredictor(Predictor):
    def __init__(self, path: Path) -> None:
        from cyca.inference.onnx_files import open_session

        metadata = read_onnx_metadata(path)
        card = read_card(metadata, path)
        if not isinstance(card, ModelCard) or metadata.get("layout") != "NHWC":
            raise CycaError(f"{path} is a generator or a bare graph. Export a classifier, without --bare.")
        self.card, self.device, self.session = card, torch.device("cpu"), open_session(path)

    def run(self, pixels: Tensor, variant: Any) -> Tensor:
        preprocessing = self.card.preprocessing
        dtype = torch.uint8 if preprocessing.input_range is None else torch.uint16
        if pixels.dtype != dtype or pixels.shape[3] != preprocessing.channels:
            x = with_channels(
                to_signed(
                    pixels,
                    FULL_RANGE[pixels.dtype]
                    if pixels.dtype != dtype
                    else preprocessing.input_range or FULL_RANGE[dtype],
                ),
                preprocessing.channels,
            )
            pixels = from_signed(x, preprocessing.input_range or FULL_RANGE[dtype], dtype)
        return torch.from_numpy(self.session.run(None, {"image": pixels.contiguous().numpy()})[0])
