"""Other people's ONNX, torch.export and TorchScript classifiers, which are run but not trained."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from helpers import bars, cyca, load, photo, records, report, save, write
from onnx import helper, numpy_helper
from torch import nn
from torch.jit._trace import trace

from cyca.models.checkpoints.spec import ModelSpec
from cyca.tasks.serving import serving_of

# Scores of a 16x16 image: light rows, light columns, and red against blue.
WEIGHTS = np.zeros((3, 3, 16, 16), np.float32)
WEIGHTS[0, :, 4:13], WEIGHTS[1, :, :, 4:13], WEIGHTS[2, 0], WEIGHTS[2, 2] = 0.02, 0.02, 0.01, -0.01
STATED = "--mean", 0.5, "--std", 0.25
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")


def graph(shape=("n", 3, 16, 16), dtype="float32", softmax=False, more=(), classes=3, metadata=None, **saving):
    """Saved as m.onnx. One that takes uint8 standardises by itself."""
    kind, is_nhwc = helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape[3] == 3
    scale, shift = (4 / 255, 2) if dtype == "uint8" else (1, 0)
    constants = {"w": WEIGHTS[:classes].reshape(classes, -1).T, "scale": np.float32(scale), "shift": np.float32(shift)}
    nodes = [
        helper.make_node("Cast", ["x"], ["floats"], to=onnx.TensorProto.FLOAT),
        helper.make_node("Transpose", ["floats"], ["planes"], perm=[0, 3, 1, 2] if is_nhwc else [0, 1, 2, 3]),
        helper.make_node("Mul", ["planes", "scale"], ["scaled"]),
        helper.make_node("Sub", ["scaled", "shift"], ["shifted"]),
        helper.make_node("Flatten", ["shifted"], ["features"]),
        helper.make_node("MatMul", ["features", "w"], ["sums"]),
        helper.make_node("Softmax" if softmax else "Identity", ["sums"], ["y"]),
    ]
    outputs = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in (*more, "y")]
    weights = [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
    inner = helper.make_graph(nodes, "m", [helper.make_tensor_value_info("x", kind, shape)], outputs, weights)
    model = helper.make_model(inner, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    helper.set_model_props(model, metadata or {})
    onnx.save(model, "m.onnx", **saving)
    return "m.onnx"


def assert_predicts(ckpt, *options, names="012"):
    paths = [save(f"photos/{index}.png", photo(16, 16, seed=index)) for index in range(5)]
    x = (np.stack([load(path) for path in paths]) / 255 - 0.5) / 0.25
    expected = torch.from_numpy(np.einsum("nhwc,kchw->nk", x, WEIGHTS)).softmax(1)
    found = records(cyca("predict", "--ckpt", ckpt, "--src", "photos", "--json", *options))
    assert [record["label"] for record in found] == [names[index] for index in expected.argmax(1)]
    assert [record["confidence"] for record in found] == pytest.approx(expected.amax(1).tolist(), abs=1e-3)


def refusal(ckpt, *options, status):
    return cyca("predict", "--ckpt", ckpt, "--src", save("a.png"), *options, status=status).stderr


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ({}, STATED),
        ({"shape": (1, 16, 16, 3), "softmax": True}, STATED),
        ({"shape": (4, 3, 16, 16), "dtype": "float16"}, STATED),
        ({"shape": ("n", 16, 16, 3), "dtype": "uint8"}, ()),
        ({"shape": ("n", "c", "h", "w")}, (*STATED, "--size", 16)),
        ({"save_as_external_data": True, "location": "m.onnx.data"}, STATED),
        ({"more": ["features", "planes"]}, (*STATED, "--classes", "0,1,2")),
        ({"more": ["features"]}, (*STATED, "--key", "y")),
    ],
)
def test_onnx_files_of_every_form_give_the_same(form, options):
    assert_predicts(graph(**form), *options)


def test_names_and_preprocessing_come_from_metadata_or_from_configs_beside_it():
    metadata = {"names": "{0: 'a', 1: 'b', 2: 'c'}", "mean": "[0.5, 0.5, 0.5]", "std": "0.25"}
    assert_predicts(graph(metadata=metadata), names="abc")
    assert report("info", "m.onnx")["classes"] == ["a", "b", "c"]
    assert_predicts(graph(metadata={"classes": "d, e, f", "mean": "127.5", "std": "63.75,63.75,63.75"}), names="def")
    write("config.json", json.dumps({"id2label": {"2": "z", "0": "x", "1": "y"}}))
    write("preprocessor_config.json", json.dumps({"size": 16, "image_mean": [0.5] * 3, "image_std": [0.25] * 3}))
    assert_predicts(write("onnx/model.onnx", Path(graph(("n", "c", "h", "w"))).read_bytes()), names="xyz")
    assert_predicts("m.onnx", "--classes", "p,q,r", names="pqr")
    predictor = serving_of(ModelSpec("m.onnx"), torch.device("cpu")).predictor()
    assert predictor.card.classes == ["x", "y", "z"]
    assert predictor.run(torch.from_numpy(photo())[None]).sum().item() == pytest.approx(1)
    write("config.json", "// another program's")
    assert_predicts("m.onnx", *STATED, "--size", 16)


def test_eval_finds_the_preprocessing_on_labelled_images():
    for index in range(12):
        for name, pixels in ("across", np.s_[6:10]), ("down", np.s_[:, 6:10]):
            (image := photo(16, 16, seed=index) // 4)[pixels] = 255
            save(f"src/{name}/{index}.png", image)
    scores = report("eval", "--ckpt", graph(classes=2), "--src", "src")
    assert scores["accuracy"] == 1 and scores["classes"] == ["across", "down"]


def test_what_an_onnx_file_cannot_do_is_refused():
    assert "Give --mean, --std, and" in refusal(graph(), status=2)
    assert "takes 16x16" in refusal("m.onnx", *STATED, "--size", 32, status=2)
    assert "--precision" in refusal("m.onnx", *STATED, "--precision", "bfloat16", status=2)
    assert "3 outputs" in refusal("m.onnx", *STATED, "--classes", "a,b", status=1)
    for command in "export", "train model":
        options = "--ckpt", "m.onnx", "--src", bars("src", 2), "--out", "m.safetensors"
        assert "can only be run" in cyca(*command.split(), *options, status=1).stderr
    assert "features (768 values), y (3 values)" in refusal(graph(more=["features"]), *STATED, status=2)
    assert "with its --size" in refusal(graph(("n", 3, "h", "w")), *STATED, "--size", 20, status=1)
    assert "tensor(int64)" in refusal(graph(dtype="int64"), *STATED, status=1)
    graph(save_as_external_data=True, location="m.onnx.data"), Path("m.onnx.data").unlink()
    assert "m.onnx.data" in refusal("m.onnx", *STATED, status=1)


class Scores(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.from_numpy(WEIGHTS))

    def forward(self, x):
        return x.flatten(1), nn.functional.conv2d(x, self.weight)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: torch.export.save(torch.export.export(Scores(), (x,)), "m.pt2"),
        lambda x: trace(Scores(), x).save("m.pt2"),
    ],
)
def test_a_program_is_loaded_only_with_trust(make, monkeypatch):
    make(torch.ones(2, 3, 16, 16))
    path, options = Path("m.pt2").rename("m.pt"), (*STATED, "--size", 16, "--classes", "a,b,c")
    assert_predicts(path, *options, "--trust", names="abc")
    for loader in "torch.export.load", "torch.jit._serialization.load", "torch.load":
        monkeypatch.setattr(loader, lambda *_, **__: pytest.fail("It was loaded."))
    assert "Add --trust" in refusal(path, *options, status=1)
    assert "Add --trust" in cyca("eval", "--ckpt", path, "--src", bars("src", 2), status=1).stderr
    assert "Add --trust" in cyca("info", path, status=1).stderr
    assert "can only be run" in cyca("export", "--ckpt", path, "--trust", "--out", "m.onnx", status=1).stderr
