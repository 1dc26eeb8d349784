"""`train model`: data, reruns and kills."""

import json
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from helpers import ROOT, bars, cyca, files, load, report, same_weights, save, snapshot, weights, write

from cyca.data import dataset
from cyca.engine import cached_loader
from cyca.engine.loaders import Loader

QUICK = 'batch_size = 16\naugmentations = ["shift", "tone", "texture"]\n'


def train(*more, out="m.safetensors", steps=20, config=QUICK, **options):
    command = "train", "model", "--src", "src", "--out", out, "--steps", steps, "--config", write("c.toml", config)
    return cyca(*command, "--json", "--device", "cpu", *more, **options)


@pytest.mark.parametrize("arch", ["compact", "lenet", "DTN", "convnet"])
def test_built_in_networks_learn(arch):
    bars("src")
    write("src/notes.txt", ""), write("src/down/._1.png", ""), write("src/.DS_Store", "")
    summary = json.loads(train("--arch", arch, "--recipe", "plain", steps=60, config="batch_size = 16").stdout)
    assert summary["source_images"] == 48 and Path(summary["report"]).is_file()
    assert report("eval", "--ckpt", "m.safetensors", "--src", bars("test", seed=1))["accuracy"] > 0.9


def test_lists_and_csv_give_the_same_model_as_folders():
    bars("src", 4)
    rows = [(f"src/{name}", name.split("/")[0]) for name in files("src")]
    write("list.txt", "".join(f"{path} {label}\n" for path, label in rows))
    write(
        "t.csv",
        "\ufeffMy bars\r\nCLASS;Path\r\n\r\n"
        + "".join(f"{label.upper() if '3' in path else label};{path}\r\n" for path, label in rows),
    )
    train(steps=3)
    for name in "list.txt", "t.csv":
        cyca(
            "train",
            "model",
            "--src",
            name,
            "--out",
            f"{name}.safetensors",
            "--steps",
            3,
            "--config",
            "c.toml",
            "--device",
            "cpu",
        )
        assert same_weights("m.safetensors", f"{name}.safetensors")


def test_a_streamed_set_gives_the_same_model(monkeypatch):
    bars("src", 40)
    train(steps=5)
    monkeypatch.setattr(dataset, "KEPT_BYTES", 1000)
    train(steps=5, out="streamed.safetensors")
    assert same_weights("m.safetensors", "streamed.safetensors")


def test_batches_that_are_fetched_ahead_give_the_same_model(monkeypatch):
    bars("src", 6)
    train(steps=10)
    threads, take = set(), Loader.take
    monkeypatch.setattr(dataset, "KEPT_BYTES", 0), monkeypatch.setattr(Loader, "keeps_gpu_waiting", True)
    monkeypatch.setattr(Loader, "take", lambda *given: threads.add(threading.current_thread()) or take(*given))
    train(steps=10, out="ahead.safetensors")
    assert same_weights("m.safetensors", "ahead.safetensors")
    assert [thread for thread in threads if thread.is_alive()] == [threading.current_thread()] != list(threads)


def test_16_bit_files_keep_their_range():
    for name in files(bars("eight")):
        save(f"src/{name}", load(f"eight/{name}")[..., 0].astype(np.uint16) * 16)
    train(steps=40)
    assert report("info", "m.safetensors")["preprocessing"]["input_range"] == [0, 4095]
    assert report("eval", "--ckpt", "m.safetensors", "--src", "src")["accuracy"] > 0.9


def test_bad_files_are_named_before_the_first_step():
    bars("src", 5)
    write("src/down/3.png", Path("src/down/3.png").read_bytes()[:300])
    assert "src/down/3.png" in train(status=1).stderr and not list(Path().glob("m.*"))
    train("--exclude", "down/3.png", steps=2)


@pytest.mark.parametrize(
    ("names", "said"),
    [
        (["a.png", "b.png"], "no labels"),
        (["x/a.png", "x/b.png"], "one class"),
        (["x/a.png", "y/a.png", "b.png"], "b.png lies outside"),
        (["train/a.png", "test/a.png"], "train split of src has no labels"),
    ],
)
def test_folders_that_are_not_labelled(names, said):
    for name in names:
        save(f"src/{name}")
    assert said in train(status=1).stderr


@pytest.mark.parametrize(
    ("more", "config", "said"),
    [
        ([], "learningrate = 1", "Did you mean learning_rate"),
        ([], "batch_size = -1", "batch_size"),
        ([], "batch_size 3", "not valid TOML"),
        ([], 'augmentations = ["swirl"]', "swirl"),
        (["--time", "5m"], "", "--steps and --time"),
        (["--arch", "hf-hub:someone/model"], "", "--arch"),
        (["--out", "m.onnx"], "", "--out"),
    ],
)
def test_wrong_usage(more, config, said):
    bars("src", 2)
    assert said in train(*more, config=config, status=2).stderr


def test_dry_run_prints_settings_and_writes_nothing():
    bars("src", 2)
    assert (
        json.loads(train("--dry-run", config="\ufeffLearning-Rate = 0.5\r\n").stdout)["settings"]["learning_rate"]
        == 0.5
    )
    assert not list(Path().glob("m.*"))


