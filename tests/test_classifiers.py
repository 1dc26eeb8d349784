"""`eval`, `predict` and `export`, and users' own classifiers."""

import json
import shutil
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from helpers import ROOT, bars, cyca, files, load, records, report, save, weights, write
from PIL import Image
from torch import nn

from cyca.models.checkpoints.foreign_classifiers import recognise_classifier
from cyca.models.checkpoints.format import load_own_model
from cyca.models.checkpoints.spec import ModelSpec

CLASSES = "across", "dot", "down"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    config = write(folder / "c.toml", "batch_size = 24")
    cyca(
        "train",
        "model",
        "--src",
        bars(folder / "src", classes=CLASSES),
        "--out",
        folder / "m.safetensors",
        "--recipe",
        "plain",
        "--steps",
        80,
        "--config",
        config,
    )
    return folder / "m.safetensors"


def test_classes_go_by_name(trained):
    bars("test", 5, ("across", "down"), seed=1)
    Path("test/down").rename("test/Down")
    scores = report("eval", "--ckpt", trained, "--src", "test")
    assert scores["accuracy"] == 1 and scores["confusion"] == [[5, 0, 0], [0, 0, 0], [0, 0, 5]]
    assert "down    1.000  0 0 5" in cyca("eval", "--ckpt", trained, "--src", "test").stdout
    save("test/slanted/1.png")
    assert "'slanted'" in cyca("eval", "--ckpt", trained, "--src", "test", status=1).stderr


def test_many_classes_list_their_mistakes_in_place_of_a_matrix():
    bars("src", 2, [f"class{index}" for index in range(13)])
    cyca("train", "model", "--src", "src", "--out", "m.safetensors", "--recipe", "plain", "--steps", 1)
    assert "most often mistaken for" in cyca("eval", "--ckpt", "m.safetensors", "--src", "src").stdout


def test_a_missing_model_is_named_with_the_remedy():
    command = "adapt", "--src", bars("src", 2), "--tgt", "src", "--ckpt", "model.pth", "--out", "m.safetensors"
    assert "--ckpt: model.pth is missing. Name a file, or drop --ckpt." in cyca(*command, status=2).stderr


def test_majority_answer_scores_half_when_balanced(trained):
    bars("test", 10, ["down"])
    write("test/across/1.png", Path("test/down/9.png").read_bytes())
    Path("test/down/9.png").unlink()
    scores = report("eval", "--ckpt", trained, "--src", "test")
    assert (scores["accuracy"], scores["balanced_accuracy"], scores["per_class"]) == (
        0.9,
        0.5,
        {"across": 0, "down": 1},
    )


def test_storage_does_not_change_the_answer(trained):
    for name in files(bars("test", 6, CLASSES, seed=1)):
        grey = Image.open(f"test/{name}").convert("L")
        save(f"grey/{name}", grey)
        save(f"large/{name}", grey.resize((90, 90)).convert("RGB"))
        save(f"deep/{name}", np.asarray(grey).astype(np.uint16) * 257)
    assert [report("eval", "--ckpt", trained, "--src", form)["accuracy"] for form in ("grey", "large", "deep")] == [
        1,
        1,
        1,
    ]


def test_predict_streams_and_turns_images_upright(trained):
    exif = Image.Exif()
    exif[0x0112] = 6
    bars("new", 1)
    save("new/turned.png", load("new/down/0.png"), exif=exif)
    write("new/bad.png", "not a picture")
    result = cyca("predict", "--ckpt", trained, "--src", "new", status=1)
    rows = {
        path: (label, float(confidence))
        for path, label, confidence in (line.split("\t") for line in result.stdout.splitlines())
    }
    assert {path: label for path, (label, _) in rows.items()} == {
        "new/across/0.png": "across",
        "new/down/0.png": "down",
        "new/turned.png": "across",
    }
    assert "new/bad.png" in result.stderr
    piped = report("predict", "--ckpt", trained, "--src", "-", stdin=Path("new/down/0.png").read_bytes())
    assert piped == {"src": "-", "label": "down", "confidence": pytest.approx(rows["new/down/0.png"][1], abs=1e-4)}
    assert report("eval", "--ckpt", trained, "--src", bars("test", 2, seed=3), "--shard", "1/2")["images"] == 2


