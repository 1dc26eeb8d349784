"""What a budget is spent on, and what counts as a result. The clock is one that only work moves."""

import json
import shutil
import time
from pathlib import Path

import pytest
import torch
from helpers import bars, cyca, files, load, photo, report, same_weights, save, scenes, write
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import cyca as api
from cyca.data.dataset import Dataset
from cyca.data.labels import original_of
from cyca.data.layout import Sample
from cyca.stages import label_target
from cyca.stages.prepare import hold_out
from cyca.translation import monitor

QUICK = 'batch_size = 8\naugmentations = ["shift"]\n'
ADAPT = "adapt", "--src", "src", "--tgt", "tgt", "--out", "m.safetensors"
TRAIN = "train", "model", "--src", "src", "--out", "m.safetensors"


@pytest.fixture
def clock(monkeypatch):
    """Each image takes `cost` seconds through each convolution."""
    clock = type("Clock", (), {"now": 0.0, "cost": 0.002})()
    forward = nn.Conv2d.forward

    def counted(layer, x):
        clock.now += clock.cost * len(x)
        return forward(layer, x)

    def read():
        clock.now += 1e-6
        return clock.now

    monkeypatch.setattr(nn.Conv2d, "forward", counted)
    monkeypatch.setattr(time, "monotonic", read), monkeypatch.setattr(time, "perf_counter", read)
    return clock


def trained_seconds(folder="m.safetensors.run"):
    lines = map(json.loads, Path(folder, "log.jsonl").read_text().splitlines())
    return sum({line["stage"]: line["seconds"] for line in lines}.values())


@pytest.mark.parametrize(
    ("command", "draw", "config"),
    [
        (TRAIN, bars, "batch_size = 32"),
        (TRAIN, bars, 'batch_size = 32\nrecipe = "mada"'),
        (ADAPT, bars, "batch_size = 16\n[source]\nbatch_size = 16"),
        (ADAPT, scenes, "guard = false\ntrained_gmacs = 0\nbatch_size = 16\n[source]\nbatch_size = 16"),
    ],
    ids=["checked augmentations", "made domains", "adapting", "cached features"],
)
@pytest.mark.slow
def test_time_covers_the_whole_command_and_training_gets_most(clock, command, draw, config):
    draw("src", 150), draw("tgt", 60, shifted=True)
    cyca(*command, "--time", "20s", "--config", write("c.toml", config))
    assert 17 < clock.now < 22 and trained_seconds() > clock.now / 2


