"""Layouts, pipes, and what a rerun may and may not do."""

import io
import os
import shutil
import signal
from pathlib import Path

import foreign
import numpy as np
import pytest
import torch
from helpers import cyca, distance, files, load, photo, records, save, snapshot, spawn, write
from PIL import Image

import cyca as api

pytestmark = pytest.mark.usefixtures("network")
RUN = "translate", "--src", "src", "--ckpt", "g.pth"


def translate(*more, **options):
    return cyca(*RUN, "--out", "out", *more, **options)


def fill(count, size=(24, 32)):
    for index in range(count):
        save(f"src/{index:03}.png", photo(*size, seed=index))


def mask(height=24, width=32):
    image = Image.fromarray(np.resize(np.repeat(np.uint8([0, 7, 255]), 8), (height, width)), "P")
    image.putpalette(list(range(256)) * 3)
    return image


def test_one_output_per_input_beside_the_source():
    names = sorted([*(f"{index}.jpg" for index in range(1, 119)), "a/x.png", "b/x.png"])
    for seed, name in enumerate(names):
        save(f"src/{name}", photo(seed=seed))
    before = snapshot("src")
    result = cyca(*RUN)
    assert files("src-translated") == names and snapshot("src") == before
    assert sorted(result.stdout.splitlines()) == [f"src-translated/{name}" for name in names]


def test_strays_are_passed_over_and_links_are_followed():
    fill(3)
    save("elsewhere/deep/4.png")
    Path("src/5.png").symlink_to("../elsewhere/deep/4.png")
    Path("src/linked").symlink_to("../elsewhere")
    Path("src/loop").symlink_to(".")
    for name in ".DS_Store", "._1.jpg", "notes.txt", "Thumbs.db", ".cache/a.png", "__MACOSX/a.png":
        write(f"src/{name}", "stray")
    translate()
    assert files("out") == ["000.png", "001.png", "002.png", "5.png", "linked/deep/4.png"]
    assert records(cyca("info", "src", "--json"))[0]["images"] == 5


@pytest.mark.parametrize(
    ("image", "carried"),
    [
        ("images/a.png", ["masks/a.png", "depth/a.png", "classes.txt", "annotations/coco.json"]),
        ("Images/a.png", ["Labels/a.png", "split.mat"]),
        ("train/images/a.png", ["train/labels/a.txt"]),
        ("images/a.png", ["instances.json"]),
        (
            "leftImg8bit/val/ulm/u_1_leftImg8bit.png",
            ["gtFine/val/ulm/u_1_gtFine_labelIds.png", "gtFine/val/ulm/u_1_gtFine_color.png"],
        ),
        ("rgb/a.png", ["masks/a.png"]),
        ("a.png", ["a_mask.png", "a.xml"]),
    ],
)
def test_masks_and_annotations_are_carried_over(network, image, carried):
    save(f"src/{image}")
    for name in carried:
        text = "0 ground\n7 road" if name == "classes.txt" else name
        save(f"src/{name}", mask()) if name.endswith(".png") else write(f"src/{name}", text)
    assert translate("--precision", "float32").stdout == f"out/{image}\n"
    assert files("out") == files("src")
    assert distance(load(f"out/{image}"), foreign.run(network, photo())) <= 1
    assert all(Path("out", name).read_bytes() == Path("src", name).read_bytes() for name in carried)
    assert records(cyca("info", "out", "--json"))[0]["masks"] == any(name.endswith(".png") for name in carried)


def test_a_class_of_photos_may_be_called_masks():
    save("src/masks/1.png")
    save("src/gloves/1.png")
    assert len(translate().stdout.splitlines()) == 2
    assert records(cyca("info", "src", "--json"))[0]["classes"] == {"gloves": 1, "masks": 1}


