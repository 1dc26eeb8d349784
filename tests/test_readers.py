"""Whatever a file holds, cyca's readers give a result or a clear error."""

import contextlib
import csv
import io
import json
import os
import socket
from pathlib import Path

import foreign
import pytest
import safetensors.torch
import torch
from helpers import ROOT, bars, cyca, files, report, save, write
from hypothesis import example, given, settings
from hypothesis import strategies as st

import cyca as api
from cyca.api.options import make_request
from cyca.config.registry import MODEL_RECIPES
from cyca.config.schema import General
from cyca.data.discovery.recognition import recognise
from cyca.io.csv_escape import as_text, from_text
from cyca.methods.supervised import Supervision
from cyca.models.checkpoints.format import load_generator, load_own_model
from cyca.models.small import SMALL_NETWORKS

SAMPLES = [ROOT / "tests/formats" / name for name in ("generator-v1", "light-v1", "segmenter-v1", "run-v1/m")]
WORDS = [
    "cyca",
    "timm",
    "torchvision",
    "unet",
    "light",
    "segmenter",
    "classifier",
    "generator",
    "batch",
    "fcn_resnet50",
]
SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.sampled_from([-1, 0, 1, 3, 8, 64, 1024, 4096, 10**30]),
    st.floats(),
    st.text(max_size=8),
    st.sampled_from([*WORDS, *SMALL_NETWORKS]),
)
VALUES = st.one_of(SCALARS, st.lists(SCALARS, max_size=3), st.dictionaries(st.sampled_from(WORDS), SCALARS, max_size=2))


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    def refuse(*arguments):
        pytest.fail("a connection was opened")

    monkeypatch.setattr(socket, "getaddrinfo", refuse), monkeypatch.setattr(socket.socket, "connect", refuse)


def opened(sample):
    path = sample.with_suffix(".safetensors")
    return safetensors.torch.load_file(path), json.loads(safetensors.safe_open(path, "pt").metadata()["cyca"])


def stored(tensors, card):
    return write("changed.safetensors", safetensors.torch.save(tensors, {"cyca": json.dumps(card)}))


def places(node):
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        yield from places(value) if isinstance(value, dict | list) else ()


@settings(max_examples=300)
@given(st.sampled_from(SAMPLES), st.data())
def test_any_metadata_runs_or_is_refused_by_name(sample, data):
    tensors, card = opened(sample)
    for _ in range(data.draw(st.integers(1, 2))):
        node, key = data.draw(st.sampled_from(list(places(card))))
        node.pop(key) if data.draw(st.integers(0, 5)) == 0 else node.__setitem__(key, data.draw(VALUES))
    path = stored(tensors, card)
    try:
        if api.info(path)["kind"] == "generator":
            network = load_generator(path).network
            x = torch.zeros(1, network.shape.in_channels, network.smallest, network.smallest)
        else:
            network = load_own_model(path).network
            x = network.example(1)[..., :128, :128]
    except api.CycaError as error:
        assert path.name in str(error)
    else:
        with torch.no_grad():
            assert network(x).shape[0] == 1


@pytest.mark.parametrize(
    "architecture",
    [
        {"library": "torchvision", "name": "fcn_resnet101"},
        {"library": "torchvision", "name": "fasterrcnn_resnet50_fpn"},
        {"library": "timm", "name": "https://example.com/model.pth"},
        {"library": "timm", "name": "vit_gigantic_patch14_224"},
        {"library": "cyca", "name": "convnet"},
    ],
)
def test_metadata_gets_no_download_and_no_memory(architecture):
    tensors, card = opened(SAMPLES[-1])
    card["preprocessing"]["size"] = [4096, 4096]  # at which convnet has 500 GB of weights
    path = stored(tensors, card | {"architecture": architecture})
    assert path.name in cyca("predict", "--ckpt", path, "--src", save("a.png"), status=1).stderr


def test_a_small_pickle_cannot_describe_a_huge_network():
    with torch.device("meta"):
        shapes = foreign.resnet(width=1024, blocks=60).state_dict()
    torch.save({name: torch.zeros(()).expand(tensor.shape) for name, tensor in shapes.items()}, "g.pth")
    assert "far more weights" in cyca("info", "g.pth", status=1).stderr


def digit_network():
    return foreign.as_lenet(SMALL_NETWORKS["lenet"].build(10, 1, (28, 28)).state_dict())


def segmenter_keys():
    return {"backbone.conv1.weight": torch.zeros(64, 3, 7, 7), "classifier.4.weight": torch.zeros(3, 8, 1, 1)}


ODD_TENSORS = [
    lambda tensor: tensor.flatten(),
    lambda tensor: tensor.sum(),
    lambda tensor: tensor[None],
    lambda tensor: torch.atleast_1d(tensor)[:0],
    lambda tensor: tensor.long(),
    lambda tensor: tensor.half(),
    lambda tensor: tensor.bool(),
    lambda tensor: tensor.cfloat(),
    lambda tensor: tensor.to(torch.float8_e4m3fn),
    lambda tensor: tensor.to_sparse(),
    lambda tensor: tensor.to("meta"),
    lambda tensor: tensor / 0,
    lambda tensor: [tensor],
    lambda tensor: {3: tensor},
    lambda tensor: "text",
]


