"""The options that several functions share, as the command line takes them, and their way to a request."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cyca.config.load import check_nested, make_config, read_config
from cyca.config.options import PathLike
from cyca.config.registry import Registry
from cyca.config.schema import General
from cyca.data.layout import Layout, Sample
from cyca.data.selection import select
from cyca.data.tables import read_text
from cyca.data.unlabelled import Unlabelled, by_content
from cyca.engine.request import Request
from cyca.errors import UsageError
from cyca.io.files import as_path, named_files
from cyca.methods.cyclegan import Translation
from cyca.models.checkpoints.spec import Hints, ModelSpec
from cyca.runtime.distributed import Ranks

Sources = PathLike | Sequence[PathLike]


class TrainingOptions(Hints, total=False):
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


def make_request(out: PathLike, options: TrainingOptions, recipes: Registry, folder: bool = False) -> Request:
    started, out = time.monotonic(), as_path(out)
    out = out.resolve() if out.name in ("", "..") else out
    if unknown := options.keys() - TrainingOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    if folder and (out.is_file() or out.suffix.lower() == ".safetensors"):
        raise UsageError(f"--out: {out} is a file's name. Name a folder.")
    if not folder and out.suffix.lower() != ".safetensors":
        raise UsageError(f"--out: {out} must end in .safetensors. `cyca export` makes ONNX from that file.")
    file = options.get("config")
    table = file if isinstance(file, dict) else read_config(as_path(file), read_text) if file else {}
    config = make_config(table, _those(options, General.model_fields), recipes)
    check_nested(Translation, config.translator)
    named_files(**_those(options, ("ckpt", "head", "weights")))
    model = ModelSpec(**_those({**options, "arch": config.general.arch}, ModelSpec.__annotations__))
    ranks, switches = Ranks.join(options.get("device", "auto")), ("overwrite", "dry_run", "tensorboard")
    return Request(out, config, model, ranks, started=started, **_those(options, ("weights", "ignore", *switches)))


def _those(options: Mapping[str, Any], names: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in names and value is not None}


def source_layouts(src: Sources | None, options: TrainingOptions) -> list[Layout]:
    """The training split of each --src."""
    paths: list[Path] = [as_path(path) for path in ([src] if isinstance(src, str | os.PathLike) else src or ())]
    exclude, masks = options.get("exclude", ()), options.get("masks")
    if len(paths) > 1 and masks and str(masks).lower() != "none":
        raise UsageError("--masks goes with one --src. For several, list each image with its mask in one CSV.")
    return [select(path, exclude=exclude, masks=masks, splits=("train",)) for path in paths]


def target_images(tgt: PathLike, options: TrainingOptions, labelled: Sequence[Sample] = ()) -> Unlabelled:
    layout = select(as_path(tgt), exclude=options.get("exclude", ()), option="--tgt", splits=("train",))
    return by_content([layout], "--tgt", labelled)
