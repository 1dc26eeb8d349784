"""Masks as people save them, and as GTA5 and Cityscapes come."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, cyca, load, photo, report, save, write
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cyca import CycaError
from cyca.data import cityscapes
from cyca.data.class_lists import read_class_list
from cyca.data.discovery.recognition import recognise
from cyca.tasks.segmentation.masks import Masks

TRUTH = np.repeat([0, 1, 2, 255], 8)[None].repeat(24, 0).astype(np.uint8)
COLOURS = np.zeros((256, 3), np.uint8)
COLOURS[:3] = (10, 20, 200), (200, 30, 30), (30, 200, 30)
NAMES = "sky\ncar\ntree\n"


def paletted(indices, palette):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(np.asarray(palette, np.uint8).tobytes())
    return image


def folder(masks, classes=None, name="classes.txt"):
    for index, mask in enumerate(masks):
        save(f"d/images/{index}.jpg"), save(f"d/masks/{index}.png", mask)
    if classes is not None:
        write(f"d/{name}", classes)
    return "d"


def read(src="d", **options):
    masks = Masks([recognise(Path(src))]).interpret(**options).check()
    return masks.classes, [masks.read(item) for item in masks.samples]


def optimised(order):
    """The same colours under other indices, as PNG optimisers leave them."""
    return paletted(np.argsort(order)[np.minimum(TRUTH, 3)], COLOURS[order])


BY_COLOUR = "sky 10 20 200\ncar 200 30 30\ntree 30 200 30\nVoid 0 0 0\n"
FORMS = {
    "index": ([TRUTH], NAMES),
    "palette": ([paletted(TRUTH, COLOURS)], NAMES),
    "16-bit": ([TRUTH.astype(np.uint16)], NAMES),
    "grey as colour": ([np.dstack([TRUTH] * 3)], NAMES),
    "with alpha": ([np.dstack([TRUTH] * 3 + [np.full_like(TRUTH, 255)])], NAMES),
    "colour": ([COLOURS[TRUTH]], BY_COLOUR),
    "own palettes": ([optimised([3, 1, 0, 2]), optimised([2, 3, 1, 0])], BY_COLOUR),
    "colour and palette": ([COLOURS[TRUTH], optimised([2, 3, 1, 0])], BY_COLOUR),
    "windows text": ([TRUTH], "\ufeffsky\r\n\r\ncar \r\ntree\r\n\r\n"),
    "ids": ([np.where(TRUTH == 255, 255, TRUTH * 10 + 5).astype(np.uint8)], "5 sky\n15: car\n25,tree"),
    "table": ([COLOURS[TRUTH]], "My classes\nName;R;G;B\n;;;\n" + BY_COLOUR.replace(" ", ";")),
    "columns": (
        [COLOURS[TRUTH]],
        "b,note,g,name,r\n200,a,20.0,sky,10\n30,b 1,30,car,200\n30,,200,tree,30\n0,,0,void,0",
    ),
    "hex": ([COLOURS[TRUTH]], "# legend\n#0A14C8 sky\n#c81e1e car\n#1ec81e tree\n#000000 ignore"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_mask_reads_alike(form):
    classes, masks = read(folder(*FORMS[form]))
    assert classes == ["sky", "car", "tree"] and all(np.array_equal(mask, TRUTH) for mask in masks)


def test_without_a_list_classes_are_called_by_their_values():
    classes, (mask,) = read(folder([np.where(TRUTH == 1, 7, TRUTH * (TRUTH != 2)).astype(np.uint8)]))
    assert classes == ["0", "7"] and set(mask.flat) == {0, 1, 255}
    assert read(folder([COLOURS[TRUTH]]))[0] == ["#000000", "#0a14c8", "#1ec81e", "#c81e1e"]


@pytest.mark.parametrize("mask", [(TRUTH > 1).astype(np.uint8) * 255, Image.fromarray(TRUTH > 1)], ids=["L", "1"])
@pytest.mark.parametrize("classes", [None, "ground\ncrack"])
def test_white_is_a_class_in_black_and_white_masks(mask, classes):
    assert np.array_equal(read(folder([mask], classes))[1][0], TRUTH > 1)


def test_ignoring_and_a_models_own_order():
    folder([TRUTH], NAMES)
    assert read(ignore=["0"])[0] == read(ignore=["SKY"])[0] == ["car", "tree"]
    assert read(expected=["Tree", "road", "Sky", "Car"])[1][0][0, ::8].tolist() == [2, 3, 0, 255]
    with pytest.raises(CycaError, match=r"0\.png: it has the class tree"):
        read(expected=["sky", "car"])


def test_numbers_in_names_and_broken_lists():
    assert read(folder([TRUTH], "grade 1\ngrade 2\ngrade 3"))[0] == ["grade 1", "grade 2", "grade 3"]
    for text in "", "sky 1 2 3\ncar 4 5 6\ntree\nroad 7 8 9":
        with pytest.raises(CycaError, match=r"classes\.txt"):
            read(folder([TRUTH], text))


def test_problems_are_named_before_training():
    folder([TRUTH, TRUTH[:10], TRUTH, TRUTH, TRUTH], NAMES)
    os.remove("d/masks/2.png"), os.remove("d/masks/3.png"), save("d/masks/3.jpg", TRUTH)
    cut = save("d/images/4.png", photo()).read_bytes()
    os.remove("d/images/4.jpg"), write("d/images/4.png", cut[: len(cut) // 2])
    command = "train", "model", "--src", "d", "--out", "m.safetensors"
    message = cyca(*command, status=1).stderr
    for part in "1.png: the mask is 32x10", "2.jpg: it has no mask", "3.jpg: it is saved with loss", "4.png: the image":
        assert part in message
    save("d/masks/0.png", TRUTH + 4)
    assert "0.png: it holds 3, 4, 5, 6" in cyca(*command, "--exclude", "[1-4].*", status=1).stderr
    assert not list(Path().glob("m.*")) and "it holds 3" in cyca("info", "d", status=1).stdout


def test_a_mask_of_nearly_the_same_size_is_stretched_and_named():
    for index in range(2):
        save(f"d/images/{index}.png", photo(52, 96))
        save(f"d/masks/{index}.png", paletted(np.repeat([0, 7, 255], 32)[None].repeat(50, 0), COLOURS))
    quick = "--arch", "compact", "--recipe", "plain", "--steps", 1
    assert "0.png (96x50 for 96x52)" in cyca("train", "model", "--src", "d", "--out", "m.safetensors", *quick).stderr
    scores = report("eval", "--ckpt", "m.safetensors", "--src", "d")
    assert scores["classes"] == ["0", "7"] and np.sum(scores["confusion"], 1).tolist() == [2 * 32 * 50] * 2


LABEL_IDS = np.repeat([7, 23, 26, 4], 8)[None].repeat(24, 0).astype(np.uint8)
TRAIN_IDS = np.repeat([0, 10, 13, 255], 8)[None].repeat(24, 0).astype(np.uint8)
STREET_COLOURS = np.zeros((256, 3), np.uint8)
STREET_COLOURS[cityscapes.LABEL_IDS] = cityscapes.COLOURS


def street_trees():
    frame = STREET_COLOURS[LABEL_IDS] // 2 + photo() // 4
    for index in range(3):
        (
            save(f"gta5/images/{index:05}.png", frame),
            save(f"gta5/labels/{index:05}.png", paletted(LABEL_IDS, STREET_COLOURS)),
        )
    write("gta5/split.mat", "")
    for split, count in ("train", 3), ("val", 2), ("test", 1):
        for index in range(count):
            stem = f"{split}/ulm/ulm_{index:06}_000019"
            save(f"city/leftImg8bit/{stem}_leftImg8bit.png", frame + 10 * index)
            save(f"city/gtFine/{stem}_gtFine_labelIds.png", LABEL_IDS * (split != "test"))
            save(f"city/gtFine/{stem}_gtFine_color.png", STREET_COLOURS[LABEL_IDS])
            save(f"city/gtFine/{stem}_gtFine_instanceIds.png", LABEL_IDS.astype(np.uint16) * 1000)
            write(f"city/gtFine/{stem}_gtFine_polygons.json", "{}")


def test_street_ids_are_mapped_once():
    street_trees()
    save("done/images/a.png"), save("done/labels/a_labelTrainIds.png", TRAIN_IDS)
    save("both/images/a.png"), save("both/labels/a.png", LABEL_IDS), save("both/labels/a_labelTrainIds.png", TRAIN_IDS)
    save("colour/images/a.png"), save("colour/labels/a.png", STREET_COLOURS[LABEL_IDS])
    save("listed/images/a.png"), save("listed/labels/a.png", TRAIN_IDS)
    write("listed/classes.txt", "\n".join(cityscapes.NAMES))
    for src in "gta5", "city", "city/leftImg8bit/val", "done", "both", "colour", "listed":
        classes, masks = read(src)
        assert classes == cityscapes.NAMES and np.array_equal(masks[-1], TRAIN_IDS), src
    save("own/images/a.png"), save("own/labels/a.png", np.arange(32, dtype=np.uint8)[None].repeat(24, 0))
    assert len(read("own")[0]) == 32


@pytest.mark.slow
def test_the_gta5_example():
    street_trees()
    config = write("c.toml", 'augmentations = ["flip"]')
    command = [ROOT / "examples/gta5_to_cityscapes.sh", "gta5", "city", "work", "--steps", "100", "--config", config]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(command, env=os.environ | {"PATH": path}, capture_output=True, text=True)
    assert done.returncode == 0 and "train split of city, 3 images" in done.stderr, done.stderr
    scores = json.loads(Path("work/scores.json").read_text())
    assert scores["images"] == 2 and scores["pixel_accuracy"] > 0.9 and {"road", "sky", "car"} <= {*scores["per_class"]}
    frame = "city/leftImg8bit/val/ulm/ulm_000000_000019_leftImg8bit.png"
    subprocess.run([sys.executable, ROOT / "examples/run_onnx.py", "work/streets.onnx", frame, "m.png"], check=True)
    assert np.mean(load("m.png")[:, :24] == TRAIN_IDS[:, :24]) > 0.9


@given(st.text(st.sampled_from("ab 0129,;:#\n\r\t²٣")))
def test_any_class_list_reads_or_is_refused(text):
    try:
        label_map = read_class_list(write("classes.txt", text))
    except CycaError as error:
        assert "classes.txt" in str(error)
    else:
        assert len(set(label_map.classes)) == len(label_map.classes) and {*label_map.names.values()} <= {
            None,
            *label_map.classes,
        }
