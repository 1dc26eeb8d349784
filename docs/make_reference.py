"""Writes reference.md from the code. A test holds that it is up to date."""

import dataclasses
import inspect
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click

import cyca
from cyca.cli import COMMANDS
from cyca.config.profiles import PROFILES, Profile
from cyca.config.schema import General, Optimisation
from cyca.methods.adda import Adversarial, Alignment
from cyca.methods.ascent import Ascent
from cyca.methods.copying import Copy
from cyca.methods.cut import Contrast
from cyca.methods.cyclegan import Translation
from cyca.methods.distillation import MaskLearning
from cyca.methods.mada import MadaSettings
from cyca.methods.mean_teacher import MeanTeacherSettings
from cyca.methods.one_way import Generation
from cyca.methods.redrawing import Redraw
from cyca.methods.self_training import SelfTrainingSettings
from cyca.methods.shot import ShotSettings
from cyca.methods.supervised import Supervision

PAGE = Path(__file__).with_name("reference.md")
SETTINGS = {
    "Every command that trains": General,
    "Every classifier and segmenter": Optimisation,
    "`train model` with `default` or `plain`, and the `[source]` table of `adapt`": Supervision,
    "Every recipe of `adapt`": Alignment,
    "`adapt` with `adda`, `dann`, `confusion` or `cycada`": Adversarial,
    "`adapt` with `default`, for a classifier": SelfTrainingSettings,
    "`adapt` with `shot`": ShotSettings,
    "`adapt` with `default`, for a segmenter": MaskLearning,
    "`adapt` with `default`, for a segmenter that trains itself": MeanTeacherSettings,
    "`augment`, and `train model` with `mada`": Ascent,
    "`train model` with `mada`": MadaSettings,
    "`train translator`, and the `[translator]` table of `adapt` with `cycada`": Translation,
    "`train translator` with `--arch redraw`, `--recipe cut` or `--teacher`": Generation,
    "`train translator --arch redraw`": Redraw,
    "`train translator --recipe cut`": Contrast,
    "`train translator --teacher`": Copy,
}


def table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    lines = [list(header), *([str(cell).replace("|", "\\|") for cell in row] for row in rows)]
    lines.insert(1, ["---"] * len(lines[0]))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def options() -> Iterator[str]:
    commands = {
        name: one for name, one in COMMANDS.items() if not isinstance(one, click.Group) and name != "completion"
    }
    users: dict[tuple[str, str], list[str]] = {}
    for name, command in commands.items():
        context = click.Context(command, show_default=True)
        for usage, meaning in filter(None, (one.get_help_record(context) for one in command.params)):
            users.setdefault((usage, " ".join(meaning.split()).replace("<out>", "OUT")), []).append(name)
    yield "## Options"
    yield "`model` and `translator` are the two commands of `cyca train`."
    rows = sorted((f"`{usage}`", names, meaning) for (usage, meaning), names in users.items())
    yield table(
        ["Option", "Commands", "Meaning"],
        ((usage, "all" if names == list(commands) else ", ".join(names), meaning) for usage, names, meaning in rows),
    )


def settings() -> Iterator[str]:
    yield "## Settings"
    yield (
        "These go in the file that `--config` names. Their defaults depend on the recipe and the network, so add "
        "`--dry-run` to your command to see them."
    )
    for title, kind in SETTINGS.items():
        fields: dict[str, Any] = {name: one for name, one in kind.model_fields.items() if one.description}
        yield f"### {title}"
        own = {name: one for name, one in fields.items() if name in inspect.get_annotations(kind)}
        yield table(
            ["Setting", "Meaning"], ((f"`{name}`", one.description + choices(one)) for name, one in own.items())
        )


def choices(field: Any) -> str:
    names = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    return f" It is one of {', '.join(f'`{name}`' for name in names)}." if names else ""


def profiles() -> Iterator[str]:
    yield "## Profiles"
    yield "A profile says how much work a run can afford. The device picks one, and the setting `profile` overrules it."
    rows = (
        (
            one.metadata["meaning"],
            *(str(getattr(profile, one.name)).replace("inf", "no limit") for profile in PROFILES.values()),
        )
        for one in dataclasses.fields(Profile)
    )
    yield table(["", *(f"`{name}`" for name in PROFILES)], rows)


def functions() -> Iterator[str]:
    yield "## Python"
    yield (
        "Each command is a function of `cyca` with the same options, but for `--devices`. Hyphens become underscores, "
        "and `config` may be a dictionary. A mistake raises `cyca.CycaError`, and notes go to the `cyca` logger."
    )
    for name in cyca.__all__:
        if inspect.isfunction(function := getattr(cyca, name)):
            named = [
                one for one in inspect.signature(function).parameters.values() if one.kind is one.POSITIONAL_OR_KEYWORD
            ]
            yield (
                f"`cyca.{name}({', '.join([*(one.name for one in named), '...'])})`<br>\n"
                + re.sub(r"\s+", " ", function.__doc__ or "").strip()
            )


def reference() -> str:
    head = ["# Reference", "`docs/make_reference.py` makes this page from the code."]
    return "\n\n".join([*head, *options(), *settings(), *profiles(), *functions()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference())
