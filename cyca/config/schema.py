"""The settings that most methods share. Each adds its own, and `--config` may set any of them."""

from typing import Annotated, Self

from pydantic import BaseModel, Field

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, le=1)]


class Optimisation(BaseModel, frozen=True, extra="forbid"):
    steps: int = Field(default=1500, ge=1, le=10**9)
    batch_size: int = Field(default=64, ge=2, le=65_536)
    learning_rate: Positive = 2e-3
    encoder_share: Weight = 1.0  # of the learning rate, for all but the head
    weight_decay: Weight = 0.02
    average_decay: Share = 0.99
    smoothing: Share = 0.05
    balance: Share = 0.5

    def unused(self) -> set[str]:
        """The settings that the others leave with no effect."""
        return set()

    def within(self, seconds: float | None, forward_seconds: float) -> Self:
        """With any work between steps scaled down to a time budget, given the time of one image's forward pass."""
        return self
