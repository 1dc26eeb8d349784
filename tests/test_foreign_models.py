"""How other people's models are fed: what the search may choose, what `eval` may score, and what is refused."""

import json
import shutil
from pathlib import Path

import foreign
import numpy as np
import pytest
import safetensors
import timm
import torch
import torchvision
from helpers import ROOT, bars, cyca, files, photo, records, report, save, scenes, write
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image
from torch import nn
from torchvision import transforms as T

from cyca.models.base import Preprocessing
from cyca.models.checkpoints.format import load_own_model
from cyca.models.folding import fold_batch_norms

HALF = (0.5,) * 3, (0.5,) * 3
HALF_STATED = "--mean", 0.5, "--std", 0.5


def loaded(folder, *resizing, normalisation=foreign.IMAGENET):
    data = torchvision.datasets.ImageFolder(folder, T.Compose([*resizing, T.ToTensor(), T.Normalize(*normalisation)]))
    return next(iter(torch.utils.data.DataLoader(data, len(data))))


def photos(count, classes=3, size=(32, 32)):
    for seed in range(count):
        save(f"src/{seed % classes}/{seed}.png", photo(*size, seed=seed))
    return "src"


def converted(*more):
    cyca("export", "--ckpt", "m.pth", "--src", "src", "--out", "m.safetensors", *more)
    return json.loads(safetensors.safe_open("m.safetensors", "pt").metadata()["cyca"])


def test_the_librarys_mean_stands_where_a_frozen_batch_norm_prefers_the_datas_own():
    x, y = loaded(bars("src", 16, side=32))
    standardised = (x - x.mean((0, 2, 3), keepdim=True)) / x.std((0, 2, 3), keepdim=True)
    network = foreign.classifier(torch.cat([x, standardised]), y.repeat(2), pretrained_on=1.2 * standardised)
    assert (network(standardised).argmax(1) == y).all()
    found = converted("--size", 32)
    assert (found["preprocessing"]["mean"], found["preprocessing"]["std"]) == tuple(map(list, foreign.IMAGENET))
    assert found["format_version"] == 1 and found["preprocessing"].keys() == {"size", "mean", "std", "input_range"}


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_a_centre_crop_is_found_and_can_be_stated(interpolation):
    resizing = T.Resize(64, T.InterpolationMode(interpolation)), T.CenterCrop(56)
    x, y = loaded(photos(30, size=(80, 107)), *resizing)
    expected = foreign.classifier(x, y)(x).softmax(1).max(1).values
    found = converted("--size", 56)
    assert found["format_version"] == 2 and found["preprocessing"]["crop"] == 0.875
    assert found["preprocessing"].get("interpolation", "bilinear") == interpolation
    stated = ["--size", 56, "--crop", 0.875, "--interpolation", interpolation]
    stated += ["--mean", "0.485,0.456,0.406", "--std", "0.229,0.224,0.225"]
    for options in ["m.safetensors"], ["m.pth", *stated]:
        lines = records(cyca("predict", "--src", "src", "--precision", "float32", "--json", "--ckpt", *options))
        lines.sort(key=lambda line: line["src"])
        assert [int(line["label"]) for line in lines] == y.tolist()
        assert [line["confidence"] for line in lines] == pytest.approx(expected.tolist(), abs=2e-3)


@given(st.integers(9, 140), st.integers(9, 140), st.sampled_from([0.875, 0.95, 1]), st.booleans())
@example(18, 21, 0.875, False)
def test_cropping_equals_torchvisions(height, width, crop, cubic):
    pixels, name = photo(height, width), "bicubic" if cubic else "bilinear"
    theirs = T.Compose([T.Resize(int(16 / crop), T.InterpolationMode(name)), T.CenterCrop(16), T.ToTensor()])
    ours = Preprocessing(size=(16, 16), mean=(0,) * 3, std=(1,) * 3, crop=crop, interpolation=name)
    assert (ours.to_unit(torch.from_numpy(pixels)[None])[0] - theirs(Image.fromarray(pixels))).abs().max() < 1.5 / 255


def test_a_long_strip_is_cropped_without_being_enlarged_whole():
    preprocessing = Preprocessing(size=(512, 512), mean=(0,), std=(1,), crop=1)  # whole, it would take 60 GB
    assert preprocessing.to_unit(torch.zeros(1, 1, 60_000, 1, dtype=torch.uint8)).shape == (1, 1, 512, 512)


