"""From a training command's options and its --config file to checked settings."""

import difflib
import logging
import time
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from cyca.config.options import PathLike, parse_duration
from cyca.data.tables import read_text
from cyca.errors import UsageError
from cyca.io.files import as_path
from cyca.methods.cyclegan import Translation
from cyca.runtime.distributed import Ranks
from cyca.workflows.loading import Hints

log = logging.getLogger(__name__)
MAX_CONFIG_BYTES = 2**16


class TrainingOptions(Hints, total=False):
    """The options that `train model` and `adapt` share, as the command line takes them."""

    ckpt: PathLike | None
    recipe: str | None
    steps: int | None
    time: str | None
    seed: int | None
    config: PathLike | dict[str, Any] | None
    exclude: Sequence[str]
    masks: PathLike | None
    ignore: Sequence[str | int]
    weights: PathLike | None
    range: str | None
    key: str | None
    device: str
    dry_run: bool
    tensorboard: bool
    overwrite: bool


class General(BaseModel, frozen=True, extra="forbid"):
    """What holds for a whole command. The first five are options too, and those win."""

    recipe: str = "default"
    arch: str | None = None
    seed: int = Field(0, ge=0, lt=2**63)
    steps: int | None = Field(None, ge=1, le=10**9)
    time: str | None = None
    mixed_precision: bool = True
    pretrained: bool = True
    trained_gmacs: float | None = Field(None, ge=0)  # of a large network, for each image; the rest is frozen
    augmentations: list[str] | None = None  # by default, those that leave the classes intact
    guard: bool = True


@dataclass(frozen=True)
class Plan:
    out: Path
    general: General
    method: dict[str, Any]  # the config's settings for the recipe's method
    source: dict[str, Any]  # and, under [source], those for training a source model first
    translator: dict[str, Any]  # and, under [translator], those for the generators of `adapt --recipe cycada`
    seconds: float | None
    options: TrainingOptions
    started: float
    ranks: Ranks

    def settings[Settings: BaseModel](
        self, kind: type[Settings], defaults: dict[str, Any], stated: dict[str, Any], least_batch: int
    ) -> Settings:
        """A default batch grows until the ranks can share it. A stated one is never changed."""
        settings: Any = checked(kind, defaults | stated)
        size, count = settings.batch_size, self.ranks.count
        shared = count * max(-(-size // count), least_batch)
        if shared != size and "batch_size" in stated:
            raise UsageError(f"batch_size {size} cannot be split among {count} processes. Use {shared}.")
        if shared != size:
            log.info("Using batches of %d, so that %d processes can share them.", shared, count)
        return settings.model_copy(update={"batch_size": shared})

    def identity(self, command: str) -> dict[str, Any]:
        """The options that decide the result, apart from the budget and the files."""
        flags: dict[str, Any] = dict(self.options)
        general = self.general.model_dump(exclude={"recipe", "arch", "seed", "steps", "time"}, exclude_defaults=True)
        return {
            "command": command,
            **{f"--{name}": flags.get(name) for name in ("classes", "size", "mean", "std", "range", "key")},
            "--ignore": list(flags.get("ignore") or ()) or None,
            **{f"--{name}": getattr(self.general, name) for name in ("recipe", "arch", "seed")},
            "--config": [general, self.method, self.source, *[self.translator] * bool(self.translator)],
        }

    def keys_of(self, table: str) -> list[str]:
        return [f"{table}.{name}" for name in getattr(self, table)]

    def stated(self, *names: str) -> set[str]:
        """Those of these general settings that the user gave."""
        return self.general.model_fields_set & set(names)

    def warn_of_unused(self, names: Iterable[str]) -> dict[str, Any]:
        """Returns what the summary says of them."""
        if not (names := sorted(names)):
            return {}
        log.warning(
            "--config: nothing in this run reads %s. Remove that, or choose another --recipe.", ", ".join(names)
        )
        return {"unused_settings": names}

    def every_setting(self, settings: BaseModel, default_steps: int) -> dict[str, Any]:
        steps = None if self.seconds else self.general.steps or default_steps
        return self.general.model_dump() | settings.model_dump() | {"steps": steps}


def make_plan(out: PathLike, options: TrainingOptions, recipes: Sequence[str], folder: bool = False) -> Plan:
    started, out = time.monotonic(), as_path(out)
    out = out.resolve() if out.name in ("", "..") else out
    if unknown := options.keys() - TrainingOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    if folder and (out.is_file() or out.suffix.lower() == ".safetensors"):
        raise UsageError(f"--out: {out} is a file's name. Name a folder.")
    if not folder and out.suffix.lower() != ".safetensors":
        raise UsageError(f"--out: {out} must end in .safetensors. `cyca export` makes ONNX from that file.")
    file = options.get("config")
    config = dict(file) if isinstance(file, dict) else _read_config(as_path(file)) if file else {}
    flags = {name: value for name, value in options.items() if name in General.model_fields and value is not None}
    if "steps" in flags or "time" in flags:
        config = {name: value for name, value in config.items() if name not in ("steps", "time")}
    general = checked(General, {name: config.pop(name) for name in General.model_fields if name in config} | flags)
    if general.steps and general.time:
        raise UsageError("--steps and --time both set the budget. Drop one of them.")
    if general.recipe not in recipes:
        raise UsageError(f"--recipe: there is no {general.recipe!r}. Choose from {', '.join(recipes)}.")
    source, translator = config.pop("source", {}), config.pop("translator", {})
    if not isinstance(source, dict) or not isinstance(translator, dict):
        raise UsageError("--config: source and translator are tables of settings. Name the images with --src.")
    checked(Translation, {name: value for name, value in translator.items() if name not in General.model_fields})
    checked(General, {name: value for name, value in translator.items() if name in General.model_fields})
    seconds = parse_duration(general.time) if general.time else None
    ranks = Ranks.join(options.get("device", "auto"))
    return Plan(out, general, config, source, translator, seconds, options, started, ranks)


def _read_config(file: Path) -> dict[str, Any]:
    if not file.is_file() or file.stat().st_size > MAX_CONFIG_BYTES:
        raise UsageError(f"--config: {file} is not a TOML file of up to 64 KiB.")

    def tidy(table: dict[str, Any]) -> dict[str, Any]:
        tidied: dict[str, Any] = {}
        for written, value in table.items():
            if (name := written.lower().replace("-", "_")) in tidied:
                raise UsageError(f"--config: {file} sets {name} twice. Remove one.")
            tidied[name] = tidy(value) if isinstance(value, dict) else value
        return tidied

    try:
        return tidy(tomllib.loads(read_text(file)))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"--config: {file} is not valid TOML: {error}.") from None


def checked[Settings: BaseModel](kind: type[Settings], values: dict[str, Any]) -> Settings:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        if first["type"] != "extra_forbidden":
            raise UsageError(f"{name} cannot be {first['input']!r}. {first['msg']}.") from None
        known = [*kind.model_fields, *General.model_fields]
        close = difflib.get_close_matches(name, known, 1)
        remedy = f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(sorted(set(known)))}."
        raise UsageError(f"--config: this recipe has no setting {name!r}. {remedy}") from None