def test_exported_file_reproduces_predict(trained):
    for index, name in enumerate(files(bars("test", 2, CLASSES, shifted=True))):
        save(f"test/{name}", Image.open(f"test/{name}").resize((20 + 37 * index, 51)))
    cyca("export", "--ckpt", trained, "--out", "m.onnx")
    ours, theirs = (records(cyca("predict", "--ckpt", ckpt, "--src", "test", "--json")) for ckpt in (trained, "m.onnx"))
    assert theirs == [record | {"confidence": pytest.approx(record["confidence"], abs=1e-3)} for record in ours]
    assert report("eval", "--ckpt", "m.onnx", "--src", "test") == report("eval", "--ckpt", trained, "--src", "test")
    label, confidence = subprocess.check_output(
        [sys.executable, ROOT / "examples/run_onnx.py", "m.onnx", ours[-1]["src"]], text=True
    ).split()
    assert label == ours[-1]["label"] and float(confidence) == pytest.approx(ours[-1]["confidence"], abs=1e-3)
    cyca("export", "--ckpt", trained, "--out", "bare.onnx", "--bare")
    assert report("info", "bare.onnx")["classes"] == list(CLASSES)


def test_wrong_kind_of_checkpoint(trained, network):
    bars("src", 1)
    assert "needs a generator" in cyca("translate", "--ckpt", trained, "--src", "src", status=1).stderr
    assert "generator" in cyca("predict", "--ckpt", "g.pth", "--src", "src", status=1).stderr


def named(**layers):
    return nn.Sequential(OrderedDict(layers))


