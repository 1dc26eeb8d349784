"""`predict --mask-values source`: masks in the form that the model's source had."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from foreign_segmenters import NAMES, trained_on
from helpers import ROOT, bars, cyca, load, report, save, scenes, write
from PIL import Image

from cyca.data import cityscapes
from cyca.data.selection import select
from cyca.tasks.segmentation.masks import Masks

CKPT = ROOT / "tests/formats/segmenter-v1.safetensors"
COLOURS = np.array([(0, 0, 90), (250, 10, 10), (30, 200, 40)], np.uint8)


def paletted(mask):
    image = Image.fromarray(np.array([4, 9, 2], np.uint8)[mask])
    image.putpalette([channel for index in range(10) for channel in (index, 255 - index, 7)])
    return image


def listing(values):
    return "".join(
        f"{name} {' '.join(map(str, np.atleast_1d(one)))}\n" for name, one in zip(NAMES, values, strict=True)
    )


FORMS = {
    "ids": (lambda mask: np.array([7, 26, 11], np.uint8)[mask], listing([7, 26, 11])),
    "white": (lambda mask: np.array([0, 255, 128], np.uint8)[mask], listing([0, 255, 128])),
    "16 bits": (lambda mask: np.array([100, 7100, 550], np.uint16)[mask], listing([100, 7100, 550])),
    "red": (lambda mask: np.array([(1, 0, 0), (5, 0, 0), (9, 0, 0)], np.uint8)[mask], listing([1, 5, 9])),
    "colours": (COLOURS.__getitem__, listing(COLOURS)),
    "palette": (paletted, listing([4, 9, 2])),
}


def source(paint, classes, most=2):
    for path in Path(scenes("src", 3), "masks").iterdir():
        save(path, paint(np.where(load(path) > most, 0, load(path))))
    write("src/classes.txt", classes)
    return "src"


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("most", [2, 1], ids=["every class shown", "one class only listed"])
def test_masks_are_written_as_the_source_had_them(form, most):
    paint, ckpt = FORMS[form][0], "m.safetensors"
    cyca("export", "--ckpt", CKPT, "--src", source(*FORMS[form], most), "--out", ckpt)
    command = "predict", "--ckpt", ckpt, "--src", "src/images", "--out"
    cyca(*command, "plain"), cyca(*command, "again/masks", "--mask-values", "source")
    found, expected = Image.open("again/masks/0.png"), Image.open(save("expected.png", paint(load("plain/0.png"))))
    assert found.mode == expected.mode and np.array_equal(found, expected)
    assert most == 1 or np.array_equal(found.convert("RGB"), expected.convert("RGB"))
    shutil.copytree("src/images", "again/images")
    assert report("eval", "--ckpt", ckpt, "--src", "again")["miou"] == 1


def test_training_remembers_them_and_a_rerun_does_not_mix_forms():
    source(*FORMS["ids"])
    command = "predict", "--ckpt", trained_on(CKPT, command="train model"), "--src", "src/images", "--out", "out"
    cyca(*command, "--mask-values", "source")
    assert set(np.unique(load("out/0.png"))) <= {7, 26, 11}
    cyca(*command, "--overwrite")
    assert Image.open("out/0.png").mode == "P" and load("out/0.png").max() <= 2


def test_cityscapes_ids_are_known_for_classes_that_no_mask_shows():
    save("d/images/a.png"), save("d/masks/a_gtFine_labelIds.png", np.full((24, 32), 7, np.uint8))
    assert Masks([select(Path("d"))]).interpret().stored_values().levels == list(cityscapes.LABEL_IDS)


def test_a_model_that_does_not_know_them_says_so():
    options = "--src", bars("src", 1), "--mask-values", "source"
    assert "cyca export" in cyca("predict", "--ckpt", CKPT, *options, "--out", "out", status=2).stderr
    assert not Path("out").exists()
    classifier = ROOT / "tests/formats/run-v1/m.safetensors"
    assert "no effect on a classifier" in cyca("predict", "--ckpt", classifier, *options, status=2).stderr
