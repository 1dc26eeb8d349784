"""`adapt`: it helps, it does no harm, and it never sees target labels."""

import html
import re
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from helpers import ROOT, bars, cyca, files, report, same_weights, save, weights, write

from cyca.api import demo
from cyca.data.drawings import draw_domains, draw_sign

QUICK = 'batch_size = 16\naugmentations = ["shift", "zoom", "tone", "colour", "texture"]\n'


@pytest.fixture(scope="module")
def signs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("signs")
    clean, _, _ = draw_domains(folder, 40)
    config = write(folder / "c.toml", QUICK)
    cyca("train", "model", "--src", clean, "--out", folder / "m.safetensors", "--steps", 200, "--config", config)
    return folder


def adapt(signs, tgt, *more, config=QUICK, steps=100, out="a.safetensors"):
    command = "adapt", "--src", signs / "clean", "--tgt", tgt, "--ckpt", signs / "m.safetensors", "--out", out
    return report(*command, "--steps", steps, "--config", write("c.toml", config), *more)


def accuracy(ckpt, src):
    return report("eval", "--ckpt", ckpt, "--src", src)["accuracy"]


def noisy_signs(signs, folder, counts, noise, seed):
    random = np.random.default_rng(seed)
    for name, count in zip(sorted(path.name for path in (signs / "clean").iterdir()), counts, strict=True):
        for index in range(count):
            noisy = draw_sign(name, False, random) * 0.5 + random.normal(70, noise, (32, 32, 1))
            save(f"{folder}/{name}/{index}.png", noisy.clip(0, 255).astype(np.uint8))
    return folder


@pytest.mark.parametrize(("seed", "counts"), [(0, [40] * 6), (1, [90, 10, 0, 0, 0, 0]), (2, [60, 30, 15, 8, 4, 3])])
def test_mild_shift_never_costs_a_point(signs, seed, counts):
    summary = adapt(signs, noisy_signs(signs, "tgt", counts, 22, seed), "--seed", seed)
    assert accuracy("a.safetensors", "tgt") >= accuracy(signs / "m.safetensors", "tgt") - 0.01
    assert sum(summary["shares_before"].values()) == pytest.approx(1, abs=0.01) and len(summary["shares_after"]) == 6


def test_a_real_shift_is_closed_and_the_adapted_model_is_chosen(signs):
    tgt, test = (noisy_signs(signs, folder, [40] * 6, 28, seed) for seed, folder in enumerate(["tgt", "test"]))
    summary = adapt(signs, tgt)
    before, after = (accuracy(ckpt, test) for ckpt in (signs / "m.safetensors", "a.safetensors"))
    assert summary["chosen"] == "adapted" and after > before + 0.1


@pytest.mark.parametrize(("recipe", "rate"), [("default", 2.0), ("adda", 1.0)])
def test_collapse_is_noticed_and_the_source_model_is_kept(signs, recipe, rate):
    before = (signs / "m.safetensors").read_bytes()
    summary = adapt(signs, signs / "weathered", "--recipe", recipe, config=QUICK + f"learning_rate = {rate}", steps=30)
    assert summary["chosen"] == "source" and "collapsed" in summary["reason"]
    assert same_weights("a.safetensors", signs / "m.safetensors") and (signs / "m.safetensors").read_bytes() == before


def test_target_labels_change_nothing(signs):
    names = files(signs / "weathered-test")
    for index, name in enumerate(names):
        content = (signs / "weathered-test" / name).read_bytes()
        write(f"none/{index:03}.png", content), write(f"wrong/{index % 7}/{index}.png", content)
    for out, tgt in ("a", signs / "weathered-test"), ("b", "none"), ("c", "wrong"):
        adapt(signs, tgt, "--device", "cpu", config=QUICK + "guard = false", steps=12, out=f"{out}.safetensors")
    assert same_weights("a.safetensors", "b.safetensors") and same_weights("a.safetensors", "c.safetensors")
    assert not same_weights("a.safetensors", signs / "m.safetensors")