def lenet_convolutions():
    return nn.Sequential(
        nn.Conv2d(1, 20, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(20, 50, 5),
        nn.Dropout2d(),
        nn.MaxPool2d(2),
        nn.ReLU(),
    )


def cycada_lenet():
    head = nn.Sequential(nn.ReLU(), nn.Dropout(), nn.Linear(500, 10))
    return named(conv_params=lenet_convolutions(), flat=nn.Flatten(), fc_params=nn.Linear(800, 500), classifier=head)


def cycada_dtn():
    body = [
        m
        for i, o in ((3, 64), (64, 128), (128, 256))
        for m in (nn.Conv2d(i, o, 5, 2, 2), nn.BatchNorm2d(o), nn.Dropout2d(), nn.ReLU())
    ]
    middle, head = (
        nn.Sequential(nn.Linear(4096, 512), nn.BatchNorm1d(512)),
        nn.Sequential(nn.ReLU(), nn.Dropout(), nn.Linear(512, 10)),
    )
    return named(conv_params=nn.Sequential(*body), flat=nn.Flatten(), fc_params=middle, classifier=head)


def with_dropout_head():
    network = torchvision.models.resnet18()
    network.fc = nn.Sequential(nn.Dropout(), nn.Linear(512, 10))
    return network


@pytest.mark.parametrize(
    ("build", "prefix", "shape"),
    [
        (cycada_lenet, "tgt_net.", (1, 28, 28)),
        (cycada_dtn, "", (3, 32, 32)),
        (with_dropout_head, "module.", (3, 64, 64)),
        (lambda: torchvision.models.mobilenet_v2(num_classes=10), "net.", (3, 64, 64)),
        (lambda: timm.create_model("vit_tiny_patch16_224", num_classes=10, img_size=64), "model.", (3, 64, 64)),
        (lambda: timm.create_model("convnext_atto", num_classes=10), "", (3, 64, 64)),
    ],
)
def test_foreign_classifier_computes_the_same_and_keeps_its_keys(build, prefix, shape):
    network = build().eval()
    theirs = {prefix + name: tensor for name, tensor in network.state_dict().items()}
    others = (
        {f"src_net.{name}": tensor for name, tensor in build().state_dict().items()} if prefix == "tgt_net." else {}
    )
    torch.save({"state_dict": others | theirs, "pytorch-lightning_version": "2.1", "epoch": 3}, "theirs.ckpt")
    cyca("export", "--ckpt", "theirs.ckpt", "--out", "m.safetensors", "--mean", 0, "--std", 1, "--size", shape[1])
    x = torch.rand(2, *shape)
    torch.testing.assert_close(load_own_model(Path("m.safetensors")).network(x), network(x), atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(weights("m.safetensors"), theirs)


def test_encoder_and_classifier_in_two_files():
    torch.save(named(encoder=lenet_convolutions(), fc1=nn.Linear(800, 500)).state_dict(), "encoder.pt")
    torch.save(named(fc2=nn.Linear(500, 10)).state_dict(), "classifier.pt")
    assert "--head" in cyca("info", "encoder.pt", status=1).stderr
    assert recognise_classifier(ModelSpec("encoder.pt", head="classifier.pt"))[0].classes == 10


@pytest.fixture(scope="module")
def users_resnet(tmp_path_factory):
    """Trained in a user's own code: 32 pixels, scaled to 0..1, classes in a folder reader's order."""
    folder = tmp_path_factory.mktemp("user")
    bars(folder / "src", 16, CLASSES, side=32)
    for old, new in zip(CLASSES, ("2", "10", "30"), strict=True):
        (folder / "src" / old).rename(folder / "src" / new)
    data = torchvision.datasets.ImageFolder(folder / "src", torchvision.transforms.ToTensor())
    x, y = next(iter(torch.utils.data.DataLoader(data, len(data))))
    torch.manual_seed(0)
    network = torchvision.models.resnet18(num_classes=3)
    optimiser = torch.optim.SGD(network.parameters(), 0.01, 0.5)
    for _ in range(60):
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(x), y).backward()
        optimiser.step()
    torch.save(network.state_dict(), folder / "r.pth")
    return folder


@pytest.mark.slow
def test_preprocessing_and_classes_are_found_and_the_result_loads_in_the_users_code(users_resnet):
    ckpt, config = users_resnet / "r.pth", write("c.toml", 'batch_size = 8\naugmentations = ["tone"]')
    before = ckpt.read_bytes()
    cyca(
        "adapt",
        "--ckpt",
        ckpt,
        "--src",
        users_resnet / "src",
        "--tgt",
        bars("tgt", 4, side=32, shifted=True),
        "--out",
        "a.safetensors",
        "--steps",
        2,
        "--config",
        config,
    )
    card = report("info", "a.safetensors")
    assert card["classes"] == ["10", "2", "30"] and ckpt.read_bytes() == before
    assert card["preprocessing"] == {"size": [32, 32], "mean": [0] * 3, "std": [1] * 3, "input_range": None}
    torchvision.models.resnet18(num_classes=3).load_state_dict(weights("a.safetensors"))


def test_a_wrong_guess_is_an_error(users_resnet):
    def export(*more, src=users_resnet / "src", status=1):
        return cyca(
            "export",
            "--ckpt",
            users_resnet / "r.pth",
            "--src",
            src,
            "--out",
            "m.safetensors",
            "--size",
            32,
            *more,
            status=status,
        ).stderr

    assert "--classes" in export("--classes", "2,10,30")
    assert "only" in export("--mean", "5", "--std", "0.01")
    shutil.copytree(users_resnet / "src", "two", ignore=shutil.ignore_patterns("30"))
    assert "3 outputs" in export(src="two")
    assert "--mean" in cyca("predict", "--ckpt", users_resnet / "r.pth", "--src", "two", status=2).stderr
    export("--classes", write("names.txt", "\ufeff10\r\n2\r\n\r\n30\r\n"), src="two", status=0)


@pytest.mark.parametrize("name", ["hf-hub:someone/model", "no_such_network", "vit_giant_patch14_224"])
def test_metadata_cannot_ask_for_a_download_or_a_huge_network(trained, name):
    import safetensors.torch

    card = json.loads(safetensors.safe_open(trained, "pt").metadata()["cyca"]) | {
        "architecture": {"library": "timm", "name": name}
    }
    safetensors.torch.save_file(weights(trained), "m.safetensors", {"cyca": json.dumps(card)})
    assert "m.safetensors" in cyca("info", "m.safetensors", status=1).stderr