@settings(max_examples=300)
@given(
    st.sampled_from(
        [lambda: foreign.resnet().state_dict(), lambda: foreign.unet().state_dict(), digit_network, segmenter_keys]
    ),
    st.sampled_from(["", "module.", "state_dict.net.", "."]),
    st.data(),
)
def test_any_key_layout_is_recognised_or_refused_by_name(make, prefix, data):
    state = dict(make())
    name, other = (data.draw(st.sampled_from([*state, *list(state)[:1] * 5, *list(state)[-2:] * 3])) for _ in range(2))
    tensor = data.draw(st.sampled_from(ODD_TENSORS))(state.pop(name))
    state[data.draw(st.sampled_from([name, name, name, other, f"{name}.filt", "", "model.99.weight"]))] = tensor
    torch.save({prefix + name: tensor for name, tensor in state.items()}, "changed.pth")
    try:
        assert api.info("changed.pth")["kind"] in ("generator", "classifier", "segmenter")
    except api.CycaError as error:
        assert "changed.pth" in str(error)


PIECES = ["a.png", "../b.JPG", "/c.png", "x y.png", "..\\d.png", "label", "Path", "0", "=1+1", "#", "é", "\ufeff", "\0"]
TABLES = st.lists(st.sampled_from([*PIECES, *' ,;\t"\n\n\n\r', "..", "/", "n" * 300]), max_size=25).map("".join)


@settings(max_examples=400)
@given(TABLES, st.sampled_from(["set/t.txt", "set/t.csv", "set/t.tsv"]))
def test_any_table_stays_inside_the_output_or_is_refused(text, name):
    try:
        layout = recognise(write(name, text))
    except api.CycaError as error:
        assert name in str(error)
    else:
        assert all(os.path.normpath(f"/out/{item.relative}").startswith("/out/") for item in layout.samples)
        assert not any(os.path.isabs(item.relative) for item in layout.samples)


@given(st.sampled_from(",;\t"), st.sampled_from(["\n", "\r\n"]), st.booleans(), st.booleans(), st.booleans(), st.data())
def test_a_table_reads_alike_however_it_is_saved(delimiter, ending, marked, titled, swapped, data):
    rows = [["File", "LABEL"], ["a b.png", "tabby, grey"], ["sub/c.jpg", "dog"], ["d.png", "é"]]
    rows = [row[::-1] if swapped else row for row in rows]
    rows.insert(data.draw(st.integers(0, 4)), data.draw(st.sampled_from([[], ["", ""]])))
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=ending).writerows([["My pets"]] * titled + rows)
    items = recognise(write("t.csv", "\ufeff" * marked + text.getvalue())).samples
    assert {item.relative: item.label for item in items} == {"a b.png": "tabby, grey", "sub/c.jpg": "dog", "d.png": "é"}


NAMES = st.sampled_from([*General.model_fields, *Supervision.model_fields, "source", "Batch-Size", '""', "a.b", "["])
LITERALS = st.sampled_from(
    [
        "1",
        "-1",
        "0.5",
        "inf",
        "nan",
        "true",
        '"plain"',
        '"5m"',
        '""',
        "[]",
        '["flip"]',
        "[[1]]",
        "{a = 1}",
        "2020-01-01",
        "9" * 5000,
        "",
        "[" * 2000,
    ]
)


@settings(max_examples=300)
@given(
    st.one_of(
        st.binary(max_size=20), st.lists(st.builds("{} = {}\r\n".format, NAMES, LITERALS), max_size=3).map("".join)
    )
)
@example("a" + ".a" * 5000 + " = 1")
def test_any_config_is_checked_or_refused(text):
    with contextlib.suppress(api.CycaError):
        request = make_request("m.safetensors", {"config": write("c.toml", text)}, MODEL_RECIPES)
        assert request.settings(Supervision, {}, request.config.source | request.config.method, 2).batch_size >= 2
        json.dumps(request.identity("train model"), allow_nan=False)


def test_a_setting_that_is_given_twice_is_refused():
    config = write("c.toml", "batch_size = 8\nBatch-Size = 16")
    command = "train", "model", "--src", bars("src", 2), "--out", "m.safetensors", "--config", config
    assert "batch_size twice" in cyca(*command, status=2).stderr


@given(st.text("=+-@'a1 (\t", max_size=6))
def test_a_cell_comes_back_as_it_was_and_is_no_formula(cell):
    assert from_text(as_text(cell)) == cell and not as_text(cell).lstrip().startswith("=")


def test_names_stay_text_in_tables(network):
    save("set/=cmd().png"), save("set/b.png")
    write("set/t.csv", "path,label\n=cmd().png,@SUM(1)\nb.png,-1\n")
    cyca("translate", "--src", "set/t.csv", "--ckpt", "g.pth", "--out", "out")
    assert Path("out/t.csv").read_text() == "path,label\n./=cmd().png,'@SUM(1)\nb.png,-1\n"
    assert report("info", "out/t.csv")["classes"] == {"-1": 1, "@SUM(1)": 1} and "=cmd().png" in files("out")

    tensors, card = opened(SAMPLES[-1])
    model = stored(tensors, card | {"classes": ["=a\tb", "=a\tb "]})
    printed = cyca("predict", "--ckpt", model, "--src", save("=x\ny.png")).stdout
    ((path, label, _),) = csv.reader(io.StringIO(printed), delimiter="\t")
    assert (path, label.strip()) == ("./=x\ny.png", "'=a\tb")
