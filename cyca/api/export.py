"""`cyca export`: a checkpoint as ONNX, or in cyca's own format."""

import contextlib
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Unpack

import torch

from cyca.config.options import BatchNormStatistics, PathLike, Windows, refuse_unused
from cyca.data.labels import listed
from cyca.data.selection import select
from cyca.errors import CycaError, UsageError
from cyca.inference.onnx_graphs import Graph
from cyca.io.files import as_path, check_not_input, check_replaceable, digest_of_bytes, write_whole
from cyca.models.checkpoints.format import (
    METADATA_KEY,
    GeneratorCheckpoint,
    ModelCheckpoint,
    kind_of,
    load_generator,
    read_onnx_metadata,
)
from cyca.models.checkpoints.spec import InferenceHints, ModelSpec
from cyca.runtime.devices import choose_device
from cyca.tasks.serving import serving_of
from cyca.translation.export import generator_graph

log = logging.getLogger(__name__)


def export(
    ckpt: PathLike,
    out: PathLike,
    *,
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
    **hints: Unpack[InferenceHints],
) -> dict[str, Any]:
    """Write `out`, a .onnx or .safetensors file, and return what `--json` prints.

    `src` and `hints` settle what someone else's model does not say of itself.
    """
    ckpt, out = as_path(ckpt), as_path(out)
    _check_options(out, bare, runtime, windows)
    choose_device(device)
    log.info("Device: cpu, where every export is traced and checked.")
    check_not_input(out, ckpt)
    model, layout = ModelSpec(ckpt, key, range, **hints), src and select(as_path(src), masks=masks, splits=("train",))
    if bare:
        refuse_unused("a bare graph", windows=windows)
    checkpoint: Any
    graph_of: Callable[[Any, bool], Graph]
    if not model.is_onnx and kind_of(ckpt, model.arch) == "generator":
        refuse_unused("a generator", windows=windows, src=src, **hints)
        checkpoint, graph_of = load_generator(ckpt, key, batch_norm, range), generator_graph
    else:
        serving = serving_of(model, torch.device("cpu"), windows=windows)
        refuse_unused(f"a {serving.task.name}", batch_norm=batch_norm)
        checkpoint, graph_of = serving.load(labelled=layout or None), serving.graph
    result: dict[str, Any] = {"ckpt": str(ckpt), "out": str(out), "kind": checkpoint.card.kind}
    weights = checkpoint.to_bytes()
    if out.suffix.lower() == ".onnx":
        # Defaults add nothing, so that an earlier release's export still counts as this one.
        options = windows.removeprefix("auto") + (runtime or "")
        source = digest_of_bytes(weights + bytes([bare]) + options.encode())
        return result | _export_onnx(checkpoint, graph_of(checkpoint, bare), source, out, runtime, overwrite)
    _export_weights(checkpoint, weights, out, overwrite)
    return result


def _check_options(out: Path, bare: bool, runtime: str | None, windows: Windows) -> None:
    suffix = out.suffix.lower()
    if suffix not in (".onnx", ".safetensors"):
        raise UsageError(f"--out: {out} must end in .onnx or .safetensors.")
    if runtime not in (None, "tensorrt"):
        raise UsageError(f"--runtime: there is no {runtime!r}. Choose tensorrt, or drop the option.")
    if suffix != ".onnx":
        refuse_unused("a .safetensors file", bare=bare or None, runtime=runtime, windows=windows)


def _export_weights(
    checkpoint: GeneratorCheckpoint | ModelCheckpoint, weights: bytes, out: Path, overwrite: bool
) -> None:
    if out.is_file() and out.read_bytes() == weights:
        log.info("Nothing to do: %s is already this checkpoint.", out)
    else:
        check_replaceable(out, overwrite)
        write_whole(out, weights)
        log.info("Wrote %s: %s.", out, checkpoint.card.architecture)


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
