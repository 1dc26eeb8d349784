"""`export --runtime tensorrt`, against TensorRT 10's documented operators. TensorRT itself is not run."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers import ROOT, cyca, distance, files, load, photo, replace_traced_tanh, report, save
from onnx import TensorProto

from cyca.inference import tensorrt_graphs
from cyca.models.checkpoints.format import load_own_model

FORMATS = ROOT / "tests/formats"
WITH_INTEGERS = """Abs Add ArgMax Cast Concat Constant ConstantOfShape Div Equal Expand Gather Greater Less Max Min Mod
Mul Neg Pad Range ReduceMean ReduceSum Relu Reshape Shape Slice Split Squeeze Sub Transpose Unsqueeze Where"""
FLOATS_ONLY = """AveragePool Clip Conv ConvTranspose Exp Floor Gemm InstanceNormalization LeakyRelu Log MatMul
MaxPool Resize Round Sigmoid Softmax Sqrt Tanh"""


def faults(path):
    model = onnx.load(path)
    onnx.checker.check_model(model)
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {one.name: one.type.tensor_type.elem_type for one in (*graph.input, *graph.value_info, *graph.output)}
    found = {"uint16"} if TensorProto.UINT16 in types.values() else set()
    for node in graph.node:
        kinds = [types.get(name) for name in (*node.input, *node.output)]
        allowed = WITH_INTEGERS.split() + FLOATS_ONLY.split() * (kinds[-1] == TensorProto.FLOAT)
        found |= {node.op_type} - set(allowed)
        found |= {one.name for one in node.attribute if (one.name == "antialias" and one.i) or one.s == b"cubic"}
        at_an_end = node.op_type == "Cast" and (node.input[0] == "image" or node.output[0] == graph.output[0].name)
        if TensorProto.UINT8 in kinds and not (at_an_end and TensorProto.FLOAT in kinds):
            found.add("uint8")
    return found


def run(path, pixels):
    return onnxruntime.InferenceSession(path).run(None, {"image": pixels[None]})[0][0]


@pytest.mark.parametrize(("name", "deep"), [("generator-v1", True), ("light-v1", False)])
def test_a_generator(name, deep):
    options = "--ckpt", FORMATS / f"{name}.safetensors", *["--range", "0:4095"] * deep
    cyca("export", *options, "--out", "g.onnx", "--runtime", "tensorrt")
    assert not faults("g.onnx")
    pixels = photo(37, 51).astype(np.uint16) * 16 if deep else photo(37, 51)
    source = save("a.png", pixels[..., 0] if deep else pixels)
    if not deep:
        cyca("translate", *options, "--src", source, "--out", "ours.png", "--precision", "float32")
        subprocess.run([sys.executable, ROOT / "examples/run_onnx.py", "g.onnx", source, "theirs.png"], check=True)
        assert distance(load("ours.png"), load("theirs.png")) <= 1
    else:
        made = run("g.onnx", pixels.astype(np.float32))
        assert made.shape == pixels.shape and (made == made.round()).all() and 255 < made.max() <= 4095


def test_a_classifier_with_a_bicubic_crop_matches_at_any_size():
    ckpt = FORMATS / "cropping-v2.safetensors"
    cyca("export", "--ckpt", ckpt, "--out", "plain.onnx")
    cyca("export", "--ckpt", ckpt, "--out", "m.onnx", "--runtime", "tensorrt")
    assert not faults("m.onnx") and "antialias" in faults("plain.onnx")
    assert "antialiased or cubic Resize" in tensorrt_graphs.objections(onnx.load("plain.onnx"))
    model = load_own_model(ckpt).network
    for size in (3, 5), (16, 16), (18, 21), (23, 18), (211, 97), (5, 200):
        pixels = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
        expected = model(model.preprocessing.to_unit(torch.from_numpy(pixels)[None])).softmax(1)[0].detach()
        assert 0.001 < expected[0] < 0.999
        for path in "plain.onnx", "m.onnx":
            assert run(path, pixels) == pytest.approx(expected.numpy(), abs=1e-4)


def test_a_16_bit_segmenter_and_the_options_that_its_file_has_fixed():
    options = "--ckpt", FORMATS / "segmenter-v1.safetensors", "--range", "0:4095", "--windows", "always"
    cyca("export", *options, "--out", "m.onnx", "--runtime", "tensorrt")
    assert not faults("m.onnx") and report("info", "m.onnx")["values"].startswith("float32, 0 to 4095 in")
    source = save("a.png", photo(70, 130, 1).astype(np.uint16) * 16)
    cyca("predict", *options, "--src", source, "--out", "ours")
    command = "predict", "--ckpt", "m.onnx", "--src", source, "--out", "theirs"
    cyca(*command, "--windows", "always", "--precision", "float32")
    assert np.mean(load("ours/a.png") == load("theirs/a.png")) > 0.999
    for option in ("--windows", "never"), ("--range", "0:255"), ("--precision", "bfloat16"), ("--mean", "0"):
        for line in command, ("eval", *command[1:5]):
            assert f"{option[0]} has no effect on m.onnx" in cyca(*line, *option, status=2).stderr


def test_a_graph_beyond_the_list_is_not_written(network, monkeypatch):
    replace_traced_tanh(monkeypatch, "Det")
    command = "export", "--ckpt", "g.pth", "--runtime", "tensorrt", "--out"
    assert "needs Det" in cyca(*command, "g.onnx", "--bare", status=1).stderr
    assert "--runtime" in cyca(*command, "g.safetensors", status=2).stderr
    assert files(".") == ["g.pth"]
