"""DINOv2 (Oquab et al., 2023). It is the default backbone too, so the feature store serves both."""

from pathlib import Path

import torch

from cyca.models.backbones import DEFAULT_BACKBONE, IMAGENET_MEAN, IMAGENET_STD
from cyca.models.base import TaskModel, make_preprocessing
from cyca.models.classifier import Classifier
from cyca.models.providers import timm
from cyca.models.small import Size
from cyca.teachers.foundation import SIZE, Foundation


class Dinov2(Foundation):
    name, megabytes, licence = "DINOv2", 88, "Apache 2.0"
    repository, files = f"timm/{DEFAULT_BACKBONE}", ("model.safetensors",)

    def build(self, folder: Path) -> TaskModel:
        network = timm.build(DEFAULT_BACKBONE, 2, 3, SIZE, folder / self.files[0])
        model = Classifier(network, make_preprocessing(3, size=SIZE, mean=IMAGENET_MEAN, std=IMAGENET_STD))
        model.freeze(0)
        return model

    @staticmethod
    def for_frames(device: torch.device, frame: Size, pixels: int) -> TaskModel:
        """As in the default segmenter for such frames."""
        return _ForFrames(device, timm.window_size(DEFAULT_BACKBONE, frame, pixels)).model


class _ForFrames(Dinov2):
    def __init__(self, device: torch.device, size: Size) -> None:
        self.preprocessing = make_preprocessing(3, size=size, mean=IMAGENET_MEAN, std=IMAGENET_STD)
        super().__init__(device)

    def build(self, folder: Path) -> TaskModel:
        model = timm.segmenter(DEFAULT_BACKBONE, self.preprocessing, 2, folder / self.files[0])
        model.freeze(0)
        return model