def test_rerun_extension_and_refusals():
    bars("src")
    first, before = train(), snapshot(".")
    again = train()
    assert "Nothing to do" in again.stderr and again.stdout == first.stdout
    assert {path: facts for path, facts in snapshot(".").items() if path.name != "c.toml"}.items() <= before.items()
    assert "--seed" in train("--seed", 1, status=1).stderr and "budget" in train(steps=10, status=1).stderr

    old = weights("m.safetensors")
    assert json.loads(train(steps=26).stdout)["steps"] == 26
    assert (weights("m.safetensors")["shape.weight"] - old["shape.weight"]).abs().max() > 2e-3  # a useful rate
    assert [json.loads(line)["step"] for line in Path("m.safetensors.run/log.jsonl").read_text().splitlines()][:1] == [
        20
    ]

    save("src/down/new.png")
    assert "--src" in train(steps=26, status=1).stderr
    train("--overwrite", steps=2)
    write("mine.safetensors", "mine")
    train(out="mine.safetensors", status=1)
    assert Path("mine.safetensors").read_text() == "mine"


@pytest.mark.parametrize(
    "command", [["train", "model"], ["adapt", "--tgt", "tgt"], ["adapt", "--tgt", "tgt", "--recipe", "adda"]]
)
def test_killed_run_ends_with_the_same_weights(command):
    bars("src"), bars("tgt", shifted=True)
    config = QUICK + "guard = false\n" + "[source]\nbatch_size = 16" * ("adapt" in command)
    arguments = [
        *command,
        "--src",
        "src",
        "--steps",
        "80",
        "--config",
        str(write("c.toml", config)),
        "--device",
        "cpu",
        "--out",
    ]
    cyca(*arguments, "whole.safetensors")
    saving_often = "import cyca.cli, cyca.engine.loop as loop; loop.SECONDS_BETWEEN_SAVES = 0; cyca.cli.main()"
    log = Path("cut.safetensors.run/log.jsonl")
    with subprocess.Popen([sys.executable, "-c", saving_often, *arguments, "cut.safetensors"]) as process:
        while process.poll() is None and not (log.exists() and log.read_text().count("\n") > 35):
            time.sleep(0.005)
        process.kill()
    earlier = log.read_text()
    assert not Path("cut.safetensors").exists()
    cyca(*arguments, "cut.safetensors")
    assert same_weights("whole.safetensors", "cut.safetensors")
    assert log.read_text().startswith(earlier) and log.read_text().count('"step": 25,') == 1


def test_version_1_run_and_classifier_still_open():
    shutil.copytree(ROOT / "tests/formats/run-v1", ".", dirs_exist_ok=True)
    assert report("eval", "--ckpt", "m.safetensors", "--src", "src")["classes"] == ["across", "down"]
    cyca("train", "model", "--src", "src", "--out", "m.safetensors", "--config", "c.toml", "--size", 16, "--steps", 3)
    assert [json.loads(line)["step"] for line in Path("m.safetensors.run/log.jsonl").read_text().splitlines()] == [2, 3]


def test_non_finite_loss_stops_the_run_by_name():
    bars("src")
    train("--arch", "lenet", steps=2)
    tensors = {name: tensor * 1e15 for name, tensor in weights("m.safetensors").items()}
    safetensors.torch.save_file(tensors, "huge.safetensors", safetensors.safe_open("m.safetensors", "pt").metadata())
    assert (
        "'task' stopped being finite at step 1"
        in train("--ckpt", "huge.safetensors", out="n.safetensors", status=1).stderr
    )
    assert not Path("n.safetensors").exists()


def test_time_budget_and_tensorboard():
    bars("src")
    summary = report(
        "train", "model", "--src", "src", "--out", "m.safetensors", "--time", "3s", "--recipe", "plain", "--tensorboard"
    )
    last = json.loads(Path("m.safetensors.run/log.jsonl").read_text().splitlines()[-1])
    assert last["step"] == summary["steps"] and files("m.safetensors.run/tensorboard")


@pytest.mark.parametrize("room", [2**32, 300_000], ids=["all cached", "a part at a time"])
def test_backbone_from_a_local_file_is_partly_frozen(monkeypatch, room):
    bars("src", 12, side=80)
    start = timm.create_model("resnet18").state_dict()
    safetensors.torch.save_file(start, "r.safetensors")
    monkeypatch.setattr(cached_loader, "CACHE_BYTES", room)
    monkeypatch.setattr(cached_loader, "STEPS_PER_FILLING", 2)
    train("--arch", "resnet18", "--weights", "r.safetensors", steps=4, config=QUICK + "trained_gmacs = 0.15")
    end = weights("m.safetensors")
    assert all(
        torch.equal(end[name], start[name]) == (not name.startswith(("layer4", "fc")))
        for name in start
        if "conv" in name or "mean" in name
    )


def test_failed_download_says_how_to_use_a_local_file(monkeypatch):
    def offline(name, pretrained, **options):
        raise OSError("no route")

    bars("src", 2, side=80)
    monkeypatch.setattr(timm, "create_model", offline)
    assert "--weights" in train(status=1).stderr
