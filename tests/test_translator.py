"""`train translator`, judging a generator, and the whole of CyCADA."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import (
    ROOT,
    bars,
    cyca,
    distance,
    files,
    load,
    photo,
    psnr,
    records,
    report,
    same_weights,
    save,
    scenes,
    weights,
    write,
)

from cyca.models.checkpoints.format import GeneratorCard, GeneratorCheckpoint
from cyca.models.generators import GeneratorShape, build_generator
from cyca.translation import monitor
from cyca.translation.checks import fault_of

QUICK = "batch_size = 4\ncritic_width = 8\nregions = 0\ncrop = 32\n"


def blobs(folder, tint, count=16, side=24, seed=0, ground=245):
    random, (y, x) = np.random.default_rng(seed), np.mgrid[:side, :side] / side
    for index in range(count):
        inside = sum(np.hypot(y - row, x - column) < 0.15 for row, column in random.uniform(0.15, 0.85, (2, 2))) > 0
        pixels = np.where(inside[..., None], tint, ground) + random.normal(0, 3, (side, side, 1))
        save(f"{folder}/{index}.png", pixels.clip(0, 255).astype(np.uint8))
    return folder


def command(*more, steps=10, config=QUICK, out="g", src="src"):
    return (
        "train",
        "translator",
        "--src",
        src,
        "--tgt",
        "tgt",
        "--out",
        out,
        "--steps",
        steps,
        "--config",
        write("c.toml", config),
        *more,
    )


@pytest.mark.parametrize(
    ("side", "network", "steps"), [pytest.param(24, "ResNet", 300, marks=pytest.mark.slow), (72, "light", 200)]
)
def test_blobs_take_the_tint_and_keep_their_polarity(side, network, steps):
    blobs("src", (30, 30, 30), side=side), blobs("tgt", (150, 30, 40), side=side, seed=1)
    summary = report(*command(steps=steps))
    assert summary["network"].startswith(network) and files("g") == ["g_st.safetensors", "g_ts.safetensors"]
    assert "Samples" in Path(summary["report"]).read_text() and f"{steps:07}.png" in files("g.run/samples")
    cyca("translate", "--src", blobs("new", (30, 30, 30), 4, side, seed=2), "--ckpt", "g/g_st.safetensors")
    for name in files("new"):
        before, after = load(f"new/{name}"), load(f"new-translated/{name}").astype(int)
        assert np.corrcoef(before.mean(2).flat, after.mean(2).flat)[0, 1] > 0.9
        red, green, _ = after[before[..., 0] < 100].mean(0)
        assert red > green + 40
    assert "Nothing to do" in cyca(*command(steps=steps)).stderr


@pytest.mark.parametrize(
    ("fault", "change"),
    [("inverted", torch.neg), ("collapsed", lambda x: x[:1].expand_as(x)), ("unchanged", lambda x: x)],
)
def test_a_generator_that_went_wrong_is_no_success(fault, change, monkeypatch):
    blobs("src", (30, 30, 30)), blobs("tgt", (150, 30, 40), seed=1)
    monkeypatch.setattr(monitor, "translated", lambda generator, x: change(x))
    for _ in range(2):  # nor when the command is run again
        assert report(*command(steps=2), status=1)["faults"]["g_st.safetensors"] == fault
    assert Path("g/g_st.safetensors").exists() == (fault == "unchanged")
    assert Path("g.run/rejected-g_st.safetensors").exists() == (fault != "unchanged")


def test_inverting_is_right_where_the_domains_differ_so():
    dark_marks = torch.where(torch.rand(8, 1, 16, 16) < 0.15, -1.0, 1.0)
    assert fault_of(dark_marks, -dark_marks, -dark_marks.flip(0))[0] is None
    noise = torch.rand(8, 3, 16, 16) * 2 - 1
    assert fault_of(noise, -noise, -noise, is_paired=True)[0] is None
    assert fault_of(noise, -noise, noise.flip(0), is_paired=True)[0] == fault_of(noise, -noise, -noise)[0] == "inverted"


def test_stopping_leaves_generators_and_a_rerun_ends_as_an_unbroken_one(monkeypatch):
    blobs("src", (30, 30, 30), side=72), blobs("tgt", (150, 30, 40), side=72, seed=1)
    config = QUICK + "pool = 6"
    cyca(*command("--device", "cpu", out="whole", steps=12, config=config))
    saved = monitor.Monitor.saved

    def interrupt(watcher, position):
        saved(watcher, position)
        if position.step == 7:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("cyca.engine.loop.SECONDS_BETWEEN_SAVES", 0)
        patch.setattr(monitor.Monitor, "saved", interrupt)
        cyca(*command("--device", "cpu", steps=12, config=config), status=130)
    assert report("info", "g/g_st.safetensors")["recipe"]["steps"] == 7
    assert "Still training" in Path("g.run/report.html").read_text()
    cyca(*command("--device", "cpu", steps=12, config=config))
    assert all(same_weights(f"g/{name}", f"whole/{name}") for name in files("whole"))


def test_grey_16_bit_domains_come_out_at_their_own_depth():
    for index in range(4):
        save(f"src/{index}.png", photo(80, 96, 1, index).astype(np.uint16) * 16)
        save(f"tgt/{index}.png", photo(80, 96, 1, index + 4).astype(np.uint16) * 120 + 30_000)
    cyca(*command(steps=20))
    card = report("info", "g/g_st.safetensors")
    assert card["preprocessing"] == {"input_range": [0, 4095], "output_range": [0, 65_535]}
    cyca("translate", "--src", "src", "--ckpt", "g/g_st.safetensors")
    made = load("src-translated/0.png")
    assert made.dtype == np.uint16 and made.shape == (80, 96) and len(np.unique(made)) > 1000 and made.mean() > 20_000


@pytest.mark.slow
def test_photos_are_compared_by_clusters_or_by_a_segmenters_classes(backbones):
    scenes("src", 3, (72, 96)), scenes("tgt", 3, (72, 96), shifted=True)
    config = "batch_size = 2\ncrop = 64\ncritic_width = 8\nregions = 5\n[source]\naugmentations = []\nbatch_size = 2"
    for src, kinds in ("src/images", 5), ("src", 3):
        summary = report(*command("--overwrite", src=src, steps=10, config=config))
        state = weights("g.run/state-translator.safetensors")
        assert len(state["method.critics.0.head.weight"]) == kinds and ("labels_kept" in summary) == (src == "src")
    assert "semantic" in Path("g.run/log.jsonl").read_text()


def light(seed=0, **shape):
    generator = build_generator(GeneratorShape(family="light", width=8, depth=1, norm="none", **shape)).initialise(seed)
    random = torch.Generator().manual_seed(seed)
    for layer in (generator.head, generator.blocks[0][1]) if seed else ():
        torch.nn.init.normal_(layer.weight, std=0.05, generator=random)
    return generator.eval()


def keep(path, generator):
    return write(path, GeneratorCheckpoint(generator, GeneratorCard(architecture=generator.shape)).to_bytes())


@pytest.mark.parametrize("shape", [{}, {"shrink": 3}, {"in_channels": 1}, {"out_channels": 1}], ids=str)
def test_the_light_generator_on_every_path(shape):
    pixels = photo(203, 150, shape.get("in_channels", 3))

    def translate(generator, *more):
        cyca(
            "translate",
            "--src",
            save("a.png", pixels),
            "--ckpt",
            keep("g.safetensors", generator),
            "--overwrite",
            *more,
        )
        return np.atleast_3d(load("a-translated.png"))

    if "out_channels" not in shape:
        assert np.abs(translate(light(**shape)).astype(int) - np.atleast_3d(pixels)).max() == 0
    generator = light(1, **shape)
    x = torch.from_numpy(
        np.pad(np.atleast_3d(pixels), [(0, -side % generator.multiple) for side in (203, 150)] + [(0, 0)], "reflect")
    )
    expected = (
        ((generator(x.permute(2, 0, 1)[None] / 127.5 - 1)[0, :, :203, :150] + 1) * 127.5).round().permute(1, 2, 0)
    )
    expected = expected.detach().byte().numpy()
    assert np.abs(expected.astype(int) - np.atleast_3d(pixels)).mean() > 3
    assert distance(translate(generator, "--precision", "float32"), expected) <= 1
    assert distance(translate(generator, "--precision", "float32", "--tile", 48), expected) <= 1
    assert psnr(translate(generator), expected) >= 45
    if "shrink" in shape:
        cyca("export", "--ckpt", "g.safetensors", "--out", "g.onnx")
        assert distance(onnxruntime.InferenceSession("g.onnx").run(None, {"image": pixels[None]})[0][0], expected) <= 1


def recolouring(matrix):
    generator = light()
    with torch.no_grad():
        generator.head.bias[:9] = (torch.tensor(matrix) - torch.eye(3)).T.flatten()
    return generator


def test_label_survival_tells_generators_apart(backbones):
    blobs("src/red", (200, 30, 30), 8), blobs("src/green", (30, 200, 30), 8, seed=1)
    cyca("train", "model", "--src", "src", "--out", "m.safetensors", "--recipe", "plain", "--steps", 30)
    keep("dims.safetensors", recolouring([[0.8, 0, 0], [0, 0.8, 0], [0, 0, 0.6]]))
    keep("swaps.safetensors", recolouring([[0, 1, 0], [1, 0, 0], [0, 0, 1]]))
    judged = {}
    for name, kept in ("dims", 1), ("swaps", 0):
        for _ in range(2):  # outputs of an earlier run have the figure too
            options = "--src", "src", "--ckpt", f"{name}.safetensors", "--labeler", "m.safetensors"
            assert [line["labels_kept"] for line in records(cyca("translate", *options, "--out", name, "--json"))] == [
                kept
            ] * 16
        judged[name] = report("eval", *options, "--tgt", "dims")
        assert judged[name]["labels_kept"] == kept
    assert judged["dims"]["style_after"] < 0.1 * judged["dims"]["style_before"] < judged["swaps"]["style_after"]
    assert judged["dims"]["structure_kept"] > 0.95
    assert "--tgt" in cyca("eval", "--ckpt", "dims.safetensors", "--src", "src", status=2).stderr

    shutil.copytree("dims", "tgt")
    before = Path("m.safetensors").read_bytes()
    assert "labels_kept" in report(*command("--labeler", "m.safetensors", steps=20))
    assert Path("m.safetensors").read_bytes() == before


@pytest.mark.parametrize("make", [bars, pytest.param(scenes, marks=pytest.mark.slow)])
def test_cycada_keeps_each_stage_and_resumes_across_them(make, monkeypatch):
    make("src", 6), make("tgt", 6, shifted=True)
    config = (
        "batch_size = 4\naugmentations = []\nguard = false\ngate = 0\n[source]\nbatch_size = 4\n"
        + "[translator]\nanchor = 50\n"
        + QUICK
    )
    adapt = (
        "adapt",
        "--src",
        "src",
        "--tgt",
        "tgt",
        "--recipe",
        "cycada",
        "--steps",
        60,
        "--config",
        write("c.toml", config),
    )
    assert report(*adapt, "--device", "cpu", "--out", "whole.safetensors")["steps"] == 60
    stages = [
        f"whole.safetensors.run/{name}.safetensors" for name in ("source", "translated", "aligned", "generators/g_st")
    ]
    assert (
        not same_weights(*stages[:2])
        and not same_weights(*stages[1:3])
        and report("info", stages[3])["kind"] == "generator"
    )
    with monkeypatch.context() as patch:
        patch.setattr("cyca.methods.adda.Adda.step", lambda *_: signal.raise_signal(signal.SIGINT))
        cyca(*adapt, "--device", "cpu", "--out", "a.safetensors", status=130)
    log = Path("a.safetensors.run/log.jsonl").read_text()
    cyca(*adapt, "--device", "cpu", "--out", "a.safetensors")
    added = Path("a.safetensors.run/log.jsonl").read_text().removeprefix(log).splitlines()
    assert {json.loads(line)["stage"] for line in added} == {"adapt"} and same_weights(
        "a.safetensors", "whole.safetensors"
    )


def test_wrong_usage_is_explained():
    blobs("src", (30, 30, 30), 2), blobs("tgt", (150, 30, 40), 2)
    assert "--labeler" in cyca(*command("--recipe", "cycada"), status=2).stderr
    assert "resnet9" in cyca(*command("--arch", "vit"), status=2).stderr
    write("g/g_st.safetensors", "mine")
    assert "--overwrite" in cyca(*command(), status=1).stderr and Path("g/g_st.safetensors").read_text() == "mine"


@pytest.mark.parametrize("config", sorted((ROOT / "examples").glob("translator-*.toml")), ids=lambda path: path.stem)
def test_the_papers_settings_are_valid(config):
    options = "--src", bars("src", 2), "--tgt", bars("tgt", 2), "--out", "g", "--config", config, "--dry-run"
    assert report("train", "translator", *options)["network"].startswith("ResNet, 9 blocks, width 64")


def test_format_version_1_opens():
    sample = ROOT / "tests/formats/light-v1"
    cyca("translate", "--src", save("a.png"), "--ckpt", f"{sample}.safetensors", "--precision", "float32")
    assert (
        distance(load("a-translated.png"), load(f"{sample}.png")) <= 1 < distance(load("a.png"), load(f"{sample}.png"))
    )
