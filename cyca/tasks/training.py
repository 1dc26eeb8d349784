"""What training asks of a task: its labelled images, and a model that suits them and the budget."""

import copy
import functools
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch
from torch import Tensor

from cyca.config.load import Table
from cyca.data.dataset import Dataset, ToUnit, digests_of
from cyca.data.layout import Layout, Sample
from cyca.data.transforms import TRANSFORMS
from cyca.engine.loaders import Loader
from cyca.engine.loop import seed_of
from cyca.engine.request import Request
from cyca.errors import UsageError
from cyca.io.files import digest_of_bytes
from cyca.io.levels import AnyRange, as_stated, bands_of
from cyca.models.backbones import DEFAULT_BACKBONE, SMALL_SIDE, Architecture, architecture_named
from cyca.models.base import Preprocessing, TaskModel, make_preprocessing, repeated
from cyca.models.checkpoints.format import ModelCard, ModelCheckpoint, build_model
from cyca.models.checkpoints.spec import ModelSpec
from cyca.models.classifier import Classifier
from cyca.models.small import Compact, Size
from cyca.tasks.base import Problems, Task


@dataclass(frozen=True)
class Defaults:
    """Where a recipe's settings differ from its method's, for each kind of network."""

    small: Table = field(default_factory=dict)  # one that learns from nothing
    large: Table = field(default_factory=dict)  # a pretrained backbone
    frozen: Table = field(default_factory=dict)  # over `large`, where the decoder alone is trained
    detailed: Table = field(default_factory=dict)  # over `frozen`, where that decoder sees every pixel


class Probe(NamedTuple):
    """What the augmentation check tries, and on what."""

    images: Dataset
    model: TaskModel
    transforms: Sequence[str]
    granted: Sequence[str] = ()  # without a trial
    is_trained: bool = False


class Training(ABC):
    task: Task
    samples: list[Sample]
    most_held_out: int  # these three are numbers of images
    most_judged: int
    most_checked: int
    augment_steps: int  # for the model that `augment` trains first
    keep_labels: Collection[str] = TRANSFORMS  # the transforms under which a file's labels can be copied

    def __init__(self, layouts: Sequence[Layout], ignore: Sequence[str | int]) -> None:
        self.layouts, self.ignore = layouts, list(map(str, ignore))

    @abstractmethod
    def labels_identity(self) -> list[object]: ...

    @functools.cached_property
    def digest(self) -> str:
        digests = digests_of([sample.path for sample in self.samples])
        return digest_of_bytes(json.dumps([digests, self.labels_identity()]).encode())

    def twin(self) -> Self:
        """The same files for another model, without reading them again."""
        return copy.copy(self)

    def model_for(self, request: Request, head_may_do: bool = False, targets: Sequence[Sample] = ()) -> ModelCheckpoint:
        """Load or make the model, and freeze what the budget cannot train. With no source, it suits the `targets`."""
        spec, general = request.model, request.general
        torch.manual_seed(seed_of(general.seed, "weights"))
        if spec.ckpt:
            checkpoint = self.load(spec, targets)
        elif spec.classes or spec.head:
            raise UsageError("--classes and --head describe a --ckpt. Without one, classes are named by --src.")
        else:
            card = self.new_card(request, self.samples or targets)
            checkpoint = ModelCheckpoint(build_model(card, request.files.get("weights", general.pretrained)), card)
        self.check_suits(checkpoint.card)
        model = checkpoint.network
        model.pretrained = checkpoint.card.architecture.provider.PRETRAINED and bool(general.pretrained or spec.ckpt)
        if general.trained_gmacs is not None:
            model.freeze(1e9 * general.trained_gmacs)
        elif (macs := self.trained_macs(model, request, head_may_do)) is not None:
            model.freeze(macs)
        model.on(request.ranks.device)
        return checkpoint

    @abstractmethod
    def load(self, spec: ModelSpec, targets: Sequence[Sample] = ()) -> ModelCheckpoint: ...

    @abstractmethod
    def new_card(self, request: Request, samples: Sequence[Sample]) -> ModelCard: ...

    @abstractmethod
    def check_suits(self, card: ModelCard) -> None:
        """Say what training on these images would cost this model."""

    @abstractmethod
    def trained_macs(self, model: TaskModel, request: Request, head_may_do: bool) -> float | None:
        """How much of it the profile lets train. None is all."""

    @abstractmethod
    def defaults(self, model: TaskModel, defaults: Defaults) -> Table: ...

    @abstractmethod
    def dataset(self, card: ModelCard, to_unit: ToUnit | None = None) -> Dataset: ...

    @abstractmethod
    def loader(self, images: Dataset, model: TaskModel, transforms: Collection[str], request: Request) -> Loader: ...

    @abstractmethod
    def probe(self, checkpoint: ModelCheckpoint, images: Dataset, seed: int) -> Probe: ...

    def has_linear_head_alone(self, model: TaskModel) -> bool:
        """Whether all that is trained can be fitted in closed form."""
        return isinstance(model.head, torch.nn.Linear) and model.trains_head_alone

    def head_starts_fitted(self, model: TaskModel) -> bool:
        """Whether a new model's head is first fitted in closed form."""
        return False

    def aimed_at(self, checkpoint: ModelCheckpoint, targets: Sequence[Sample]) -> ModelCheckpoint:
        """With a note of what kind of files it will be given from now on."""
        return checkpoint

    @staticmethod
    def has_labels(layout: Layout) -> bool:
        """Whether a model could be trained on a layout that matches this task."""
        return True

    # `augment` goes on past bad files, so it asks these of a layout that need not be sound.

    @staticmethod
    @abstractmethod
    def labelled(layout: Layout) -> Layout: ...

    @staticmethod
    @abstractmethod
    def problems(layout: Layout, ignore: Sequence[str]) -> Problems: ...

    @staticmethod
    @abstractmethod
    def labels(layout: Layout, card: ModelCard, ignore: Sequence[str]) -> tuple[Callable[[Sample], Tensor], Problems]:
        """How to get an image's label at the network's size, and what is wrong with any."""


def architecture_for(request: Request, native: Size) -> Architecture:
    usual = "compact" if max(native) <= SMALL_SIDE else DEFAULT_BACKBONE
    architecture = architecture_named(request.general.arch or usual)
    if request.weights and not architecture.provider.PRETRAINED:
        raise UsageError(f"--weights is for a timm backbone, and {architecture} is none. Name one with --arch.")
    return architecture


def preprocessing_for(
    request: Request, architecture: Architecture, size: Size, levels: AnyRange | None
) -> Preprocessing:
    _, mean, std, _ = architecture.usual_input
    channels, stated = bands_of(levels) or len(mean), request.model.preprocessing
    usual = {"size": size, "mean": repeated(mean, channels), "std": repeated(std, channels)}
    return make_preprocessing(
        channels, **(usual | stated | {"input_range": as_stated(stated.get("input_range"), levels)})
    )


def small_probe(checkpoint: ModelCheckpoint, size: Size, seed: int) -> TaskModel:
    torch.manual_seed(seed_of(seed, "probe"))
    neutral = make_preprocessing(checkpoint.card.preprocessing.channels, size=size, mean=[0.5], std=[0.5])
    probe = Classifier(Compact(len(checkpoint.card.classes), neutral.channels, size), neutral)
    return probe.on(checkpoint.network.mean.device)
