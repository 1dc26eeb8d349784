"""Opening other people's ONNX, torch.export and TorchScript files."""

import ast
import contextlib
import json
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cyca.errors import CycaError, explain, is_out_of_memory
from cyca.models.checkpoints.format import METADATA_KEY, ModelCard, read_card
from cyca.models.checkpoints.spec import ModelSpec
from cyca.models.checkpoints.torch_files import program_in
from cyca.models.folders.base import Stated, distinct_names
from cyca.models.folders.files import blaming

_TYPES = {f"tensor({name})": getattr(torch, name) for name in ("float", "float16", "double", "uint8")}
_OUTPUT_TYPES = {*_TYPES, *(f"tensor({name})" for name in ("bool", "int8", "int16", "int32", "int64"))}
# What an ONNX file's metadata may call each thing.
_NAMES = "classes", "class_names", "names", "labels", "id2label"
_FIELDS = {"mean": "mean", "image_mean": "mean", "std": "std", "image_std": "std", "crop_pct": "crop"}


@dataclass(frozen=True)
class Program:
    """A file as it runs, on the CPU."""

    kind: str
    run: Callable[[Tensor], dict[str, Tensor]]  # its outputs by name
    shape: tuple[int | None, ...] = (None,) * 4  # of its input, as far as that is fixed
    dtype: torch.dtype = torch.float32
    stated: Stated = field(default_factory=Stated)


def check_trusted(spec: ModelSpec) -> None:
    if not (spec.is_onnx or spec.trust) and (kind := program_in(spec.path)):
        raise CycaError(
            f"{spec.path} is a {kind} program, and loading it can run any code. Add --trust if you "
            "trust where it came from, or export the model to ONNX."
        )


def open_program(spec: ModelSpec) -> Program:
    check_trusted(spec)
    path = spec.path
    kind = "ONNX" if spec.is_onnx else program_in(path)
    try:
        with warnings.catch_warnings(action="ignore"):  # of formats that the file's owner chose
            program = {"ONNX": _onnx, "TorchScript": _script}.get(kind or "", _exported)(path)
    except Exception as error:
        if isinstance(error, CycaError) or is_out_of_memory(error):
            raise
        raise CycaError(f"{path} cannot be loaded ({explain(error)[:300]}). Copy or export it again.") from None
    if len(program.shape) != 4:
        raise CycaError(f"{path} takes {len(program.shape)} axes. Export it for a batch of images, NCHW or NHWC.")
    return program


def _onnx(path: Path) -> Program:
    from cyca.inference.onnx_files import open_session

    session = open_session(path)
    image = _only(session.get_inputs(), path)
    if (dtype := _TYPES.get(image.type)) is None:
        raise CycaError(f"{path} takes {image.type}. Export it for images as floats or uint8.")
    names = [output.name for output in session.get_outputs() if output.type in _OUTPUT_TYPES]

    def run(x: Tensor) -> dict[str, Tensor]:
        found = session.run(names, {image.name: x.numpy()}) if names else []
        return dict(zip(names, map(torch.from_numpy, found), strict=True))

    stated = _in_metadata(session.get_modelmeta().custom_metadata_map, path)
    return Program("ONNX", run, _fixed(image.shape) or (None,) * 4, dtype, stated)


def _in_metadata(metadata: dict[str, str], path: Path) -> Stated:
    if METADATA_KEY in metadata and isinstance(card := read_card(metadata, path), ModelCard):  # `export --bare`
        return Stated(dict(card.preprocessing), card.classes)
    with blaming(path):
        fields = {field: _literal(metadata[key]) for key, field in _FIELDS.items() if key in metadata}
        fields |= {name: [fields[name]] for name in ("mean", "std") if isinstance(fields.get(name), int | float)}
        if max(fields.get("std", [0])) > 1:  # of pixels in 0..255
            fields |= {name: [value / 255 for value in fields[name]] for name in ("mean", "std")}
        fields |= {"interpolation": metadata["interpolation"]} if "interpolation" in metadata else {}
        names = (distinct_names(_literal(metadata[key])) for key in _NAMES if key in metadata)
        return Stated(fields, next(filter(None, names), None)).checked()


def _literal(text: str) -> Any:
    """JSON and Python's `repr` are both in use, and so are bare names with commas between."""
    for parse in json.loads, ast.literal_eval:
        with contextlib.suppress(ValueError, SyntaxError):
            return parse(text)
    return text.split(",")


def _script(path: Path) -> Program:
    from torch.jit._serialization import load  # PyTorch has withdrawn the public name, but the files remain

    module = load(path, map_location="cpu").eval()
    dtype = next((one.dtype for one in module.parameters() if one.is_floating_point()), torch.float32)
    return Program("TorchScript", lambda x: _named(module(x)), dtype=dtype)


def _exported(path: Path) -> Program:
    from torch.export.passes import move_to_device_pass

    with path.open("rb") as file:  # by name, it would insist on .pt2
        program = move_to_device_pass(torch.export.load(file), "cpu")
    name, module = _only(program.graph_signature.user_inputs, path), program.module()
    image = next(node.meta["val"] for node in program.graph.nodes if node.name == name)
    keyword = next(iter(program.call_spec.in_spec.child(1).context), None)

    def run(x: Tensor) -> dict[str, Tensor]:
        return _named(module(**{keyword: x}) if keyword else module(x))

    return Program("torch.export", run, _fixed(image.shape), image.dtype)


def _only(inputs: Any, path: Path) -> Any:
    if len(inputs) != 1:
        raise CycaError(f"{path} has {len(inputs)} inputs. Export it with one, for a batch of images.")
    return inputs[0]


def _fixed(shape: Any) -> tuple[int | None, ...]:
    return tuple(side if isinstance(side, int) and side > 0 else None for side in shape)


def _named(result: Any) -> dict[str, Tensor]:
    if isinstance(result, Tensor):
        return {"0": result}
    named = result._asdict() if hasattr(result, "_asdict") else result
    items = named.items() if isinstance(named, dict) else enumerate(named)
    return {str(name): one for name, one in items if isinstance(one, Tensor)}
