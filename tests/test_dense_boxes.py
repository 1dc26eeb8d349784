"""Other people's ONNX, torch.export and TorchScript segmenters, which are run but not trained."""

import numpy as np
import onnx
import pytest
import torch
from foreign_segmenters import NAMES, STATED, images_in, stacked
from helpers import ROOT, cyca, report, scenes, write
from onnx import helper, numpy_helper
from torch import nn
from torch.jit._trace import trace

from cyca.data.selection import select
from cyca.io.files import as_path
from cyca.models.checkpoints.format import kind_of
from cyca.models.checkpoints.spec import ModelSpec
from cyca.tasks.segmentation.masks import Masks
from cyca.tasks.segmentation.serving import segmenter_at

# Each pixel goes to the nearest of the scenes' three colours.
CENTRES = (np.array([(50, 60, 50), (200, 90, 60), (90, 140, 220)], np.float32) / 255 - 0.5) / 0.25
WEIGHTS, BIASES = CENTRES[..., None, None], -(CENTRES**2).sum(1) / 2
FREE, CLASSES = ("n", 3, "h", "w"), ("--classes", ",".join(NAMES))
ARGMAX, TO_NHWC = ("ArgMax", {"axis": 1, "keepdims": 0}), ("Transpose", {"perm": [0, 2, 3, 1]})
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")


def graph(*steps, shape=FREE, one_output=False, kind="float32", metadata=None):
    """Saved as m.onnx. One output tells the box from the ground."""
    weights, biases = (one[1:2] - one[:1] if one_output else one for one in (WEIGHTS, BIASES))
    nodes = [
        helper.make_node("Transpose", ["x"], ["planes"], perm=[0, 3, 1, 2] if shape[3] == 3 else [0, 1, 2, 3]),
        helper.make_node("Conv", ["planes", "w", "b"], ["0"]),
        *(helper.make_node(name, [str(n)], [str(n + 1)], **options) for n, (name, options) in enumerate(steps)),
    ]
    constants = [numpy_helper.from_array(weights, "w"), numpy_helper.from_array(biases, "b")]
    image = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)
    output = helper.make_tensor_value_info(str(len(steps)), helper.np_dtype_to_tensor_dtype(np.dtype(kind)), None)
    inner = helper.make_graph(nodes, "m", [image], [output], constants)
    model = helper.make_model(inner, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    helper.set_model_props(model, metadata or {})
    onnx.save(model, "m.onnx")
    return "m.onnx"


@pytest.fixture(autouse=True)
def logits(in_empty_folder):
    x = images_in(scenes("src", 3, (64, 96)))
    return nn.functional.conv2d(x, torch.tensor(WEIGHTS), torch.tensor(BIASES))


def predicted(ckpt, *options):
    cyca("predict", "--ckpt", ckpt, "--src", "src/images", "--out", "out", *options)
    return stacked("out")[..., 0].long()


@pytest.mark.parametrize(
    ("steps", "options"),
    [
        ([], {}),
        ([("Softmax", {"axis": 1})], {"shape": (1, 3, 64, 96)}),
        ([TO_NHWC], {"shape": ("n", "h", "w", 3)}),
        ([TO_NHWC], {}),
        ([ARGMAX], {"kind": "int64"}),
        ([("ArgMax", {"axis": 1}), ("Cast", {"to": onnx.TensorProto.FLOAT})], {"shape": (2, 64, 96, 3)}),
    ],
)
def test_every_form_of_output_gives_the_same_masks(logits, steps, options):
    ckpt = graph(*steps, **options)
    assert kind_of(as_path(ckpt)) == report("info", ckpt)["kind"] == "segmenter"
    assert predicted(ckpt, *STATED, *CLASSES).equal(logits.argmax(1))
    assert report("eval", "--ckpt", ckpt, "--src", "src", *STATED)["miou"] > 0.99


@pytest.mark.parametrize("steps", [[], [("Sigmoid", {})], [("Sigmoid", {}), TO_NHWC], [("Sigmoid", {}), ("Round", {})]])
def test_one_output_makes_two_classes(logits, steps):
    assert predicted(graph(*steps, one_output=True), *STATED).equal((logits[:, 1] > logits[:, 0]).long())


def test_metadata_stands_in_for_options(logits):
    ckpt = graph(ARGMAX, kind="int64", metadata={"classes": ",".join(NAMES), "mean": "0.5", "std": "0.25"})
    assert predicted(ckpt).equal(logits.argmax(1))


@pytest.mark.parametrize("name", ["m.pt", "m.pt2"])
def test_a_trusted_program_is_run_to_tell_its_kind(logits, name):
    network, x = nn.Conv2d(3, 3, 1), torch.zeros(1, 3, 64, 96)
    network.load_state_dict({"weight": torch.tensor(WEIGHTS), "bias": torch.tensor(BIASES)})
    trace(network, x).save(name) if name == "m.pt" else torch.export.save(torch.export.export(network, (x,)), name)
    assert "--trust" in cyca("predict", "--ckpt", name, "--src", "src", "--out", "out", status=1).stderr
    assert predicted(name, "--trust", *STATED).equal(logits.argmax(1))


def test_what_is_not_known_is_asked_for():
    command = "predict", "--ckpt", graph(ARGMAX, kind="int64"), "--src", "src/images", "--out", "out"
    assert "--classes" in cyca(*command, *STATED, status=2).stderr
    assert "Give --mean, --std," in cyca(*command, *CLASSES, status=2).stderr
    assert "gives class 2" in cyca(*command, *STATED, "--classes", "a,b", status=1).stderr
    command = "train", "model", "--ckpt", "m.onnx", "--src", "src", "--out", "m.safetensors"
    assert "can only be run" in cyca(*command, status=1).stderr


def test_a_black_box_teaches_a_student():
    scenes("tgt", seed=1), scenes("test", 4, seed=2), write("c.toml", quick := "augmentations = []\nbatch_size = 4\n")
    command = "adapt", "--ckpt", graph(ARGMAX, kind="int64"), *STATED, *CLASSES, "--tgt", "tgt", "--config", "c.toml"
    assert "worse than --ckpt" in cyca(*command, "--out", "a.safetensors", "--steps", 1, status=1).stderr
    assert not as_path("a.safetensors").exists()
    write("c.toml", quick + "guard = false")  # so small a student cannot match this box, which is all but perfect
    summary = report(*command, "--out", "b.safetensors", "--steps", 100)
    assert summary["network"] == "compact" and summary["teachers"]["labels"] == "tutor"
    assert report("eval", "--ckpt", "b.safetensors", "--src", "test")["miou"] > 0.8


def test_any_segmenter_gives_a_predictor(logits):
    masks, pixels, cpu = Masks([select(as_path("src"))]), stacked("src/images"), torch.device("cpu")
    box = segmenter_at(ModelSpec(graph()), cpu, masks.samples, masks)
    assert box.card.classes == NAMES and (box.run(pixels) == logits.argmax(1)).float().mean() > 0.99
    own = segmenter_at(ModelSpec(ROOT / "tests/formats/segmenter-v1.safetensors"), cpu, masks.samples)
    assert own.run(pixels).shape == (3, 64, 96)


@pytest.mark.slow
def test_a_bare_export_runs_as_a_black_box():
    ckpt = ROOT / "tests/formats/segmenter-v1.safetensors"
    cyca("export", "--ckpt", ckpt, "--bare", "--out", "bare.onnx")
    scores = [report("eval", "--ckpt", one, "--src", scenes("small", 3))["miou"] for one in (ckpt, "bare.onnx")]
    assert scores[1] == pytest.approx(scores[0], abs=0.01)