def test_mask_of_another_size_is_left_alone_and_reported_by_info():
    save("src/images/a.png", photo(52, 96))
    save("src/masks/a.png", mask(50, 96))
    save("src/images/b.png")
    translate()
    assert load("out/images/a.png").shape == (52, 96, 3) and set(np.unique(load("out/masks/a.png"))) == {0, 7, 255}
    report = cyca("info", "src", status=1).stdout
    assert "src/masks/a.png: the mask is 96x50" in report and "src/images/b.png: it has no mask" in report


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.txt", "x/a b.png 0\nx/c.png 1\n"),
        ("image_list/list.txt", "\ufeffx/a b.png\t0\r\n\r\nx\\c.png\t1"),
        ("list.csv", "path,label\nx/a b.png,0\nx/c.png,1\n"),
        ("list.CSV", '\ufeffMy photos;;\r\n;;\r\nLabel;Size;File\r\n0;3;"x/a b.png"\r\n;;\r\n1;4; x/c.png \r\n'),
        ("list.csv", ",file,kind\n0,x/a b.png,0\n1,x/c.png,1\n"),
    ],
)
def test_a_list_gives_a_labelled_output(name, text):
    save("src/x/a b.png"), save("src/x/c.png"), save("src/x/unlisted.png")
    cyca("translate", "--src", write(f"src/{name}", text), "--ckpt", "g.pth", "--out", "out", "--format", "JPG")
    assert files("out") == [Path(name).name, "x/a b.jpg", "x/c.jpg"]
    assert records(cyca("info", f"out/{Path(name).name}", "--json"))[0]["classes"] == {"0": 1, "1": 1}


def test_paths_in_a_list_cannot_lead_out_of_the_output():
    save("a.png"), save("data/set/b.png")
    cyca(
        "translate", "--src", write("data/set/l.txt", "../../a.png 0\nb.png 1"), "--ckpt", "g.pth", "--out", "deep/out"
    )
    assert files("deep") == ["out/a.png", "out/data/set/b.png", "out/l.txt"]


def test_two_inputs_with_one_output_name_are_errors():
    save("src/a.png"), save("src/a.jpg"), save("src/b.bmp")
    result = translate("--format", "png", status=1)
    assert "src/a.png" in result.stderr and "src/a.jpg" in result.stderr and files("out") == ["b.png"]


@pytest.mark.parametrize(
    "listing",
    [
        b"src/000.png\nsrc/002.png\n",
        b"./src/000.png\0src/002.png\0src\0",
        b"\xef\xbb\xbfsrc/000.png\r\n\r\nsrc/002.png ",
    ],
)
def test_files_from(listing):
    fill(3)
    translate("--files-from", "-", stdin=listing)
    assert files("out") == ["000.png", "002.png"]
    cyca("translate", "--files-from", write("list", listing), "--ckpt", "g.pth", "--out", "alone")
    assert files("alone") == ["src/000.png", "src/002.png"]


def test_a_listed_file_that_is_missing_fails_alone():
    fill(1)
    assert "gone.png" in translate("--files-from", "-", stdin="src/000.png\nsrc/gone.png", status=1).stderr
    assert files("out") == ["000.png"]


def test_globs_take_masks_along():
    for name in "a", "b", "c":
        save(f"src/images/{name}.png"), save(f"src/masks/{name}.png", mask())
    translate("--include", "[ab].PNG", "--exclude", "b*")
    assert files("out") == ["images/a.png", "masks/a.png"]


def test_one_image_through_pipes_and_files():
    data = save("a.png").read_bytes()
    piped = cyca("translate", "--src", "-", "--ckpt", "g.pth", stdin=data).stdout_bytes
    assert cyca("translate", "--src", "a.png", "--ckpt", "g.pth").stdout == "a-translated.png\n"
    cyca("translate", "--src", "-", "--ckpt", "g.pth", "--out", "b.tif", stdin=data)
    assert piped == Path("a-translated.png").read_bytes() and distance(load(io.BytesIO(piped)), load("b.tif")) == 0
    failed = cyca("translate", "--src", "-", "--ckpt", "g.pth", stdin=data[:200], status=1)
    assert "standard input" in failed.stderr and not failed.stdout_bytes


def test_shards_share_one_output():
    fill(7)
    processes = [spawn(*RUN, "--out", "out", "--shard", f"{index}/2") for index in range(2)]
    printed = [line for process in processes for line in process.communicate()[0].decode().splitlines()]
    assert sorted(printed) == [f"out/{name}" for name in files("src")]
    assert "Nothing to do" in translate().stderr


