"""What the methods that train a single generator share."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from cyca.config.schema import Fraction, Positive, Settings, Steps, setting
from cyca.engine.crop_loader import CropLoader, as_signed
from cyca.engine.method import Batch, Draw, Ema, Losses, Method, Update
from cyca.models.generators import Generator

WARM_UP = 0.02


class Generation(Settings, frozen=True):
    regions: ClassVar[int] = 0  # these methods compare whole images
    steps: Steps = 2000
    batch_size: int = setting(4, "The crops of each domain in one step.", ge=1, le=65_536)
    crop: int = setting(128, "The side of a crop, in pixels.", ge=32, le=4096)
    learning_rate: Positive = setting(1e-3, "The generator's rate. It falls to zero over the second half of the run.")
    average_decay: Fraction = setting(0.99, "The decay of the generator's moving average (EMA), which is the result.")


class OneWay(Method):
    settings: Any
    ema: Ema

    def __init__(
        self, generator: Generator, loaders: Sequence[CropLoader], settings: Generation, device: torch.device
    ) -> None:
        super().__init__()
        self.loaders, self.settings = loaders, settings
        self.generators: Any = nn.ModuleList([generator])
        self.generators.to(device).to(memory_format=torch.channels_last)
        self.ema = Ema(self.generators, settings.average_decay)
        OneWay.prepare(self, 0, 0)

    def rate_at(self, progress: float) -> float:
        return min(2 * (1 - progress), 1, 0.1 + 0.9 * progress / WARM_UP)

    def prepare(self, step: int, progress: float) -> None:
        for loader in self.loaders:
            loader.turn_to(step)

    def fetch(self, draw: Draw) -> Batch:
        return {
            f"x{side}": loader.take(draw(torch.ones(loader.count), self.settings.batch_size))[0]
            for side, loader in enumerate(self.loaders)
        }

    def descend(self, losses: Losses, update: Update) -> None:
        """Step the generator. Each loss is weighted by the setting of its name."""
        weighted = [getattr(self.settings, name) * loss for name, loss in losses.items()]
        update(torch.stack(weighted).sum(), self.optimisers[0])


def mirrored_at_random(stored: Tensor, keeps: Tensor | None = None) -> Tensor:
    """In -1..1."""
    x = as_signed(stored)
    return torch.where(torch.rand(len(x), 1, 1, 1, device=x.device) < 0.5 if keeps is None else keeps, x, x.flip(3))