@pytest.mark.parametrize(
    ("differ", "destroying"),
    [("colour", {"texture", "backdrop"}), pytest.param("side", {"flip"}, marks=pytest.mark.slow)],
)
def test_augmentations_that_destroy_the_classes_are_left_out(differ, destroying):
    random = np.random.default_rng(0)
    for index in range(120):
        pixels = draw_sign("arrow", False, random)
        if differ == "colour":
            pixels = (pixels * ([1, 0.3, 0.3] if index % 2 else [0.3, 1, 0.3])).astype(np.uint8)
        save(f"src/{index % 2}/{index}.png", np.rot90(pixels, 1 + 2 * (index % 2) * (differ == "side")))
    used = set(report("train", "model", "--src", "src", "--out", "m.safetensors", "--steps", 1)["augmentations"])
    assert not used & destroying and used >= {"shift", "blur", "flip" if differ == "colour" else "texture"}


@pytest.mark.parametrize("config", ["adda-digits", "cycada-features"])
def test_the_papers_settings_run(config):
    summary = report(
        "adapt",
        "--src",
        bars("src", 4),
        "--tgt",
        bars("tgt", 4, shifted=True),
        "--config",
        ROOT / f"examples/{config}.toml",
        "--steps",
        4,
        "--out",
        "a.safetensors",
    )
    assert summary["steps"] == 4 and summary["recipe"] == "adda"


@pytest.mark.parametrize("recipe", ["dann", "confusion"])
def test_presets_and_report(recipe):
    bars("src", 4, ("across", "<b>$x_"))
    save("tgt/<script>.png"), save("tgt/b.png")
    summary = report(
        "adapt", "--src", "src", "--tgt", "tgt", "--recipe", recipe, "--steps", 4, "--out", "a.safetensors"
    )
    page = Path(summary["report"]).read_text()
    assert "<b>" not in page and "<script>" not in page and html.escape("<b>$x_") in page
    assert {source[:11] for source in re.findall(r'src="([^"]*)"', page)} == {"data:image/"}
    assert all(title in page for title in ("Curves", "Features", "Predicted classes", "Least certain"))


@pytest.mark.parametrize("trained", [0, pytest.param(0.15, marks=pytest.mark.slow)], ids=["head alone", "last stage"])
def test_pretrained_backbone(trained):
    torch.manual_seed(0)
    torch.save(timm.create_model("resnet18").state_dict(), "r.pth")
    config = write("c.toml", f"trained_gmacs = {trained}\nbatch_size = 8\nguard = false")
    domains = "--src", bars("src", 40, side=80), "--tgt", bars("tgt", 40, side=80, seed=1)
    cyca(
        "adapt",
        *domains,
        "--arch",
        "resnet18",
        "--weights",
        "r.pth",
        "--config",
        config,
        "--steps",
        4,
        "--out",
        "a.safetensors",
    )
    assert accuracy("a.safetensors", bars("test", 50, side=80, seed=2)) >= 0.9  # on random features
    start, end = weights("a.safetensors.run/source.safetensors"), weights("a.safetensors")
    assert {name.split(".")[0] for name in end if not end[name].equal(start[name])} == (
        {"fc", "layer4"} if trained else {"fc"}
    )


@pytest.mark.slow
def test_demo_closes_a_real_gap(monkeypatch):
    monkeypatch.setitem(demo.STEPS, "translator", 30)
    summary = report("demo")
    assert summary["accuracy_after"] > summary["accuracy_before"] + 0.1


@pytest.mark.slow
def test_demo_writes_every_kind_of_result(monkeypatch):
    monkeypatch.setattr(demo, "STEPS", {"train": 5, "adapt": 5, "translator": 30})
    monkeypatch.setattr("cyca.augmentation.transform_check.PROBE_STEPS", 2)
    summary = report("demo")
    assert Path(summary["onnx"]).is_file() and Path(summary["report"]).is_file()
    assert files(summary["restyled"]) == files("cyca-demo/pictures/day") and len(files(summary["samples"])) == 1200
    assert "Nothing to do" in cyca(*summary["commands"][2].split()[1:]).stderr
    write("mine/notes.txt", "")
    cyca("demo", "--out", "mine", status=2)
