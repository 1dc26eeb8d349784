"""A frozen foundation model, which turns images into features."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from cyca.data.dataset import Dataset, as_unit
from cyca.engine.feature_store import FeatureStore
from cyca.errors import CycaError, explain
from cyca.models.base import TaskModel
from cyca.runtime.devices import mixed_precision
from cyca.runtime.progress import progress

log = logging.getLogger(__name__)
SIZE = 224, 224
IMAGES_PER_PASS = {"cuda": 128}
USUAL_PASS = 10


class Foundation:
    name: ClassVar[str]
    repository: ClassVar[str]  # on Hugging Face
    files: ClassVar[tuple[str, ...]]
    megabytes: ClassVar[int]
    licence: ClassVar[str]
    model: TaskModel

    def __init__(self, device: torch.device) -> None:
        self.device = device
        with torch.random.fork_rng([]):
            self.model = self.build(self._fetched()).eval().requires_grad_(False).on(device)

    def build(self, folder: Path) -> TaskModel:
        """From the folder that holds `files`, with all its layers frozen."""
        raise NotImplementedError

    def _fetched(self) -> Path:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        cached = [try_to_load_from_cache(self.repository, file) for file in self.files]
        if all(isinstance(file, str) for file in cached):
            return Path(str(cached[0])).parent
        log.info("Downloading %s from Hugging Face: %d MB, %s licence.", self.repository, self.megabytes, self.licence)
        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
        try:
            paths = [hf_hub_download(self.repository, file) for file in self.files]
        except Exception as error:
            raise CycaError(f"{self.repository} cannot be downloaded ({explain(error)})") from None
        return Path(paths[0]).parent

    @torch.no_grad()
    def features(self, images: Dataset) -> Tensor:
        """Of images at `SIZE`, a row for each."""
        store, rows = FeatureStore(self.model), []
        with progress(f"Asking {self.name}", len(images)) as advance, mixed_precision(self.device):
            for chunk in torch.arange(len(images)).split(IMAGES_PER_PASS.get(self.device.type, USUAL_PASS)):
                x = as_unit(images.take(chunk)[0].to(self.device))
                rows.append(self.model.trained_forward(store.frozen_forward(x))[0].float().cpu())
                advance(int(chunk[-1]) + 1)
        return F.normalize(torch.cat(rows).nan_to_num())

    def text_features(self, texts: Sequence[str]) -> Tensor | None:
        """A row for each class, among the images' features, if the model can read."""
        return None
