"""A rerun leaves no outdated output, mixes no two checkpoints, and loses nothing."""

import errno
import fcntl
import json
import shutil
from pathlib import Path

import foreign
import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from helpers import ROOT, bars, cyca, files, photo, save, scenes, snapshot, write
from hypothesis import given, settings
from hypothesis import strategies as st

from cyca.io.journal import OutputFolder

pytestmark = pytest.mark.usefixtures("network")
PETS = ["cat/0.png", "cat/1.png", "dog/2.png", "dog/3.png"]
SEGMENTER = ROOT / "tests/formats/segmenter-v1.safetensors"


def translate(*more, src="src", **options):
    return cyca("translate", "--src", src, "--ckpt", "g.pth", "--out", "out", *more, **options)


def predict(*more, src="src", ckpt=SEGMENTER, **options):
    return cyca("predict", "--src", src, "--ckpt", ckpt, "--out", "out", *more, **options)


def augment(*more, src="src", **options):
    model, config = ROOT / "tests/formats/run-v1/m.safetensors", write("c.toml", 'augmentations = ["tone"]')
    return cyca("augment", "--src", src, "--ckpt", model, "--config", config, "--out", "out", *more, **options)


def draw(names=PETS, folder="src", seed=0):
    for index, name in enumerate(names):
        save(f"{folder}/{name}", photo(seed=seed + index))


def listed(names):
    return write("src/list.txt", "".join(f"{name} {name.partition('/')[0]}\n" for name in names))


def another_generator():
    torch.save(foreign.resnet(seed=1).state_dict(), "g.pth")


def forget_sources():
    """The journal as version 0.3 wrote it."""
    for journal in Path("out/.cyca").glob("outputs-*"):
        journal.write_text("".join(line for line in journal.read_text().splitlines(True) if line.startswith("{")))


@pytest.mark.parametrize("part", [("--include", "cat"), ("--exclude", "cat"), ("--files-from", "-")])
@pytest.mark.parametrize("more", [(), ("--format", "jpg")])
def test_a_partial_rerun_keeps_the_whole_list(part, more):
    draw()
    translate(*more, src=listed(PETS))
    before = snapshot("out")
    translate(*more, *part, src="src/list.txt", stdin="src/cat/1.png")
    assert snapshot("out") == before


def test_a_partial_rerun_on_an_old_journal_keeps_the_whole_list():
    draw()
    translate("--format", "jpg", src=listed(PETS))
    forget_sources()
    before = snapshot("out")
    translate("--format", "jpg", "--include", "cat", src="src/list.txt")
    assert snapshot("out") == before


def test_parts_add_up_to_the_whole_list_with_its_current_labels():
    draw()
    translate("--include", "dog", src=listed(PETS))
    text = "cat/0.png cat\ncat/1.png cat\ndog/2.png wolf\n"
    translate("--include", "cat", src=write("src/list.txt", text))
    assert Path("out/list.txt").read_text() == text and files("out") == [*PETS, "list.txt"]


def test_a_metadata_file_names_the_outputs_of_all_parts():
    draw(["a.png", "b.png"])
    write("src/metadata.csv", "file_name,label\na.png,cat\nb.png,dog\n")
    for part in "b.png", "a.png":
        translate("--include", part, "--format", "jpg")
    assert Path("out/metadata.csv").read_text() == "file_name,label\na.jpg,cat\nb.jpg,dog\n"
    translate("--include", "a.png", "--format", "bmp", "--overwrite")
    assert Path("out/metadata.csv").read_text() == "file_name,label\na.bmp,cat\nb.jpg,dog\n"


def test_a_deleted_annotation_leaves_its_image():
    draw(["cat/0.png", "dog/0.png"])
    write("src/cat/0.xml", "<cat/>"), write("src/dog/0.xml", "<dog/>")
    translate()
    for name in "cat/0.xml", "dog/0.xml", "dog/0.png":
        Path("src", name).unlink()
    translate()
    assert files("out") == ["cat/0.png", "dog/0.png", "dog/0.xml"]


def test_augments_list_keeps_every_copy_and_a_changed_label_is_redone():
    names = files(bars("src", 4))
    augment("--copies", 2, src=listed(names))
    before = Path("out/list.txt").read_text()
    augment("--copies", 1, "--include", "down", src="src/list.txt")
    assert Path("out/list.txt").read_text() == before
    write("src/list.txt", Path("src/list.txt").read_text().replace("down/0.png down", "down/0.png across"))
    assert "2 images written" in augment("--copies", 2, src="src/list.txt").stderr
    manifest = map(json.loads, Path("out/.cyca/manifest.jsonl").read_text().splitlines())
    assert {one["label"] for one in manifest if one["src"] == "src/down/0.png"} == {"across"}
    assert "down/aug2_0.png across" in Path("out/list.txt").read_text()


@pytest.mark.parametrize("run", [translate, predict])
@pytest.mark.parametrize("old_journal", [False, True])
def test_an_image_moved_to_another_class_leaves_its_old_one(run, old_journal):
    draw()
    run()
    if old_journal:
        forget_sources()
        assert "Nothing to do" in run().stderr
    Path("src/cat/0.png").rename("src/dog/0.png")
    assert "out/cat/0.png" in run().stderr
    assert [name for name in files("out") if name != "classes.txt"] == files("src")


