"""What the values in masks are taken to mean."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import cyca, photo, report, write
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import COLOURS, binary, coloured, draw, regions
from PIL import Image

from cyca.data import cityscapes
from cyca.data.selection import select
from cyca.tasks.segmentation.masks import Masks

TWO, THREE = [0.75, 0.25], [0.625, 0.25, 0.125]
NAMES = ["soil", "crop", "weed"]


def classes_of(make, extension="png", **options):
    draw("images/{0}.png"), draw("masks/{0}." + extension, make, **options)
    return report("info", "d")["mask_classes"]


def interpreted(**options):
    masks = Masks([select(Path("d"))]).interpret(**options).check()
    return masks.classes, masks.read(masks.samples[0])


def with_speck(make, value):
    def made(seed):
        pixels = make(seed)
        pixels[0, : 2 * (seed == 0)] = value
        return pixels

    return made


def smoothed(make):
    return lambda seed: Image.fromarray(make(seed)[::2, ::2]).resize((32, 32), Image.Resampling.BILINEAR)


def of(*values, dtype=np.uint8):
    return lambda seed: regions(seed, values, dtype)


@pytest.mark.parametrize(
    ("make", "extension"),
    [
        (with_speck(binary, 254), "png"),
        (with_speck(binary, 1), "png"),
        (with_speck(binary, 128), "png"),
        (smoothed(binary), "png"),
        (of((0, 0, 0, 0), (0, 0, 0, 255)), "png"),
        (of((255, 0), (255, 255)), "png"),
        (of((0, 0, 0), (255, 255, 255)), "jpg"),
        (binary, "gif"),
        (lambda seed: regions(seed, (0, 255 if seed % 2 else 1)), "png"),
    ],
)
def test_black_and_white_masks_have_two_classes_however_they_were_saved(make, extension):
    found = classes_of(make, extension)
    assert list(found) == ["0", "255"] and list(found.values()) == pytest.approx(TWO, abs=0.01)
    assert np.mean(interpreted(expected=["ground", "crack"])[1] == regions(0, (0, 1))) > 0.9


@pytest.mark.parametrize(
    ("values", "extension"),
    [((0, 128, 255), "png"), ((0, 128, 255), "gif"), ((0, 7, 20), "png"), ((0, 7, 20), "gif"), ((1, 2, 3), "png")],
)
def test_grey_levels_and_ids_with_gaps_are_classes_in_their_order(values, extension):
    assert classes_of(of(*values), extension) == dict(zip(map(str, values), THREE, strict=True))
    for expected in NAMES, list(map(str, values)):
        assert np.array_equal(interpreted(expected=expected)[1], regions(0))
    write("d/classes.txt", "\n".join(NAMES))
    assert report("info", "d")["mask_classes"] == dict(zip(NAMES, THREE, strict=True))


def test_255_beside_small_ids_is_ignored_aloud():
    assert list(classes_of(of(0, 1, 255))) == ["0", "1"] and report("info", "d")["ignored_values"] == ["255"]
    plan = "train", "model", "--src", "d", "--arch", "compact", "--out", "m.safetensors", "--dry-run"
    assert "Ignored: 255 (12.5% of the pixels)" in cyca(*plan).stderr


def test_stray_pixels_neither_stop_eval_nor_become_a_class():
    assert list(classes_of(with_speck(regions, 77))) == ["0", "1", "2"]
    cyca(
        "train", "model", "--src", "d", "--arch", "compact", "--recipe", "plain", "--steps", 1, "--out", "m.safetensors"
    )
    draw("masks/{0}.png", with_speck(regions, 3))
    assert "Stray pixels" in cyca("eval", "--ckpt", "m.safetensors", "--src", "d").stderr
    assert list(report("info", "d")["mask_classes"]) == ["0", "1", "2", "3"]  # the next id is a class, however small


def test_blended_edges_of_colour_masks_are_no_classes():
    def resized(seed):
        return Image.fromarray(coloured(seed).repeat(4, 0).repeat(4, 1)).resize((100, 100), Image.Resampling.BILINEAR)

    draw("images/{0}.png", lambda seed: photo(100, 100)), draw("masks/{0}.png", resized)
    assert list(report("info", "d")["mask_classes"]) == ["#000000", "#33ddff", "#fa3253"]


@pytest.mark.parametrize("channel", range(3))
def test_ids_in_one_channel(channel):
    assert list(classes_of(of(*np.outer(range(3), np.eye(3)[channel])))) == ["0", "1", "2"]


VOC = (0, 0, 0), (128, 0, 0), (0, 128, 0)


@pytest.mark.parametrize(
    ("name", "text", "values"),
    [
        (
            "labelmap.txt",
            "# label:color_rgb:parts:actions\nsoil:0,0,0::\nzone 1:250,50,83::\nzone 2:51,221,255::",
            COLOURS,
        ),
        ("label_colors.txt", "soil 0 0 0\nzone 1 250 50 83\nzone 2 51 221 255", COLOURS),
        ("classes.txt", "0 soil\n1 zone 1\n2 zone 2", (0, 1, 2)),
        ("_classes.csv", "Pixel Value, Class\n0, soil\n1, zone 1\n2, zone 2", (0, 1, 2)),
        ("class_names.txt", "__ignore__\nsoil\nzone 1\nzone 2", VOC),
        ("id2label.json", '{"2": "zone 2", "0": "soil", "1": "zone 1"}', (0, 1, 2)),
    ],
)
def test_class_lists_of_annotation_tools_keep_numbers_in_names(name, text, values):
    write(f"d/{name}", text)
    assert classes_of(of(*values)) == dict(zip(["soil", "zone 1", "zone 2"], THREE, strict=True))


def test_each_folder_goes_by_its_own_class_list():
    draw("{0}/img.png", seeds=range(2)), draw("{0}/label.png", of(0, 1), range(2))
    write("d/0/label_names.txt", "soil\ncrop"), write("d/1/label_names.txt", "soil\nweed")
    assert report("info", "d")["mask_classes"] == {"soil": 0.75, "crop": 0.125, "weed": 0.125}


def test_cityscapes_ids_are_guessed_only_on_evidence():
    assert list(classes_of(of(7, 23, 26))) == ["7", "23", "26"]
    assert set(interpreted(expected=cityscapes.NAMES)[1].flat) == {0, 10, 13}
    columns = np.uint8([*[7] * 12, *np.repeat([4, *cityscapes.LABEL_IDS[1::2]], 2)])
    assert list(classes_of(lambda seed: columns[None].repeat(32, 0))) == cityscapes.NAMES


@settings(max_examples=25)
@given(st.lists(st.integers(0, 254), min_size=3, max_size=3, unique=True).map(sorted))
def test_any_three_ids_that_form_regions_are_three_classes(values):
    shutil.rmtree("d", ignore_errors=True)
    draw("images/{0}.png", seeds=[0]), draw("masks/{0}.png", of(*values), [0])
    classes, mask = interpreted()
    assert classes == list(map(str, values)) and np.array_equal(mask, regions(0))
