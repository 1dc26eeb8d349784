"""Task models: a network with its preprocessing, seen as frozen early layers, trained late ones and a head."""

import math
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import BaseModel, Field, ValidationError, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from cyca.config.options import MAX_BANDS
from cyca.errors import UsageError
from cyca.io.levels import for_bands
from cyca.io.pixels import Levels, levels_of, middle, with_channels

Side = Annotated[int, Field(ge=8, le=4096)]
Finite = Annotated[float, Field(allow_inf_nan=False)]
MOST_ASPECT = 16  # a longer strip is shortened before it is resized for a crop, or it could fill the memory


class Preprocessing(BaseModel, frozen=True, extra="forbid"):
    """Pixels are scaled to 0..1, resized to `size`, and standardised. `mean` has one entry for each channel."""

    size: tuple[Side, Side]  # height, width
    mean: tuple[Finite, ...]
    std: tuple[Annotated[float, Field(gt=0, allow_inf_nan=False)], ...]
    input_range: Levels | None = None  # of 16-bit files and scans
    # Format version 2. They are left out at their defaults, so that earlier files and their digests stay as they are.
    crop: float | None = Field(None, ge=0.25, le=1, exclude_if=lambda crop: crop is None)  # timm's crop_pct
    interpolation: Literal["bilinear", "bicubic"] = Field("bilinear", exclude_if=lambda name: name == "bilinear")
    # Format version 3. `floor` puts a crop that cannot be centred where transformers does, and not where torchvision
    # does. `squash` resizes to the crop's shape first. `bgr` reverses the channels, after all else.
    crop_mode: Literal["center", "floor", "squash"] = Field("center", exclude_if=lambda mode: mode == "center")
    bgr: bool = Field(False, exclude_if=lambda bgr: not bgr)
    # Format version 4, for a segmenter whose decoder sees all of `size`: the size at which its backbone sees that.
    backbone_size: tuple[Side, Side] | None = Field(None, exclude_if=lambda size: size is None)

    @model_validator(mode="after")
    def _check_channels(self) -> Preprocessing:
        if not 0 < len(self.mean) == len(self.std) <= MAX_BANDS:
            raise ValueError("mean and std need one number for each channel")
        return self

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def resizes_plainly(self) -> bool:
        return self.crop is None and self.interpolation == "bilinear"

    @staticmethod
    def side_before_crop(side: int, crop: float) -> int:
        return math.floor(side / crop)

    def __str__(self) -> str:
        resizing = (
            f"{self.size[1]}x{self.size[0]}, {self.interpolation}, {f'crop {self.crop}' if self.crop else 'whole'}"
        )
        resizing += " of a squashed image" * bool(self.crop and self.crop_mode == "squash")
        return f"{resizing}, mean {list(self.mean)}, std {list(self.std)}" + ", as BGR" * self.bgr

    def to_unit(self, pixels: Tensor, size: tuple[int, int] | None = None) -> Tensor:
        """An NHWC batch from `for_network` as NCHW floats from 0 to 1: as the network takes it, or whole at `size`."""
        low, high = levels_of(pixels.dtype, self.input_range)
        x = with_channels(
            pixels if pixels.is_floating_point() else pixels.float().sub_(low).div_(high - low), self.channels
        ).permute(0, 3, 1, 2)
        if size or self.crop is None:
            return self._resized(x, size or self.size)
        high, wide = (self.side_before_crop(side, self.crop) for side in self.size)
        if self.crop_mode == "squash":
            return middle(self._resized(x, (high, wide)), self.size)
        longest = MOST_ASPECT * torch.sym_min(x.shape[2], x.shape[3])
        x = middle(x, [torch.sym_min(side, longest) for side in x.shape[2:]])
        height, width = x.shape[2:]
        covering = torch.sym_max(high, wide * height // width), torch.sym_max(wide, high * width // height)
        x = self._resized(x, covering)
        for axis, side in enumerate(self.size, 2) if self.crop_mode == "floor" else ():
            x = x.index_select(axis, torch.arange(side, device=x.device) + (x.shape[axis] - side) // 2)
        return middle(x, self.size)

    def _resized(self, x: Tensor, size: tuple[Any, Any]) -> Tensor:
        x = F.interpolate(x, size, mode=self.interpolation, antialias=True)
        return x.clamp(0, 1) if self.interpolation == "bicubic" else x  # which overshoots


def repeated(values: tuple[float, ...], channels: int) -> tuple[float, ...]:
    """One for each band, as timm repeats a first layer's filters."""
    return (values * channels)[:channels]


def make_preprocessing(channels: int, **fields: Any) -> Preprocessing:
    for name in "mean", "std":
        fields[name] = tuple(fields[name]) * (channels if len(fields[name]) == 1 else 1)
        if len(fields[name]) != channels:
            raise UsageError(f"--{name}: the network has {channels} channel(s). Give one number, or one for each.")
    if channels not in (1, 3):  # the range then says how many bands an image needs
        fields["input_range"] = for_bands(fields.get("input_range") or (0, 255), channels)
    try:
        return Preprocessing(**fields)
    except ValidationError as error:
        raise UsageError(f"--{error.errors()[0]['loc'][0]}: {error.errors()[0]['msg']}.") from None


class TaskModel(nn.Module):
    """`trained_forward(frozen_forward(x))` gives features and logits for images in 0..1. Nothing need be frozen."""

    mean: Tensor
    std: Tensor
    frozen_macs = 0.0  # multiply-adds of `frozen_forward`, for one image
    takes_crops = False  # whether it runs at sizes other than its own
    is_dense = False  # whether it predicts for each pixel
    pretrained = False  # whether its backbone had learnt from other images before

    def __init__(self, network: nn.Module, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("mean", torch.empty(0), persistent=False)
        self.register_buffer("std", torch.empty(0), persistent=False)
        self.preprocess_as(preprocessing)
        self._frozen: list[nn.Module] = []

    def preprocess_as(self, preprocessing: Preprocessing) -> None:
        self.preprocessing = preprocessing
        self.mean, self.std = (
            self.mean.new_tensor(part).view(-1, 1, 1) for part in (preprocessing.mean, preprocessing.std)
        )

    def standardise(self, x: Tensor) -> Tensor:
        x = (x - self.mean) / self.std
        return (x.flip(1) if self.preprocessing.bgr else x).contiguous(memory_format=torch.channels_last)

    @property
    def head(self) -> nn.Module:
        raise NotImplementedError

    @property
    def trains_head_alone(self) -> bool:
        return sum(parameter.requires_grad for parameter in self.parameters()) == len(list(self.head.parameters()))

    def example(self, count: int) -> Tensor:
        size = count, self.preprocessing.channels, *self.preprocessing.size
        return torch.rand(size, generator=torch.Generator().manual_seed(0)).to(self.mean.device)

    def for_crops(self, size: tuple[int, int]) -> TaskModel:
        """A frozen model for judging small crops of its images."""
        return self

    def on(self, device: torch.device) -> Self:
        return self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def macs(self) -> float:
        """Multiply-adds for one image."""
        return trace_work(self.network, self.example(1))[-1][1]

    def freeze(self, trained_macs: float) -> None:
        """Freeze early layers until about this many multiply-adds for each image are left to train."""
        raise NotImplementedError

    def read(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Features and logits in one pass, with gradients all the way back to the images."""
        raise NotImplementedError

    def frozen_forward(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def stem(self, x: Tensor) -> Tensor:
        """`frozen_forward` is `after_stem(stem(x))`. The stem is the part that fine-tuning leaves alone too."""
        return self.frozen_forward(x)

    def after_stem(self, x: Tensor) -> Tensor:
        return x

    @property
    def stem_macs(self) -> float:
        return self.frozen_macs

    def stem_modules(self) -> list[nn.Module]:
        return self._frozen

    def frozen_modules(self) -> list[nn.Module]:
        return self._frozen

    def trained_forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def train(self, mode: bool = True) -> TaskModel:
        super().train(mode)
        for module in self._frozen:
            module.training = False
        return self


def trace_work(network: nn.Module, x: Tensor) -> list[tuple[nn.Module, float]]:
    """Every module in the order in which it starts, with the multiply-adds done before then. Last comes the total."""
    order: dict[nn.Module, float] = {}
    done = 0.0

    def start(module: nn.Module, inputs: tuple) -> None:
        order.setdefault(module, done)

    def end(module: nn.Module, inputs: tuple, output: Tensor) -> None:
        nonlocal done
        if isinstance(module, nn.Conv2d | nn.Linear):
            done += output.numel() * module.weight[0].numel() / len(x)

    hooks = [module.register_forward_pre_hook(start) for module in network.modules()]
    hooks += [module.register_forward_hook(end) for module in network.modules()]
    training = network.training
    with torch.no_grad():
        network.eval()(x)
    network.train(training)
    for hook in hooks:
        hook.remove()
    return [*order.items(), (network, done)]
