"""A small generator learns to give what a slow one gives."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from cyca.config.schema import Weight, muon_setting
from cyca.engine.crop_loader import CropLoader, as_signed
from cyca.engine.method import Batch, Losses, Update, adam
from cyca.methods.one_way import Generation, OneWay
from cyca.models.generators import Generator
from cyca.models.ops import TrainingOps


class Copy(Generation, frozen=True):
    muon: Weight = muon_setting()


class Copying(OneWay):
    """Each of its loader's images has the teacher's result as further channels."""

    Settings = Copy

    def __init__(
        self, generator: Generator, loaders: Sequence[CropLoader], settings: Copy, device: torch.device
    ) -> None:
        super().__init__(generator, loaders, settings, device)
        self.optimisers = [adam([(generator.parameters(), settings.learning_rate)], muon=settings.muon, in_head=True)]

    def rate_at(self, progress: float) -> float:
        return min(super().rate_at(progress), 1 - progress)

    def step(self, batch: Batch, progress: Tensor, update: Update) -> Losses:
        generator = self.generators[0]
        x, wanted = as_signed(batch["x0"]).tensor_split([generator.shape.in_channels], 1)
        loss = F.mse_loss(generator.run(TrainingOps(), x).float(), wanted)
        update(loss.clamp(min=1e-12).log(), self.optimisers[0])  # as PSNR, so that steps keep their size as it falls
        return {"error": loss}