def test_all_copies_of_a_moved_image_go():
    bars("src", 4)
    augment("--copies", 2, "--originals")
    Path("src/down/0.png").rename("src/across/9.png")
    augment("--copies", 1)
    assert not list(Path("out/down").glob("*0.png")) and "across/aug1_9.png" in files("out")
    assert {"down/aug2_1.png", "down/1.png"} <= set(files("out"))


def test_a_renamed_class_leaves_no_folder_even_after_the_source_has_moved():
    draw()
    translate()
    Path("src").rename("pets")
    Path("pets/cat").rename("pets/lynx")
    translate(src="pets")
    assert files("out") == files("pets") and not Path("out/cat").exists()


@pytest.mark.parametrize("more", [(), ("--overwrite",)])
def test_what_cannot_be_made_again_is_kept(more):
    draw()
    translate()
    write("out/cat/1.png", "retouched"), write("out/cat/mine.png", "mine")
    Path("src/cat/1.png").rename("src/dog/1.png")
    Path("src/cat/0.png").unlink()
    assert "sources are gone: out/cat/0.png." in translate(*more).stderr
    assert files("out") == sorted([*PETS, "cat/mine.png", "dog/1.png"])


def test_an_old_output_stays_until_its_successor_is_made():
    draw()
    translate()
    Path("src/cat/0.png").rename("src/dog/0.png")
    translate("--include", "cat")
    write("out/dog/0.png", "in the way")
    translate(status=1)
    assert "cat/0.png" in files("out")


def test_masks_follow_their_images():
    scenes("src", 6)
    translate()
    Path("src/masks/0.png").unlink()
    for folder in "images", "masks":
        Path(f"src/{folder}/1.png").rename(f"src/{folder}/9.png")
        Path(f"src/{folder}/2.png").unlink()
    save("src/masks/3.png", np.zeros((32, 48), np.uint8))
    translate()
    assert files("out") == sorted([*files("src"), "images/2.png", "masks/2.png"])
    assert Path("out/masks/3.png").read_bytes() == Path("src/masks/3.png").read_bytes()


def test_two_sources_share_a_folder_but_no_name():
    draw(["a.png", "b.png"], "monday"), draw(["c.png"], "tuesday"), draw(["b.png"], "friday", seed=7)
    translate(src="monday")
    before = Path("out/b.png").read_bytes()
    assert "out/b.png was made from a file of another --src" in translate(src="friday", status=1).stderr
    shutil.rmtree("monday")
    assert "Warning" not in translate("--overwrite", src="tuesday").stderr
    assert files("out") == ["a.png", "b.png", "c.png"] and Path("out/b.png").read_bytes() == before


def test_shards_of_two_generators_do_not_mix():
    draw()
    translate("--shard", "0/2")
    before = snapshot("out")
    another_generator()
    assert "--overwrite" in translate("--shard", "1/2", status=1).stderr and snapshot("out") == before
    for shard in "1/2", "0/2":
        translate("--shard", shard, "--overwrite")
    assert "Nothing to do" in translate().stderr


def test_a_live_shard_of_another_generator_keeps_this_one_out():
    draw()
    with OutputFolder(Path("out"), ()).writing(["cat/0.png"], "another generator"):
        assert "another checkpoint" in translate("--shard", "1/2", status=1).stderr
    assert not files("out")


def test_overwriting_a_part_keeps_and_names_the_rest():
    draw()
    translate()
    another_generator()
    assert "out/dog/2.png" in translate("--include", "cat", "--format", "bmp", "--overwrite").stderr
    assert files("out") == ["cat/0.bmp", "cat/1.bmp", "dog/2.png", "dog/3.png"]


def test_a_second_segmenter_does_not_rewrite_the_class_list():
    with safetensors.safe_open(SEGMENTER, "pt") as file:
        ((key, card),) = ((key, json.loads(text)) for key, text in file.metadata().items())
    card["classes"] = [f"other {name}" for name in card["classes"]]
    safetensors.torch.save_file(safetensors.torch.load_file(SEGMENTER), "b.safetensors", {key: json.dumps(card)})
    draw(["a.png"], "monday"), draw(["b.png"], "tuesday")
    predict("--overlay", src="monday")
    before = snapshot("out")
    for more in (), ("--overwrite",):
        assert "--out" in predict(*more, src="tuesday", ckpt="b.safetensors", status=1).stderr
        assert snapshot("out") == before
    predict("--overwrite", src="monday", ckpt="b.safetensors")
    assert files("out") == ["a.png", "classes.txt"] and "other" in Path("out/classes.txt").read_text()


@settings(max_examples=10)
@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from("abc"), st.integers(1, 2)), min_size=1, max_size=4))
def test_after_any_moves_the_output_mirrors_the_source(moves):
    for folder in "src", "out":
        shutil.rmtree(folder, ignore_errors=True)
    draw()
    translate()
    for index, folder, shards in moves:
        Path("src", folder).mkdir(exist_ok=True)
        next(Path("src").glob(f"*/{index}.png")).rename(f"src/{folder}/{index}.png")
        for shard in range(shards):
            translate("--shard", f"{shard}/{shards}")
        assert files("out") == files("src")


def test_a_mount_without_locks_is_named(monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    draw()
    monkeypatch.setattr(fcntl, "flock", refuse)
    assert "the file system at /" in translate(status=1).stderr and not files("out")
