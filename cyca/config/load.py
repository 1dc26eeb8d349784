"""From a command's options and its --config file to checked settings."""

import difflib
import tomllib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from cyca.config.options import parse_duration
from cyca.config.schema import General
from cyca.errors import UsageError

MAX_CONFIG_BYTES = 2**16
type Table = dict[str, Any]


@dataclass(frozen=True)
class Config:
    """The tables hold only what the user stated. A stage lays one over its defaults, which depend on the model."""

    general: General
    method: Table
    source: Table  # for training a source model first
    translator: Table  # for the generators of `adapt --recipe cycada`
    seconds: float | None

    def keys_of(self, table: str) -> set[str]:
        return {name if table == "method" else f"{table}.{name}" for name in getattr(self, table)}


def make_config(table: Table, flags: Table, recipes: Collection[str]) -> Config:
    """`flags` are the general settings that are options too."""
    flags = {name: value for name, value in flags.items() if value is not None}
    overruled = ("steps", "time") if "steps" in flags or "time" in flags else ()
    table = {name: value for name, value in table.items() if name not in overruled}
    general = checked(General, {name: table.pop(name) for name in General.model_fields if name in table} | flags)
    if general.steps and general.time:
        raise UsageError("--steps and --time both set the budget. Drop one of them.")
    if general.recipe not in recipes:
        raise UsageError(f"--recipe: there is no {general.recipe!r}. Choose from {', '.join(recipes)}.")
    source, translator = table.pop("source", {}), table.pop("translator", {})
    if not isinstance(source, dict) or not isinstance(translator, dict):
        raise UsageError("--config: source and translator are tables of settings. Name the images with --src.")
    return Config(general, table, source, translator, parse_duration(general.time) if general.time else None)


def check_nested(kind: type[BaseModel], table: Table) -> None:
    """A table for a run within the run, which may have general settings of its own."""
    checked(kind, {name: value for name, value in table.items() if name not in General.model_fields})
    checked(General, {name: value for name, value in table.items() if name in General.model_fields})


def read_config(file: Path, read_text: Callable[[Path], str]) -> Table:
    if not file.is_file() or file.stat().st_size > MAX_CONFIG_BYTES:
        raise UsageError(f"--config: {file} is not a TOML file of up to 64 KiB.")

    def tidy(table: Table) -> Table:
        tidied: Table = {}
        for written, value in table.items():
            if (name := written.lower().replace("-", "_")) in tidied:
                raise UsageError(f"--config: {file} sets {name} twice. Remove one.")
            tidied[name] = tidy(value) if isinstance(value, dict) else value
        return tidied

    try:
        return tidy(tomllib.loads(read_text(file)))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"--config: {file} is not valid TOML: {error}.") from None


def checked[Settings: BaseModel](kind: type[Settings], values: Table) -> Settings:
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