def test_format_version_2_opens():
    model = load_own_model(ROOT / "tests/formats/cropping-v2.safetensors")
    assert (model.card.preprocessing.crop, model.card.preprocessing.interpolation) == (0.875, "bicubic")
    assert model.card.format_version == 2 and model.network(model.network.example(1)).shape == (1, 2)


def test_eval_scores_every_image_where_the_labels_chose_nothing():
    foreign.classifier(*loaded(photos(24)))
    result = cyca("eval", "--ckpt", "m.pth", "--src", "src", "--size", 32, "--json")
    assert "only checked" in result.stderr
    assert records(result)[0].items() >= {"images": 24, "accuracy": 1}.items() and "left_out" not in result.stdout


def test_eval_does_not_score_the_images_that_chose_the_preprocessing(monkeypatch):
    from cyca.tasks import serving
    from cyca.tasks.classification import preprocessing_search as search

    foreign.classifier(*loaded(photos(36), normalisation=((0,) * 3, (1,) * 3)))
    seen, dataset, predict = {}, search.Dataset, serving.predictions
    monkeypatch.setattr(search, "Dataset", lambda items, *more: dataset(seen.setdefault("chose", items), *more))
    monkeypatch.setattr(serving, "predictions", lambda items, *more: predict(seen.setdefault("scored", items), *more))
    result = cyca("eval", "--ckpt", "m.pth", "--src", "src", "--size", 32, "--json")
    assert "left out of the score" in result.stderr
    assert records(result)[0].items() >= {"images": 18, "left_out": 18, "accuracy": 1}.items()
    assert len({item.path for part in seen.values() for item in part}) == 36


@pytest.mark.parametrize("numbered", [True, False], ids=["folder 10 is output 10", "folders sorted as text"])
def test_numeric_classes_are_scored_rightly_when_the_mean_is_stated(numbered):
    x, y = loaded(photos(36, 12), normalisation=HALF)
    foreign.classifier(x, torch.tensor(sorted(range(12), key=str))[y] if numbered else y)
    write("list.txt", "".join(f"src/{name} {Path(name).parent}\n" for name in files("src")))
    for src in "src", "list.txt":
        assert report("eval", "--ckpt", "m.pth", "--src", src, "--size", 32, *HALF_STATED)["accuracy"] == 1


def test_a_model_that_always_gives_the_common_class_is_refused():
    shutil.move(photos(20, 1) + "/0", "common"), photos(2, 2), shutil.copytree("common", "src/0", dirs_exist_ok=True)
    x, y = loaded("src")
    network = foreign.classifier(x, y)
    network.fc.bias.data[0] = 1e4
    torch.save(network.state_dict(), "m.pth")
    command = "export", "--ckpt", "m.pth", "--src", "src", "--out", "m.safetensors", "--size", 32
    assert "only 50%" in cyca(*command, status=1).stderr


def test_a_segmenter_that_fails_its_check_is_refused():
    """Ground covers over four fifths of these masks, so always answering it has a good pixel accuracy."""
    network = foreign.segmenter("fcn_resnet50", scenes("src", 3, (64, 96)), HALF)
    assert converted()["preprocessing"]["mean"] == [0.5] * 3
    command = "--ckpt", "m.pth", "--src", "src", *HALF_STATED
    for name in files("src/masks"):
        mask = np.array(Image.open(f"src/masks/{name}"))
        save(f"swapped/masks/{name}", np.where(np.isin(mask, (1, 2)), 3 - mask, mask).astype(np.uint8))
    shutil.copytree("src/images", "swapped/images")
    assert "another order" in cyca("export", *command[:3], "swapped", *HALF_STATED, "--out", "m.onnx", status=1).stderr
    network.classifier[4].bias.data[0] = 1e4
    torch.save(network.state_dict(), "m.pth")
    assert report("eval", *command)["pixel_accuracy"] > 0.8
    for line in ["eval", *command[:4]], ["export", *command, "--out", "m.onnx"]:
        assert "only 33% of a class's pixels" in cyca(*line, status=1).stderr
    assert "only" in cyca("adapt", *command, "--tgt", "src", "--out", "a.safetensors", "--steps", 1, status=1).stderr
    assert "--crop" in cyca("eval", *command, "--crop", 0.9, status=2).stderr


def test_timms_norms_are_folded_with_their_activations():
    network, x = foreign.used(timm.create_model("tf_mobilenetv3_small_075")), torch.rand(2, 3, 32, 32)
    expected = network(x)
    fold_batch_norms(network, x[:1])
    assert not any(isinstance(module, nn.BatchNorm2d) for module in network.modules())
    torch.testing.assert_close(network(x), expected, rtol=1e-3, atol=1e-3 * expected.abs().max().item())
