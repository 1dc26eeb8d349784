"""The settings of every command, and those that most methods share. Each method declares the rest beside its step."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Steps = Annotated[int, Field(ge=1, le=10**9)]


def setting(default: object, meaning: str, **limits: Any) -> Any:
    """The manual's reference is made from these."""
    return Field(default, description=meaning, **limits)


def muon_setting() -> Any:
    return setting(0.0, "Muon's rate on hidden layers, or a segmenter's decoder, as a multiple of AdamW's. 0 is none.")


class Settings(BaseModel, frozen=True, extra="forbid"):
    def unused(self) -> set[str]:
        """The settings that the others leave with no effect."""
        return set()


class General(Settings, frozen=True):
    """These hold for a whole command. The first five are options too, and an option wins."""

    recipe: str = setting("default", "The list of stages to run.")
    arch: str | None = setting(None, "The network. By default the size of the images decides.")
    seed: int = setting(0, "The seed of all randomness.", ge=0, lt=2**63)
    steps: Steps | None = setting(None, "The budget in steps, for all stages together.")
    time: str | None = setting(None, "The budget as a duration, such as `10m`.")
    profile: Literal["cpu", "mps", "cuda"] | None = setting(None, "How much work to afford. By default, the device's.")
    mixed_precision: bool = setting(True, "Whether to compute in 16 bits where the device has the instructions.")
    pretrained: bool = setting(True, "Whether a new backbone starts from pretrained weights.")
    trained_gmacs: float | None = setting(None, "How much of a network's end is trained. 0 is the head alone.", ge=0)
    augmentations: list[str] | None = setting(None, "A list of transforms, in place of those that pass the check.")
    teachers: list[Literal["dinov2", "clip"]] = setting(["dinov2", "clip"], "The foundation models that label photos.")
    guard: bool = setting(True, "False keeps the trained model, whatever the evidence against it.")


class Optimisation(Settings, frozen=True):
    """Every method that trains a classifier or a segmenter has these."""

    steps: Steps = 1500  # the recipe's default; a user's is the whole command's
    batch_size: int = setting(64, "The images of each domain in one step.", ge=2, le=65_536)
    learning_rate: Positive = setting(2e-3, "The peak rate of AdamW.")
    encoder_share: Weight = setting(1.0, "The fraction of that rate for all but the head.")
    weight_decay: Weight = setting(0.02, "The weight decay of AdamW.")
    average_decay: Fraction = setting(0.99, "The decay of the weights' moving average (EMA), which is the result.")
    smoothing: Fraction = setting(0.05, "Label smoothing.")
    balance: Fraction = setting(0.5, "How far the source's classes are evened out, from 0 to 1.")

    @property
    def trains_on_source(self) -> bool:
        """Whether the result must still do the source's task."""
        return True

    def within(self, seconds: float | None, forward_seconds: float) -> Self:
        """With any work between steps scaled down to a time budget, given the time of one image's forward pass."""
        return self
