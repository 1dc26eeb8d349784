"""What an ONNX file says without being run."""

import contextlib
from pathlib import Path
from typing import Any

from cyca.errors import CycaError, explain


def _read(path: Path) -> Any:
    import onnx

    try:
        return onnx.load(path, "protobuf", load_external_data=False)
    except Exception as error:
        raise CycaError(f"{path} is not a whole ONNX file ({explain(error)}). Export it again.") from None


def read_onnx_metadata(path: Path) -> dict[str, str]:
    return {entry.key: entry.value for entry in _read(path).metadata_props}


def output_shapes(path: Path) -> dict[str, list[int]]:
    """By name, with 0 for a free side. A shape that cannot be worked out is empty."""
    import onnx

    model = _read(path)
    if not all(output.type.tensor_type.shape.dim for output in model.graph.output):
        with contextlib.suppress(Exception):  # running it will say what is wrong
            model = onnx.shape_inference.infer_shapes(model)
    return {one.name: [side.dim_value for side in one.type.tensor_type.shape.dim] for one in model.graph.output}