def test_finished_run_changes_nothing_and_prints_the_same():
    fill(3)
    first, before = translate(), snapshot("out")
    assert translate().stdout == first.stdout and snapshot("out") == before


def test_a_copied_project_is_still_done(monkeypatch):
    fill(2)
    translate()
    for name in "src", "out":
        shutil.copytree(name, f"moved/{name}", copy_function=shutil.copyfile)
    shutil.copy("g.pth", "moved")
    monkeypatch.chdir("moved")
    assert "Nothing to do" in translate().stderr


def test_changed_input_is_redone_even_with_its_old_size_and_time():
    save("src/a.bmp"), save("src/b.bmp")
    translate()
    status, old = os.stat("src/a.bmp"), load("out/a.bmp")
    save("src/a.bmp", photo(seed=5))
    os.utime("src/a.bmp", ns=(status.st_atime_ns, status.st_mtime_ns))
    summary = api.translate("src", "g.pth", "out")
    assert (summary.written, summary.already_done) == (1, 1) and distance(load("out/a.bmp"), old) > 10


@pytest.mark.parametrize("change", ["checkpoint", "settings"])
def test_other_checkpoint_or_settings_need_overwrite(change):
    fill(2)
    translate()
    before, more = snapshot("out"), ["--precision", "float32"] * (change == "settings")
    if change == "checkpoint":
        torch.save(foreign.resnet(seed=1).state_dict(), "g.pth")
    assert "--overwrite" in translate(*more, status=1).stderr and snapshot("out") == before
    assert "2 images written" in translate(*more, "--overwrite").stderr


def test_files_that_cyca_did_not_make_are_kept():
    fill(3)
    write("out/000.png", "mine")
    assert "out/000.png" in translate(status=1).stderr
    write("out/001.png", "retouched")
    translate(status=1)
    assert [Path(f"out/00{index}.png").read_text() for index in (0, 1)] == ["mine", "retouched"]


def test_inputs_are_kept_even_with_overwrite():
    save("src/a/1.png")
    before = snapshot("src")
    for out in "src", "src/../src", "src/a":
        cyca(*RUN, "--out", out, "--overwrite", status=2)
    Path("out").mkdir()
    Path("out/a").symlink_to("../src/a")
    translate("--overwrite", status=1)
    cyca("translate", "--src", "src/a/1.png", "--ckpt", "g.pth", "--out", "src/a/1.png", "--overwrite", status=1)
    assert snapshot("src") == before


def test_output_inside_the_source_is_not_read():
    fill(2)
    for _ in range(2):
        cyca(*RUN, "--out", "src/new")
    assert files("src/new") == ["000.png", "001.png"]


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_rerun_after_a_kill_does_only_what_is_missing(stop, status):
    fill(60, (360, 480))
    process = spawn(*RUN, "--out", "out")
    process.stdout.readline()
    process.send_signal(stop)
    assert b"Traceback" not in process.communicate()[1] and process.returncode == status
    kept = {name: os.stat(f"out/{name}").st_mtime_ns for name in files("out")}
    assert 0 < len(kept) < 60 and all(load(f"out/{name}").shape == (360, 480, 3) for name in kept)
    assert f"{60 - len(kept)} images written" in translate().stderr
    assert all(os.stat(f"out/{name}").st_mtime_ns == time for name, time in kept.items())
    assert not list(Path("out/.cyca").glob("partial*"))


@pytest.mark.parametrize(
    ("more", "named"),
    [
        (["--shard", "2/2"], "--shard"),
        (["--format", "psd"], "--format"),
        (["--tile", "4"], "--tile"),
        (["--device", "cuda:99"], "--device"),
        (["--device", "cpu", "--precision", "float16"], "--precision"),
        (["--range", "9:1"], "--range"),
        (["--src", "nowhere"], "--src"),
        (["--out", "g.pth"], "--out"),
        (["--out", "-"], "--out"),
    ],
)
def test_wrong_usage(more, named):
    fill(1)
    assert named in translate(*more, status=2).stderr and not Path("out").exists()


def test_empty_folder():
    write("src/notes.txt", "")
    assert "no images in src" in translate(status=1).stderr
