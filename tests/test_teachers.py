"""`adapt` with teachers, with no source, from a black box, from names and with a few labels. And the estimate."""

import csv
import shutil
from pathlib import Path

import fake_teachers
import pytest
import timm
import torch
from helpers import bars, cyca, records, report, same_weights, snapshot, weights, write
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from cyca.config.profiles import PROFILES, Profile
from cyca.data.labels import read_classes
from cyca.methods.distillation import teach_head
from cyca.models.checkpoints.format import load_own_model
from cyca.selection.estimate import Reference
from cyca.selection.evidence import Decision
from cyca.stages.estimate import beyond_noise
from cyca.teachers import consensus as agreeing
from cyca.teachers.foundation import Foundation
from cyca.teachers.objections import upheld

CLASSES, FETCH = ("across", "dot", "down"), Foundation._fetched
QUICK = 'batch_size = 16\naugmentations = ["tone"]\n'
STUDENT = "--arch", "compact", "--steps", 40


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A backbone with random weights, under a head that knows clean bars and errs on shifted ones."""
    folder = tmp_path_factory.mktemp("bars")
    bars(folder / "src", 12, CLASSES, 72), bars(folder / "tgt", 20, CLASSES, 72, shifted=True, seed=1)
    bars(folder / "tgt", 12, CLASSES, 72, seed=2)  # in place of the first ones
    torch.manual_seed(0), torch.save(timm.create_model("test_resnet").state_dict(), folder / "r.pth")
    config = write(folder / "head.toml", "trained_gmacs = 0\naugmentations = []\nlearning_rate = 1e-6")
    command = "train", "model", "--src", folder / "src", "--arch", "test_resnet", "--weights", folder / "r.pth"
    cyca(*command, "--size", 72, "--steps", 1, "--config", config, "--out", folder / "m.safetensors")
    return folder


@pytest.fixture(autouse=True)
def teachers(made, in_empty_folder, monkeypatch):
    shutil.copytree(made, ".", dirs_exist_ok=True), write("quick.toml", QUICK), write("head.toml", "trained_gmacs = 0")
    fake_teachers.install(lambda *what: monkeypatch.setitem(vars(what[0]), *what[1:]))


def adapt(*options, config="head.toml", out="a.safetensors", tgt="tgt"):
    return report("adapt", "--tgt", tgt, "--out", out, "--config", config, *options)


def accuracy(ckpt, src="tgt"):
    return report("eval", "--ckpt", ckpt, "--src", src)["accuracy"]


@pytest.mark.parametrize("source", [("--src", "src"), ()], ids=["with a source", "the model alone"])
def test_teachers_mend_the_users_own_network_and_say_how_good_it_is(source):
    summary, before = adapt("--ckpt", "m.safetensors", *source), accuracy("m.safetensors")
    assert before < 0.8 and (after := accuracy("a.safetensors")) > 0.95 and summary["chosen"] == "adapted"
    old, new = weights("m.safetensors"), weights("a.safetensors")
    assert [name for name in old if not old[name].equal(new[name])] == ["fc.bias", "fc.weight"]
    assert summary["teachers"]["names"] == 1 and ("source_accuracy_after" in summary) == bool(source)
    assert summary["estimated_accuracy_before"] == pytest.approx(before, abs=0.05)
    further = accuracy("a.safetensors", bars("further", 12, CLASSES, 72, seed=4))
    assert summary["estimated_accuracy_unseen"] <= summary["estimated_accuracy"] and further > 0.8
    assert summary["estimate_low"] <= after <= summary["estimate_high"]
    confidences = [
        one["confidence"] for one in records(cyca("predict", "--ckpt", "a.safetensors", "--src", "tgt", "--json"))
    ]
    assert sum(confidences) / 60 == pytest.approx(summary["estimated_accuracy"], abs=0.02)


@pytest.mark.parametrize("enough", [0, 1.1], ids=["the head learns the lesson", "it falls short"])
def test_a_heavy_models_last_stage_is_trained_only_if_its_head_falls_short(enough, monkeypatch):
    monkeypatch.setitem(PROFILES, "cpu", Profile(head_only_gmacs=0))
    monkeypatch.setattr("cyca.models.classifier.AFTER_STEM_MACS", 3e6)
    monkeypatch.setattr("cyca.stages.teach.LEAST_THAWED", 1)
    monkeypatch.setattr("cyca.stages.teach.ENOUGH_AGREEMENT", enough)
    monkeypatch.setattr("cyca.stages.model_run.ModelContext.default_steps", lambda *_: 10)
    summary = adapt("--ckpt", "m.safetensors", config="quick.toml")
    old, new = weights("m.safetensors"), weights("a.safetensors")
    moved = {name.split(".")[0] for name in old if not old[name].equal(new[name])}
    assert ("layer4" in moved) == bool(enough) == ("distil" in summary["stages"]) and "conv1" not in moved
    assert accuracy("a.safetensors") > 0.9 and summary["estimated_accuracy_before"] < 0.85
    assert summary["estimated_accuracy_unseen"] <= summary["estimated_accuracy"]


def test_eval_estimates_without_reading_labels():
    estimate = report("eval", "--ckpt", "m.safetensors", "--tgt", "tgt")
    assert estimate["estimate_low"] < (truth := accuracy("m.safetensors")) < estimate["estimate_high"]
    assert estimate["estimated_accuracy"] == pytest.approx(truth, abs=0.05)
    Path("tgt/across").rename("tgt/x"), Path("tgt/down").rename("tgt/across")
    assert report("eval", "--ckpt", "m.safetensors", "--tgt", "tgt") == estimate
    assert "--src" in cyca("eval", "--ckpt", "m.safetensors", status=2).stderr


def test_names_alone_teach_a_new_model_and_descriptions_stand_in_for_them():
    write("classes.txt", "0: lying bar\n1: dot or a square\n2: standing bar")
    summary = adapt("--classes", "classes.txt", *STUDENT, config="quick.toml")
    for number, name in enumerate(CLASSES):
        Path("tgt", name).rename(f"tgt/{number}")
    assert accuracy("a.safetensors") > 0.9 and "estimated_accuracy_before" not in summary


def test_a_black_box_teaches_a_student_that_does_better():
    cyca("export", "--ckpt", "m.safetensors", "--out", "m.onnx")
    summary = adapt("--ckpt", "m.onnx", *STUDENT, config="quick.toml")
    assert summary["network"] == "compact" and accuracy("a.safetensors") > 0.9 > summary["estimated_accuracy_before"]
    estimate = report("eval", "--ckpt", "m.onnx", "--tgt", "tgt")["estimated_accuracy"]
    assert estimate == pytest.approx(accuracy("m.safetensors"), abs=0.05)


def test_a_student_that_is_worse_than_its_tutor_is_not_written(monkeypatch):
    command = "adapt", "--ckpt", "m.safetensors", "--tgt", "src", "--out", "a.safetensors", "--arch", "lenet"
    config = write("c.toml", f"{QUICK}learning_rate = 1e-9")
    monkeypatch.setattr("cyca.stages.teach.teach_head", lambda *_: None)
    assert "worse than --ckpt" in cyca(*command, "--steps", 3, "--config", config, status=1).stderr
    assert not Path("a.safetensors").exists()


@pytest.mark.parametrize("texts", [("down", "across", "dot"), ("part 7", "part 8", "part 9")])
@pytest.mark.parametrize("source", [("--src", "src"), ()], ids=["with a source", "the model alone"])
def test_misleading_and_meaningless_names_get_no_say(texts, source):
    classes = ",".join(f"{name}: {text}" for name, text in zip(CLASSES, texts, strict=True))
    summary = adapt("--ckpt", "m.safetensors", "--classes", classes, *source)
    assert summary["teachers"]["names"] == 0
    assert accuracy("a.safetensors") >= accuracy("m.safetensors"), summary


def test_offline_the_run_goes_on_and_says_so(monkeypatch):
    monkeypatch.delitem(vars(fake_teachers.FOUNDATIONS), "load")
    result = cyca(
        "adapt", "--ckpt", "m.safetensors", "--tgt", "tgt", "--out", "a.safetensors", "--config", "head.toml", "--json"
    )
    assert "without the teacher clip" in result.stderr and records(result)[0]["teachers_missing"] == ["dinov2", "clip"]
    assert records(result)[0]["estimate_high"] - records(result)[0]["estimate_low"] > 0.3  # it cannot know
    command = "adapt", "--classes", "across,down", "--tgt", "tgt", "--out", "b.safetensors", *STUDENT
    assert "needs the teachers" in cyca(*command, status=1).stderr


def test_the_list_to_label_is_taken_once_filled_in_and_is_never_overwritten():
    bars("tgt", 20, CLASSES, 72, seed=3)
    checkpoint = load_own_model(Path("m.safetensors"))
    checkpoint.network.head.bias.data[1] -= 100  # it overlooks a class
    options = "--ckpt", write("blind.safetensors", checkpoint.to_bytes())
    write("none.toml", "trained_gmacs = 0\nteachers = []")
    file = Path(adapt(*options, config="none.toml")["to_label"])
    paths = [row["path"] for row in csv.DictReader(file.read_text("utf-8-sig").splitlines())]
    assert len(set(paths)) == 50 and (unaided := accuracy("a.safetensors")) < 0.9
    command = "adapt", *options, "--tgt", "tgt", "--tgt-labels", file, "--out", "b.safetensors"
    assert "has no labels" in cyca(*command, status=1).stderr
    labels = [Path(path).parent.name.upper() * (row < 15) for row, path in enumerate(paths)]
    write(file, "path;label\n" + "".join(f"{path};{label}\n" for path, label in zip(paths, labels, strict=True)))
    filled = snapshot(file.parent)[file]
    summary = adapt(*options, "--tgt-labels", file, "--overwrite", config="none.toml")
    assert summary["labelled_target_images"] == 15 and summary["target_images"] == 60
    assert accuracy("a.safetensors") > unaided + 0.1 and snapshot(file.parent)[file] == filled
    assert not any(path in Path(summary["to_label"]).read_text() for path in paths[:15])


@pytest.mark.parametrize("recipe", ["default", "shot"])
def test_a_small_network_adapts_without_its_source_or_the_targets_labels(recipe):
    bars("small", 12), bars("dim", 12, shifted=True, seed=1)
    cyca("train", "model", "--src", "small", "--out", "s.safetensors", "--steps", 20, "--config", "quick.toml")
    options = "--ckpt", "s.safetensors", "--recipe", recipe, "--steps", 10, "--device", "cpu"
    config = write("c.toml", f"{QUICK}guard = false")
    summary = adapt(*options, tgt="dim", config=config)
    assert accuracy("a.safetensors", "dim") == 1 and not same_weights("s.safetensors", "a.safetensors")
    assert "source_images" not in summary and "Features" not in Path(summary["report"]).read_text()
    Path("dim/across").rename("dim/x"), adapt(*options, tgt="dim", config=config, out="b.safetensors")
    assert same_weights("a.safetensors", "b.safetensors")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "--src"),
        ("--classes cat", "two classes"),
        ("--classes missing.txt", "missing.txt is missing"),
        ("--ckpt m.safetensors --classes cat,dog", "no class 'cat'"),
        ("--ckpt m.safetensors --recipe adda", "needs --src"),
    ],
)
def test_what_is_lacking_is_named(options, message):
    command = f"adapt --tgt tgt --out a.safetensors --dry-run {options}"
    assert message in cyca(*command.split(), *STUDENT[:2] * options.endswith("cat"), status=2).stderr


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.txt", "cat: a pet, small\n\ndog\n"),
        ("c.txt", "\ufeffcat\ta pet, small\r\ndog:\r\n"),
        ("c.CSV", 'Classes\nName,Description\ncat,"a pet, small"\n,\ndog,\n'),
        ("c.csv", "cat;a pet, small\ndog;\n"),
        ("c.csv", 'Description,Remarks,Class\n"a\xa0pet,\nsmall",checked,cat\n,,dog\n'),
    ],
)
def test_a_file_of_classes_as_people_save_it(name, text):
    assert read_classes(write(name, text)) == [("cat", "a pet, small"), ("dog", "")]


@pytest.mark.parametrize(("lead", "passes"), [(0.001, False), (0.02, True)])
def test_with_no_source_a_lead_of_a_few_images_is_no_evidence(lead, passes):
    assert beyond_noise(Decision(True, "", {"lead_by_source": lead}, {}, torch.arange(0))).improved == passes


def clusters(random, labels, noise):
    return F.one_hot(labels, 16) + noise * torch.randn(len(labels), 16, generator=random)


@settings(max_examples=8)
@given(
    st.integers(0, 1000),
    st.lists(st.sampled_from([0, 6, 20, 80]), min_size=3, max_size=5).filter(lambda c: sum(c) > 30),
)
def test_the_consensus_keeps_a_sound_model_and_ignores_a_blind_teacher(seed, counts):
    random, truth = (
        torch.Generator().manual_seed(seed),
        torch.arange(len(counts)).repeat_interleave(torch.tensor(counts)),
    )
    features = {"sees": clusters(random, truth, 0.15), "blind": torch.randn(len(truth), 16, generator=random)}
    logits, given = 5 * clusters(random, truth, 0.3)[:, : len(counts)], truth.where(torch.arange(len(truth)) < 2, -1)
    result = agreeing.consensus(agreeing.Testimony(len(counts), truth[:0], given, features, None, logits))
    assert (result.labels == truth).sum() >= (logits.argmax(1) == truth).sum() and result.labels[:2].equal(truth[:2])
    assert result.weights["blind"] == 0 or counts.count(0) > len(counts) - 2


def test_a_wrong_name_does_not_take_a_class_from_a_model_that_knows_it():
    random, truth = torch.Generator().manual_seed(0), torch.arange(120) % 3
    named = truth.where(truth < 2, 3)  # the last two names are swapped, and the target lacks the last class
    cosines, logits = 0.1 * clusters(random, named, 0.1)[:, :4], 5 * clusters(random, truth, 0.03)[:, :4]
    logits[:, 3] += 0.7 * logits[:, 2]  # the two look alike, so the name seems to fit
    said = agreeing.Testimony(4, truth[:0], truth * 0 - 1, {"sees": clusters(random, truth, 0.1)}, cosines, logits)
    assert agreeing.consensus(said).labels.equal(truth)


def test_predictions_stand_against_doubtful_changes_alone():
    random, groups = torch.Generator().manual_seed(0), torch.arange(90) // 30
    features, mostly = clusters(random, groups, 0.1), torch.arange(90) % 6 > 0

    def standing(predictions, labels, checked=False):
        return int(upheld(predictions, labels, mostly, features, 4, checked).sum())

    assert standing(groups.where(torch.arange(90) % 10 > 0, 3), groups) == 0  # stray errors are mended
    assert standing(groups.clamp(max=1), groups) == 0  # two classes that the model merges are parted
    assert standing(groups, groups.where(torch.arange(90) >= 15, 3)) == 15  # one class is not cut in two
    assert standing(groups, groups + (groups == 2)) == 30  # nor renamed,
    assert standing(groups, groups + (groups == 2), checked=True) == 0  # unless true labels have tested the names


@given(st.integers(0, 1000), st.integers(2, 60), st.booleans())
def test_an_estimate_lies_in_its_interval_and_rises_with_agreement(seed, images, is_independent):
    random = torch.Generator().manual_seed(seed)
    labels, witness, other = torch.randint(3, (3, images), generator=random)
    reference = Reference(
        F.one_hot(labels, 3).float(), clusters(random, labels, 0.5), [labels, witness], is_independent
    )
    estimates = reference.estimate(other), reference.estimate(labels)
    assert all(0 <= one.low <= one.score <= one.high <= 1 for one in estimates)
    assert estimates[0].score <= estimates[1].score


@pytest.mark.parametrize("bias", [True, False])
def test_a_taught_head_keeps_the_classes_that_the_target_lacks(bias):
    random, head = torch.Generator().manual_seed(0), torch.nn.Linear(16, 4, bias)
    head.load_state_dict({"weight": 6 * torch.eye(4, 16)} | ({"bias": torch.zeros(4)} if bias else {}))
    truth = torch.arange(80) % 2
    taught = clusters(random, truth + 8, 0.1), truth
    teach_head(head, taught, taught)
    assert head(taught[0]).argmax(1).equal(truth) and head(torch.eye(4, 16)).argmax(1).tolist()[2:] == [2, 3]


@pytest.mark.slow
def test_the_real_teachers_load_and_clip_reads(monkeypatch):
    monkeypatch.delitem(vars(fake_teachers.FOUNDATIONS), "load"), monkeypatch.setattr(Foundation, "_fetched", FETCH)
    clip = fake_teachers.FOUNDATIONS.load("clip")(torch.device("cpu"))
    alone, beside_longer = clip.text_features(["cat"]), clip.text_features(["cat", "a very long name for a dog"])
    torch.testing.assert_close(alone[0], beside_longer[0], atol=1e-5, rtol=0)
    Path("tgt/dot").rename("dot")
    summary = adapt("--classes", "across: a horizontal stripe,down: a vertical stripe")
    assert set(summary["teachers"]) == {"dinov2", "clip", "names"} and accuracy("a.safetensors") > 0.9