@pytest.mark.parametrize("command", [TRAIN, ADAPT], ids=["train", "adapt"])
def test_a_model_that_has_not_learnt_its_source_is_a_failure_and_more_time_goes_on(clock, command):
    for index in range(300):  # each picture is in every class
        save(f"src/{index % 3}/{index}.png", photo(16, 16, seed=index // 3))
    bars("tgt", 3)
    config = write("c.toml", "batch_size = 8\naugmentations = []\n" + "[source]\nbatch_size = 8" * (command is ADAPT))
    said = cyca(*command, "--time", "2s", "--config", config, status=1).stderr
    assert "has not learnt --src" in said and "more --time" in said and not Path("m.safetensors").exists()
    before = trained_seconds()
    cyca(*command, "--time", "4s", "--config", config, status=1)
    assert trained_seconds() > before


def test_a_trial_of_a_few_steps_says_that_nothing_was_learnt():
    for index in range(60):
        save(f"src/{index % 3}/{index}.png", photo(16, 16, seed=index))
    result = cyca(*TRAIN, "--steps", 1, "--recipe", "plain", "--arch", "lenet", "--json")
    assert json.loads(result.stdout)["learnt"] is False and "has not learnt" in result.stderr


@pytest.fixture
def model():
    bars("src")
    cyca(*TRAIN[:-1], "first.safetensors", "--steps", 40, "--config", write("c.toml", QUICK))
    shutil.rmtree("src")
    return "first.safetensors"


def test_fine_tuning_that_does_harm_is_undone(model):
    bars("src", 5, seed=1), bars("test", seed=2)
    scores = []
    for guard in "true", "false":
        config = write("c.toml", f"{QUICK}learning_rate = 30\nguard = {guard}")
        summary = report(*TRAIN, "--ckpt", model, "--steps", 3, "--config", config, "--overwrite")
        scores.append(report("eval", "--ckpt", "m.safetensors", "--src", "test")["accuracy"])
        assert ("change_kept" in summary) == (guard == "true")
    assert scores[0] >= report("eval", "--ckpt", model, "--src", "test")["accuracy"] > scores[1] + 0.2


def test_fine_tuning_that_helps_is_kept(model):
    for folder, count in ("src", 5), ("test", 20):
        bars("bars", count, seed=count)
        for name in files("bars"):
            save(f"{folder}/{name}", 255 - load(f"bars/{name}").swapaxes(0, 1))
    summary = report(*TRAIN, "--ckpt", model, "--config", write("c.toml", QUICK))
    before, after = (report("eval", "--ckpt", one, "--src", "test")["accuracy"] for one in (model, "m.safetensors"))
    assert summary["change_kept"] > 0 and after > before + 0.3


@given(st.integers(20, 90), st.integers(0, 3), st.booleans(), st.booleans())
def test_an_image_and_its_copies_are_never_on_both_sides_of_the_held_out_split(count, copies, originals, fine_tunes):
    marks = [f"aug{copy + 1}_" for copy in range(copies)] + [""] * (originals or not copies)
    items = [Sample("", f"a/{mark}{index}.png") for mark in marks for index in range(count)]
    images = Dataset.holding(torch.zeros(len(items), 1, 1, 1), torch.zeros(len(items), dtype=torch.int64))
    images.samples = items
    kept, held = ([part.sample_at(n) for n in range(len(part))] for part in hold_out(images, 0, 1000, fine_tunes))
    assert held and not set(map(original_of, kept)) & set(map(original_of, held))
    assert len(kept) + len(marks) * len(held) == len(items)


@pytest.mark.parametrize(
    ("command", "config", "unused"),
    [
        (TRAIN, "[translator]\ncycle = 1", ["translator.cycle"]),
        (ADAPT, 'recipe = "adda"\ntied_layers = 2\nsmoothing = 0.1\nbalance = 1', ["smoothing", "tied_layers"]),
        (("train", "translator", *ADAPT[1:5], "--out", "g"), "guard = false", ["guard"]),
    ],
)
def test_a_setting_that_nothing_reads_is_named(command, config, unused):
    bars("src", 2), bars("tgt", 2)
    result = cyca(*command, "--config", write("c.toml", config), "--dry-run", "--json")
    assert json.loads(result.stdout)["unused_settings"] == unused and unused[0] in result.stderr


@pytest.mark.parametrize(
    ("recipe", "setting"),
    [("default", "balance = 0"), ("dann", "smoothing = 0.3"), ("adda", "balance = 1"), ("adda", "average_decay = 0.9")],
)
def test_shared_settings_reach_every_method(model, recipe, setting):
    bars("src", 3), bars("src", 12, ["down"]), bars("tgt", 4, shifted=True)
    for out, more in ("a", ""), ("b", setting):
        config = write("c.toml", f"{QUICK}guard = false\n{more}")
        cyca(*ADAPT[:-1], f"{out}.safetensors", "--ckpt", model, "--recipe", recipe, "--steps", 4, "--config", config)
    assert not same_weights("a.safetensors", "b.safetensors")


@pytest.mark.parametrize("table", ["translator", "source"])
@pytest.mark.parametrize("command", [ADAPT, ("train", "translator", *ADAPT[1:5], "--out", "g")], ids=["adapt", "gan"])
def test_a_misspelt_setting_of_a_later_stage_is_refused_at_once(command, table):
    bars("src", 2), bars("tgt", 2)
    config = write("c.toml", f"[{table}]\nlerning_rate = 0.001")
    assert "lerning_rate" in cyca(*command, "--recipe", "cycada", "--config", config, "--dry-run", status=2).stderr


def test_the_translator_refuses_options_that_it_has_no_use_for():
    with pytest.raises(api.UsageError, match="ckpt"):
        api.train_translator(bars("src", 2), bars("tgt", 2), "g", ckpt="m.pth")


def test_a_stage_that_fails_is_in_the_summary_and_inherits_the_commands_settings(monkeypatch):
    bars("src", 4), bars("tgt", 4, shifted=True)
    monkeypatch.setattr(monitor, "translated", lambda generator, x: x * 0)
    config = f"{QUICK}mixed_precision = false\n[source]\nbatch_size = 4\n[translator]\nbatch_size = 2"
    summary = report(*ADAPT, "--recipe", "cycada", "--steps", 8, "--config", write("c.toml", config))
    assert summary["stages"] == {"source": "done", "translator": "failed: the generator is collapsed.", "adapt": "done"}
    assert "translator stage failed" in summary["reason"]
    assert '"mixed_precision": false' in Path("m.safetensors.run/generators.run/run.json").read_text()


def test_a_lost_rank_is_no_failed_stage(monkeypatch):
    def lose(*arguments, **options):
        raise api.errors.LostRank("gone")

    scenes("src", 3), scenes("tgt", 3)
    monkeypatch.setattr(label_target.TrainTutor, "applies", lambda *_: True)
    monkeypatch.setattr(label_target, "run_model_recipe", lose)
    with pytest.raises(api.errors.LostRank):
        api.adapt("src", "tgt", "m.safetensors", steps=3, config={"augmentations": []})


def test_a_failed_generator_does_not_leave_the_overwritten_runs_in_its_place(monkeypatch):
    scenes("src", 3), scenes("tgt", 3, shifted=True)
    config = write("c.toml", 'arch = "light"\nbatch_size = 2\nregions = 0')
    command = "train", "translator", "--src", "src/images", "--tgt", "tgt", "--out", "g", "--config", config
    monkeypatch.setattr(monitor, "translated", lambda generator, x: x * 0.8)
    cyca(*command, "--steps", 2)
    first = Path("g/g_st.safetensors").read_bytes()
    monkeypatch.setattr(monitor, "translated", lambda generator, x: x * 0)
    cyca(*command, "--steps", 2, "--seed", 1, "--overwrite", status=1)
    assert not files("g") and Path("g.run/previous-g_st.safetensors").read_bytes() == first


def test_a_run_inside_the_target_does_not_read_its_own_sheets(monkeypatch):
    scenes("src", 3), scenes("tgt", 3, shifted=True)
    monkeypatch.setattr(monitor, "translated", lambda generator, x: x * 0.8)
    config = write("c.toml", 'arch = "light"\nbatch_size = 2\nregions = 0')
    command = "train", "translator", "--src", "src/images", "--tgt", "tgt/images", "--out", "tgt/images/g"
    assert [report(*command, "--config", config, "--steps", steps)["target_images"] for steps in (2, 4)] == [3, 3]
