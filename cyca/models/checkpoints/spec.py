"""A network's file, with what its owner says that the file does not."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from cyca.config.options import PathLike, parse_numbers, parse_range, parse_size
from cyca.io.files import checkpoint_path
from cyca.models.backbones import Architecture, architecture_named
from cyca.models.checkpoints.torch_files import program_in


class Hints(TypedDict, total=False):
    """What someone else's model does not say of itself, as the command line takes it."""

    arch: str | None
    classes: str | Sequence[str] | None
    size: str | int | None
    mean: str | Sequence[float] | None
    std: str | Sequence[float] | None
    head: PathLike | None
    crop: float | None
    interpolation: str | None
    trust: bool | None


@dataclass(frozen=True)
class ModelSpec:
    """The fields are the options of those names. Without `ckpt`, they describe a new model."""

    ckpt: PathLike | None = None
    key: str | None = None
    range: str | None = None
    arch: str | None = None
    classes: str | Sequence[str] | None = None
    size: str | int | None = None
    mean: str | Sequence[float] | None = None
    std: str | Sequence[float] | None = None
    head: PathLike | None = None
    crop: float | None = None
    interpolation: str | None = None
    trust: bool | None = None

    @property
    def path(self) -> Path:
        assert self.ckpt is not None
        return checkpoint_path(self.ckpt)

    @property
    def is_onnx(self) -> bool:
        return self.path.suffix.lower() == ".onnx"

    @property
    def is_black_box(self) -> bool:
        """Whether it is an ONNX, torch.export or TorchScript file, which can be run but not trained."""
        return bool(self.ckpt and (self.is_onnx or program_in(self.path)))

    def device_for(self, wanted: str) -> str:
        """ONNX Runtime is installed for the CPU alone, and a traced program may have the CPU written into it."""
        return "cpu" if self.is_black_box else wanted

    @property
    def architecture(self) -> Architecture | None:
        return architecture_named(self.arch) if self.arch else None

    @property
    def hints(self) -> dict[str, Any]:
        """What was given of the things that cyca's own files say of themselves."""
        names = (name for name in Hints.__annotations__ if name != "trust")
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    @property
    def states_normalisation(self) -> bool:
        return self.mean is not None and self.std is not None

    @property
    def preprocessing(self) -> dict[str, Any]:
        """The fields of `Preprocessing` that were given."""
        given: Mapping[str, Any] = self.hints
        stated = {name: given[name] for name in ("crop", "interpolation") if name in given}
        stated |= {name: parse_numbers(str(given[name]), f"--{name}") for name in ("mean", "std") if name in given}
        stated |= {"size": parse_size(str(self.size))} if "size" in given else {}
        return stated | ({} if self.range is None else {"input_range": parse_range(str(self.range))})
