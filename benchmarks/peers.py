"""ONNX Runtime and OpenVINO on a generator's bare graph, with the same loop as the reference.

python peers.py onnxruntime|openvino GRAPH.onnx SRC OUT
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image


def load(name: str, graph: Path, shape: tuple[int, ...] | None = None) -> Callable[[np.ndarray], np.ndarray]:
    if name == "onnxruntime":
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        session = onnxruntime.InferenceSession(graph)
        return lambda x: session.run(None, {"input": x})[0]
    import openvino

    core = openvino.Core()
    model = core.read_model(graph)
    if shape is not None:  # its best case
        model.reshape(shape)
    # It does not notice that oneDNN is held back, and would emulate bfloat16.
    has_bfloat16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    precision = "bf16" if has_bfloat16 and os.environ.get("ONEDNN_MAX_CPU_ISA") != "AVX2" else "f32"
    compiled = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": precision})
    return lambda x: compiled(x)[0]


if __name__ == "__main__":
    graph, src, out = map(Path, sys.argv[2:])
    paths = sorted(src.iterdir())
    sizes = {(1, 3, *(side + -side % 4 for side in Image.open(path).size[::-1])) for path in paths}
    network = load(sys.argv[1], graph, sizes.pop() if len(sizes) == 1 else None)
    out.mkdir(parents=True)
    for path in paths:
        pixels = np.asarray(Image.open(path).convert("RGB"))
        height, width, _ = pixels.shape
        x = np.pad(pixels, [(0, -height % 4), (0, -width % 4), (0, 0)], "reflect").transpose(2, 0, 1)[None]
        y = network(x.astype(np.float32, order="C") / 127.5 - 1)[0, :, :height, :width]
        Image.fromarray(((y.transpose(1, 2, 0) + 1) * 127.5).round().astype(np.uint8)).save(out / f"{path.stem}.png")
