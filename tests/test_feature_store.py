"""The output of frozen layers is kept on disk, and changes nothing but the time."""

import stat
import sys
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
from helpers import bars, cyca, photo, report, same_weights, save, write

from cyca.engine.feature_store import FeatureStore
from cyca.models.base import Preprocessing
from cyca.models.classifier import Classifier
from cyca.models.small import Compact

TRAIN = "train model --src src --arch resnet18 --weights r.safetensors --size 160 --device cpu --out"
STORE = Path("cache/features")


@pytest.fixture(autouse=True)
def seen(in_empty_folder, monkeypatch):
    """How many images each pass through the first frozen layers has had."""
    counts, stem = [], Classifier.stem
    monkeypatch.setenv("CYCA_CACHE", str(STORE.parent.resolve()))
    monkeypatch.setattr(Classifier, "stem", lambda model, x: counts.append(len(x)) or stem(model, x))
    return counts


def frozen(seed=0):
    torch.manual_seed(seed)
    model = Classifier(Compact(2, 3, (16, 16)), Preprocessing(size=(16, 16), mean=[0.5] * 3, std=[0.5] * 3)).eval()
    model.freeze(1e6)
    return model


def images(count, seed=0):
    return torch.rand(count, 3, 16, 16, generator=torch.Generator().manual_seed(seed))


def test_later_commands_run_the_backbone_on_new_images_alone(seen, monkeypatch):
    bars("tgt", 3, side=80, shifted=True)
    for index in range(16):  # even random features tell these apart
        save(f"src/dark/{index}.png", photo(seed=index) // 4), save(f"src/light/{index}.png", photo(seed=index) | 128)
    torch.manual_seed(0), safetensors.torch.save_file(timm.create_model("resnet18").state_dict(), "r.safetensors")
    assert "backbone stays frozen" in cyca(*TRAIN.split(), "m.safetensors").stderr
    assert sum(seen) == 32
    cyca(*TRAIN.split(), "again.safetensors")
    assert sum(seen) == 32 and same_weights("m.safetensors", "again.safetensors")

    config = write("c.toml", "trained_gmacs = 0")
    cyca(*f"adapt --src src --tgt tgt --ckpt m.safetensors --out a.safetensors --device cpu --config {config}".split())
    assert sum(seen) == 32 + 6

    save("src/dark/0.png", photo(80, 80))
    found, find = [], FeatureStore.find
    monkeypatch.setattr(FeatureStore, "find", lambda store, x: found.extend(part := find(store, x)) or part)
    scores = report("eval", "--ckpt", "a.safetensors", "--src", "src", "--device", "cpu")
    assert [one is None for one in found].count(True) == 1 and len(found) == 32
    monkeypatch.setenv("CYCA_FEATURES_GIB", "0")
    assert report("eval", "--ckpt", "a.safetensors", "--src", "src", "--device", "cpu") == scores


@pytest.mark.parametrize("bias", [True, False])
def test_a_head_is_tried_alone_only_if_it_can_be_fitted_in_closed_form(monkeypatch, bias):
    network = timm.create_model("resnet18", num_classes=2)
    network.fc = torch.nn.Linear(512, 2, bias=bias)
    monkeypatch.setattr(timm, "create_model", lambda *given, **options: network)
    command = "train", "model", "--src", bars("src", 4, side=80), "--arch", "resnet18", "--out", "m.safetensors"
    assert ("try head" in report(*command, "--dry-run")["stages"]) == bias


def test_an_entry_belongs_to_its_pixels_and_weights(seen):
    x = images(4)
    first = FeatureStore(frozen()).frozen_forward(x)
    assert first.equal(frozen().frozen_forward(x).bfloat16().float())
    assert FeatureStore(frozen()).frozen_forward(x.flip(0)).equal(first.flip(0)) and seen == [4]
    x[2, 0, 0, 0] += 1 / 255
    FeatureStore(frozen()).frozen_forward(x), FeatureStore(frozen(seed=1)).frozen_forward(x)
    assert seen == [4, 1, 4]


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-99], lambda data: data[:200] + data[:199:-1]])
def test_a_damaged_entry_is_worked_out_again(seen, damage):
    first = FeatureStore(frozen()).frozen_forward(images(3))
    (entry := next(STORE.iterdir())).write_bytes(damage(entry.read_bytes()))
    for _ in range(2):
        assert FeatureStore(frozen()).frozen_forward(images(3)).equal(first)
    assert seen == [3, 1]


def test_the_store_keeps_to_its_limit_and_drops_what_was_used_longest_ago(seen, monkeypatch):
    FeatureStore(model := frozen()).frozen_forward(favourite := images(1))
    limit = 30 * next(STORE.iterdir()).stat().st_size
    monkeypatch.setenv("CYCA_FEATURES_GIB", f"{limit / 2**30:.12f}")
    for seed in range(1, 20):
        FeatureStore(model).frozen_forward(torch.cat([favourite, images(5, seed)]))
        assert sum(entry.stat().st_size for entry in STORE.iterdir()) <= limit
    assert seen == [1] + [5] * 19
    assert FeatureStore(model).find(images(5, seed=1)) == [None] * 5


@pytest.mark.skipif(sys.platform == "win32", reason="its folders have no modes")
def test_only_the_owner_can_open_the_store_even_in_a_shared_folder():
    STORE.mkdir(0o755, parents=True)
    FeatureStore(frozen()).frozen_forward(images(1))
    assert stat.S_IMODE(STORE.stat().st_mode) == 0o700


def test_work_goes_on_where_nothing_can_be_stored(seen):
    write("cache", "not a folder")
    assert FeatureStore(frozen()).frozen_forward(images(2)).equal(FeatureStore(frozen()).frozen_forward(images(2)))
    assert seen == [2, 2]


def test_a_limit_that_is_no_number_is_named(monkeypatch):
    monkeypatch.setenv("CYCA_FEATURES_GIB", "lots")
    result = cyca("train", "model", "--src", bars("src", 4), "--out", "m.safetensors", "--time", "2s", status=2)
    assert "CYCA_FEATURES_GIB is 'lots'" in result.stderr
