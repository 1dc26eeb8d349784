"""`cyca export`: a checkpoint as ONNX, in cyca's own format, or in another library's."""

import contextlib
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Unpack, get_args

import torch

from cyca.config.options import BatchNormStatistics, ExportFormat, PathLike, Windows, refuse_unused
from cyca.data.labels import listed
from cyca.data.selection import select
from cyca.errors import CycaError, UsageError
from cyca.inference.onnx_graphs import Graph
from cyca.io.files import as_path, check_not_input, check_replaceable, digest_of_bytes, write_together, write_whole
from cyca.models.checkpoints.exports import TORCH_SUFFIXES, exported_files
from cyca.models.checkpoints.format import (
    METADATA_KEY,
    GeneratorCheckpoint,
    ModelCheckpoint,
    check_has_weights,
    kind_of,
    load_generator,
)
from cyca.models.checkpoints.onnx_facts import read_onnx_metadata
from cyca.models.checkpoints.spec import Hints, ModelSpec
from cyca.runtime.devices import choose_device
from cyca.tasks.serving import serving_of
from cyca.translation.export import generator_graph

log = logging.getLogger(__name__)
_FORMAT_OF_SUFFIX = {".onnx": "onnx", ".safetensors": "safetensors"} | dict.fromkeys(TORCH_SUFFIXES, "pytorch")


def export(
    ckpt: PathLike,
    out: PathLike,
    *,
    format: ExportFormat | None = None,
    bare: bool = False,
    runtime: str | None = None,
    windows: Windows = "auto",
    src: PathLike | None = None,
    masks: PathLike | None = None,
    range: str | None = None,
    key: str | None = None,
    batch_norm: BatchNormStatistics | None = None,
    device: str = "auto",
    overwrite: bool = False,
    **hints: Unpack[Hints],
) -> dict[str, Any]:
    """Write `out` in a `format`, or else as its suffix says, and return what `--json` prints.

    `src` and `hints` settle what someone else's model does not say of itself.
    """
    form = _format_for(out := as_path(out), format)
    if runtime not in (None, "tensorrt"):
        raise UsageError(f"--runtime: there is no {runtime!r}. Choose tensorrt, or drop the option.")
    if form != "onnx":
        refuse_unused("a file of weights", bare=bare, runtime=runtime, windows=windows)
    choose_device(device)
    log.info("Device: cpu, where every export is traced and checked.")
    model, layout = ModelSpec(ckpt, key, range, **hints), src and select(as_path(src), masks=masks, splits=("train",))
    check_not_input(out, model.path)
    if bare:
        refuse_unused("a bare graph", windows=windows)
    checkpoint: Any
    graph_of: Callable[[Any, bool], Graph]
    check_has_weights(model.path)
    if kind_of(model.path, model.arch) == "generator":
        refuse_unused("a generator", windows=windows, src=src, **hints)
        if form not in ("onnx", "safetensors"):
            raise UsageError(f"--out: {ckpt} is a generator. Name a .onnx or .safetensors file, with no --format.")
        checkpoint, graph_of = load_generator(model.path, key, batch_norm, range), generator_graph
    else:
        serving = serving_of(model, torch.device("cpu"), windows=windows)
        refuse_unused(f"a {serving.task.name}", batch_norm=batch_norm)
        checkpoint, graph_of = serving.load(labelled=layout or None), serving.graph
    result: dict[str, Any] = {"ckpt": str(ckpt), "out": str(out), "kind": checkpoint.card.kind}
    if form == "onnx":
        # Defaults add nothing, so that an earlier release's export still counts as this one.
        options = windows.removeprefix("auto") + (runtime or "")
        source = digest_of_bytes(checkpoint.to_bytes() + bytes([bare]) + options.encode())
        return result | _export_onnx(checkpoint, graph_of(checkpoint, bare), source, out, runtime, overwrite)
    files = {out: checkpoint.to_bytes()} if form == "safetensors" else exported_files(checkpoint, form, out)
    _export_weights(files, model.path, out, checkpoint.card.architecture, overwrite)
    return result


def _format_for(out: Path, format: str | None) -> str:
    by_name = _FORMAT_OF_SUFFIX.get(out.suffix.lower())
    if format is None and by_name is None:
        raise UsageError(f"--out: {out} must end in .onnx, .safetensors or .pth. For a folder, add --format original.")
    if format not in (None, *get_args(ExportFormat)):
        raise UsageError(f"--format: there is no {format!r}. Choose from {', '.join(get_args(ExportFormat))}.")
    if format in ("onnx", "safetensors") and format != by_name:
        raise UsageError(f"--out: {out} must end in .{format}, for that --format.")
    return str(format or by_name)


def _export_weights(files: dict[Path, bytes], ckpt: Path, out: Path, network: object, overwrite: bool) -> None:
    changed = {path: data for path, data in files.items() if not (path.is_file() and path.read_bytes() == data)}
    for path in changed:
        check_not_input(path, ckpt)
        check_replaceable(path, overwrite)
    write_together(changed)
    log.info(f"Wrote %s: {network}." if changed else "Nothing to do: %s is already this checkpoint.", out)


def _export_onnx(
    checkpoint: GeneratorCheckpoint | ModelCheckpoint,
    graph: Graph,
    source: str,
    out: Path,
    runtime: str | None,
    overwrite: bool,
) -> dict[str, Any]:
    import onnx

    from cyca.inference import onnx_files, tensorrt_graphs

    with contextlib.suppress(CycaError):
        if out.is_file() and read_onnx_metadata(out).get("source") == source:
            difference = onnx_files.largest_difference(out.read_bytes(), graph.module, graph.checks)
            log.info("Nothing to do: %s is already this checkpoint's export.", out)
            return {"max_difference": difference}
    check_replaceable(out, overwrite)
    model = onnx_files.trace(graph.module, graph.example, graph.axes, graph.names)
    card = checkpoint.card
    described = {METADATA_KEY: card.model_dump_json(), "kind": card.kind, "source": source}
    described |= graph.metadata
    if runtime:
        tensorrt_graphs.rewrite(model)
        if refused := sorted(set(tensorrt_graphs.objections(model))):
            raise CycaError(f"--runtime: this network needs {listed(refused)}, which TensorRT may not take. Drop it.")
        described |= {"runtime": runtime, "values": described["values"].replace("uint16", "float32")}
    onnx.helper.set_model_props(model, described)
    content = model.SerializeToString()
    difference = onnx_files.largest_difference(content, graph.module, graph.checks)
    if os.path.lexists(out) and not overwrite:
        raise CycaError(f"--out: another run has just written {out}. Run the command again to check it.")
    write_whole(out, content)
    log.info(
        "Wrote %s. Its largest difference from PyTorch, at %d shapes, is %.3g.", out, len(graph.checks), difference
    )
    return {"max_difference": difference}
