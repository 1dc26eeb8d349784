"""The settings of training. `--config` may set any of them."""

from typing import Annotated, Literal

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


class Ascent(BaseModel, frozen=True, extra="forbid"):
    ascent_steps: int = Field(default=10, ge=0, le=1000)
    alpha: Weight = 1.0
    beta: Weight = 2000.0
    gamma: Weight = 5.0
    ascent_levels: Weight = 0.0  # if set, each step is this many levels of 255 in size, and gamma is not used
    ascent_cells: int = Field(default=0, ge=0, le=4096)  # if set, steps are smooth: they vary over so many cells a side
    relaxation: Literal["paper", "code"] = "paper"
    clip: bool = True
    autoencoder_steps: int = Field(default=300, ge=1, le=10**7)
    prior_weight: Weight = 1.0


class Supervision(Optimisation, frozen=True):
    ascent_share: Share = 0.0  # of each batch, that takes a step of ascent after its random style
    ascent_levels: Positive = 2.0


class Mada(Optimisation, Ascent, frozen=True):
    domains: int = Field(default=3, ge=1, le=20)
    domain_spacing: Annotated[float, Field(gt=0, le=0.5)] = 0.08  # of the run, between one domain and the next
    domain_images: int = Field(default=3000, ge=1)
    meta_rate: Weight = 1e-4
    second_order: bool = True
    meta_test: Literal["sum", "mean"] = "sum"


class Alignment(Optimisation, frozen=True):
    alignment: Weight = 1.0
    loss: Literal["inverted", "minimax", "confusion"] = "inverted"
    discriminator_widths: tuple[Annotated[int, Field(ge=1, le=8192)], ...] = Field(
        default=(500, 500), min_length=1, max_length=8
    )
    discriminator_rate: Positive = 2e-4
    beta1: Annotated[float, Field(ge=0, lt=1)] = 0.5
    gate_window: int = Field(default=1, ge=1, le=10_000)


class Adversarial(Alignment, frozen=True):
    sharing: Literal["untied", "partly", "tied"] = "untied"
    tied_layers: int = Field(default=1, ge=1)
    reads: Literal["features", "logits"] = "features"
    train_head: bool = False
    gate: Share = 0.0


class SelfTraining(Alignment, frozen=True):
    alignment: Weight = 0.1
    discriminator_widths: tuple[Annotated[int, Field(ge=1, le=8192)], ...] = Field(
        default=(256, 256), min_length=1, max_length=8
    )
    discriminator_rate: Positive = 1e-3
    information: Weight = 0.3
    consistency: Weight = 1.0
    confidence: Share = 0.9
    source_first: Share = 0.1  # of the run: how long a model that fails under augmentation learns the source alone
    fitted_teacher: bool = False  # guess with a head that is fitted in closed form, and end with one


class MeanTeacher(Alignment, frozen=True):
    alignment: Weight = 0.01
    gate: Share = 0.6
    consistency: Weight = 1.0
    confidence: Share = 0.0
    target_balance: Share = 0.3
    mixing: Share = 0.5  # of a source image's classes that are pasted on a target image
    matching: Weight = 1.5  # how far the source moves to the target's statistics, at most
    source_first: Share = 0.2
    holds_shares: bool = True
    tutor: bool = True  # whether the default backbone may label the target for another


class Translation(BaseModel, frozen=True, extra="forbid"):
    """The defaults are CycleGAN's."""

    steps: int = Field(default=2000, ge=1, le=10**9)
    batch_size: int = Field(default=1, ge=1, le=65_536)
    crop: int = Field(default=256, ge=32, le=4096)
    learning_rate: Positive = 2e-4
    critic_rate: Positive = 2e-4
    beta1: Annotated[float, Field(ge=0, lt=1)] = 0.5
    weight_decay: Weight = 0.0
    average_decay: Share = 0.0
    warm_up: Share = 0.0  # of the run
    adversarial: Weight = 1.0
    cycle: Weight = 10.0
    cycle_slack: Weight = 0.0  # errors under this count as squares. Plain L1 holds a generator at the identity.
    identity: Weight = 5.0
    semantic: Weight = 0.0
    anchor: Weight = 0.0  # holds the output to the input at first, so that training does not set out inverted
    moments: Weight = 0.0
    halo: Weight = 0.0
    semantic_images: int = Field(default=0, ge=0)  # of each batch; 0 is all
    critic_width: int = Field(default=64, ge=1, le=512)
    critic_norm: bool = True
    regions: int = Field(
        default=0, ge=0, le=255
    )  # clusters that the critic tells apart, where no labeler gives classes
    pool: int = Field(default=50, ge=0, le=1000)
