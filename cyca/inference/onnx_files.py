"""Writing self-contained ONNX files, and checking them against PyTorch."""

import contextlib
import io
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from cyca.errors import CycaError, explain

OPSET = 18
FLOAT_TOLERANCE = 1e-3


def trace(graph: nn.Module, example: Tensor, axes: dict[int, str], names: tuple[str, str]) -> onnx.ModelProto:
    """Export with the given axes left dynamic. The exporter's notes, which hold local paths, are dropped."""
    for library in "torch.onnx", "onnxscript", "onnx_ir":
        logging.getLogger(library).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()), torch.no_grad():
        try:
            program = torch.onnx.export(
                graph.eval(),
                (example,),
                input_names=names[:1],
                output_names=names[1:],
                dynamic_shapes=[dict.fromkeys(axes, torch.export.Dim.DYNAMIC)],
                opset_version=OPSET,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            reason = explain(error.__cause__ or error)
            raise CycaError(f"PyTorch cannot export this network ({reason}). Use its .safetensors file.") from None
    assert program is not None
    model = program.model_proto
    # Inferred inner shapes only hold for sizes like the example's.
    del model.graph.value_info[:]
    inner = model.graph
    parts: list[Any] = [model, inner, *inner.node, *inner.input, *inner.output, *inner.initializer]
    for part in parts:
        del part.metadata_props[:]
        part.ClearField("doc_string")
    for value in model.graph.input[0], model.graph.output[0]:
        for axis, dimension in enumerate(value.type.tensor_type.shape.dim):
            if dimension.HasField("dim_param"):
                dimension.dim_param = axes[axis]
    return model


def open_session(model: bytes | Path) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def run_session(session: Any, x: Tensor) -> np.ndarray:
    """A file for TensorRT takes 16-bit pixels as floats."""
    wanted = session.get_inputs()[0]
    return session.run(None, {wanted.name: (x.float() if wanted.type == "tensor(float)" else x).contiguous().numpy()})[
        0
    ]


def largest_difference(model: bytes, graph: nn.Module, examples: Sequence[Tensor]) -> float:
    """Run the file and the module, and refuse a file that is more than a level, or 1e-3 in floats, away.

    Masks can differ where two classes tie, so their difference is the fraction of such pixels.
    """
    largest, span = 0.0, getattr(graph, "span", 1)  # a scan's values count in their range
    session = open_session(model)
    for example in examples:
        shape = "x".join(map(str, example.shape))
        with torch.no_grad():
            expected = graph(example).numpy()
        try:
            found = run_session(session, example)
        except Exception as error:
            raise CycaError(
                f"The ONNX file does not run at {shape} ({explain(error)}), so it was not written."
            ) from None
        # A level is a 255th of the range, whatever the depth.
        limit = FLOAT_TOLERANCE if expected.dtype.kind == "f" else np.iinfo(expected.dtype).max / 255
        difference = (
            float((np.abs(found.astype(float) - expected) / span).max()) if found.shape == expected.shape else np.inf
        )
        if expected.ndim == 3 and found.shape == expected.shape:
            difference, limit = float(np.mean(found != expected)), FLOAT_TOLERANCE
        if not difference <= limit:
            raise CycaError(
                f"The ONNX file differs from PyTorch by {difference:.3g} at {shape}, so it was not written."
            )
        largest = max(largest, difference)
    return largest
