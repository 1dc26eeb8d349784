"""Datasets are recognised by their content, as they come."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import cyca, files, report, write
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import aperture, binary, coloured, depth, draw, regions, scene, stroke, unrelated

from cyca.data.discovery import pairing
from cyca.data.labels import copy_name, labelled_samples, original_of
from cyca.data.layout import Sample
from cyca.data.selection import select

PLAN = "train", "model", "--arch", "compact", "--out", "m.safetensors", "--dry-run"


def read(src="d", **options):
    return select(Path(src), **options)


def pairs(**options):
    return {item.path: item.mask for item in read(**options).samples}


def labels(*splits, src="d"):
    return {item.relative: item.label for item in labelled_samples(read(src, splits=splits))}


def blank(seed):
    return np.zeros((32, 32), np.uint8)


# The images, their masks, and the maps that are no masks
LAYOUTS = {
    "mmsegmentation": ("img_dir/train/{0}.png", ("ann_dir/train/{0}.png", regions)),
    "segnet": ("train/{0}.png", ("trainannot/{0}.png", regions)),
    "carvana": ("train/train/0cdf{0}_01.jpg", ("train_masks/train_masks/0cdf{0}_01_mask.gif", binary)),
    "isic": ("Task1-2_Training_Input/ISIC_{0}.jpg", ("Task1_Training_GroundTruth/ISIC_{0}_segmentation.png", binary)),
    "drive": (
        "training/images/2{0}_training.tif",
        ("training/1st_manual/2{0}_manual1.gif", binary),
        ("training/2nd_manual/2{0}_manual2.gif", binary),
        ("training/mask/2{0}_training_mask.gif", aperture),
    ),
    "chase": ("Image_0{0}L.jpg", ("Image_0{0}L_1stHO.png", binary), ("Image_0{0}L_2ndHO.png", binary)),
    "ade20k": ("images/training/ADE_train_{0}.jpg", ("annotations/training/ADE_train_{0}.png", regions)),
    "voc": (
        "JPEGImages/7_{0}.jpg",
        ("SegmentationClass/7_{0}.png", coloured),
        ("SegmentationObject/7_{0}.png", regions),
    ),
    "synthia": (
        "RGB/{0}.png",
        ("GT/LABELS/{0}.png", regions),
        ("GT/COLOR/{0}.png", coloured),
        ("Depth/Depth/{0}.png", depth),
        ("instance/{0}.png", regions),
        ("normals/{0}.png", scene),
    ),
    "roboflow": ("train/{1}_jpg.rf.a{0}f{0}.jpg", ("train/{1}_jpg.rf.a{0}f{0}_mask.png", regions)),
    "labelme": ("{1}_json/img.png", ("{1}_json/label.png", coloured), ("{1}_json/label_viz.png", scene)),
    "pets": ("images/{1}_{0}.jpg", ("annotations/trimaps/{1}_{0}.png", regions)),
    "nnunet": ("imagesTr/case_{0}_0000.png", ("labelsTr/case_{0}.png", regions)),
    "scenes": ("town{0}/cam/rgb/frame_7.png", ("town{0}/cam/semantic/frame_7.png", coloured)),
    "prefixes": ("img_00{0}.png", ("mask_00{0}.png", binary)),
    "both ends": ("x/im{0}_raw.png", ("y/gt{0}_final.png", binary)),
    "extension": ("00{0}.bmp", ("00{0}.png", binary)),
    "double extension": ("{1}.jpg", ("{1}.jpg.png", binary)),
    "any suffix": ("{1}.png", ("{1}-outline.png", binary)),
    "inside": ("{1}.png", ("Masks/{1}.PNG", binary)),
    "no hints": ("a/{0}.png", ("b/{0}.png", regions)),
    "jpeg masks": ("images/{1}.jpg", ("masks/{1}.jpg", binary)),
    "black masks": ("scans/{0}.png", ("truth/{0}.png", blank)),
    "mostly black": ("{0}.tif", ("{0}_m.tif", lambda seed: binary(seed) * (seed == 2))),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_images_are_paired_with_their_masks(name):
    images, (masks, *others) = draw(LAYOUTS[name][0]), [draw(*maps) for maps in LAYOUTS[name][1:]]
    assert pairs(splits=["train"]) == dict(zip(images, masks, strict=True))
    assert {item.path for item in read().sidecars} == {*masks, *(path for paths in others for path in paths)}
    assert {item.path for item in read(option="--tgt").samples} == set(images)


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("img_dir/train/{0}.png", "ann_dir/train/{0}.png"),
        ("train/{0}.png", "trainannot/{0}.png"),
        ("train_images/{0}.jpg", "train_masks/{0}.png"),
        ("images/skin_{0}.jpg", "masks/skin_{0}_segmentation.png"),
    ],
)
def test_masks_are_carried_untouched_and_make_a_segmenter(network, images, masks):
    images, masks = draw(images), draw(masks, regions)
    cyca("translate", "--src", "d", "--ckpt", "g.pth", "--out", "out")
    same = [path for path in images + masks if Path(path).read_bytes() == Path("out" + path[1:]).read_bytes()]
    plan = report(*PLAN, "--src", "d")
    assert same == masks and (plan["kind"], plan["classes"], plan["source_images"]) == ("segmenter", 3, 4)


def on_white(seed):
    pixels = np.full((32, 32, 3), 255, np.uint8)
    pixels[8:18, 8:18], pixels[20, 20] = unrelated(seed)[:10, :10], 0
    return pixels


def cartoon(seed):
    return regions(seed + 50, ((255, 255, 255), (200, 30, 30), (20, 20, 120)))


@pytest.mark.parametrize(
    "classes",
    [
        {"one": lambda seed: stroke(4 * seed), "eight": lambda seed: stroke(4 * seed + 3)},
        {"letter": lambda seed: stroke(seed, False), "form": lambda seed: stroke(seed + 9, False)},
        {"scan": lambda seed: stroke(seed, False), "cat": scene, "dog": unrelated, "owl": unrelated},
        {"desk_lamp": on_white, "desk": unrelated},
        {"masks": cartoon, "gloves": coloured},
        {"masks": unrelated, "gloves": scene},
        {"with_mask": unrelated, "without_mask": scene},
        {"day": scene, "night": lambda seed: scene(seed) // 8},
        {"day": scene, "images": unrelated, "night": scene},
        {"normal": scene, "tumour": unrelated},
        {"train": scene, "test": scene, "car": unrelated},
        {"train_station": scene, "test tube": scene, "valid": unrelated, "bus": unrelated},
    ],
    ids=lambda classes: " ".join(classes),
)
def test_class_folders_that_share_names_stay_classes(classes):
    for name, make in classes.items():
        draw(name + "/{0}.png", make)
    assert labels("train") == {f"{name}/{seed}.png": name for name in classes for seed in range(4)}


def test_masks_without_any_hint_are_known_by_their_outlines_or_asked_about():
    images, masks = draw("a/{0}.png", scene), draw("b/{0}.png", binary)
    assert pairs() == dict(zip(images, masks, strict=True))
    draw("a/{0}.png")
    assert "--masks d/b, or say --masks none" in cyca("info", "d", status=2).stderr
    assert report("info", "d", "--masks", "none")["classes"] == {"a": 4, "b": 4}
    assert pairs(masks="d/b") == dict(zip(images, masks, strict=True)) and list(pairs(exclude=["b"])) == images


@pytest.mark.parametrize(
    ("image", "make", "mask", "values"),
    [
        ("a/{0}.png", coloured, "b/{0}.png", regions),
        ("x{0}.tif", lambda seed: unrelated(seed) * regions(seed, (0, 1))[..., None], "x{0}_m.tif", binary),
    ],
)
def test_masks_of_flat_renders_and_of_scans_on_black(image, make, mask, values):
    expected = dict(zip(draw(image, make), draw(mask, values), strict=True))
    assert pairs() == expected


def test_masks_of_flat_images_are_not_given_to_photos_of_the_same_names():
    expected = dict(zip(draw("images/{0}.png", coloured), draw("masks/{0}.png", regions), strict=True))
    expected |= dict.fromkeys(draw("real/{0}.png"))
    assert pairs() == expected


def test_a_choice_between_two_sets_of_masks_is_left_to_the_user():
    images, _, tumours = draw("ct/{0}.png"), draw("liver_masks/{0}.png", binary), draw("tumour_masks/{0}.png", binary)
    assert "--masks d/" in cyca(*PLAN, "--src", "d", status=2).stderr and len(read().sidecars) == 8
    for stated in "d/tumour_masks", "tumour*":
        assert pairs(masks=stated, splits=["train"]) == dict(zip(images, tumours, strict=True))
    for wrong in "nowhere", "d", draw("../e/x{0}y.png", binary, [7])[0].rpartition("/")[0]:
        assert "--masks" in cyca("info", "d", "--masks", wrong, status=2).stderr


def test_stated_masks_outside_the_source_are_carried_with_their_class_list(network):
    draw("photos/{0}.png"), draw("b/{0}.png", regions), write("d/classes.txt", "soil\ncrop\nweed")
    cyca("translate", "--src", "d/photos", "--masks", "d/b", "--ckpt", "g.pth", "--out", "out")
    assert list(report("info", "out")["mask_classes"]) == ["soil", "crop", "weed"]


def test_a_class_list_above_a_split_is_carried(network):
    draw("train/images/{0}.png"), draw("train/masks/{0}.png", regions), write("d/classes.txt", "soil\ncrop\nweed")
    cyca("translate", "--src", "d/train", "--ckpt", "g.pth", "--out", "out")
    assert report("info", "out")["mask_classes"] == {"soil": 0.625, "crop": 0.25, "weed": 0.125}


def test_world_files_and_other_sidecars_are_carried_with_their_image(network):
    draw("tile{0}.png", seeds=range(2)), write("d/tile0.psw.bak", ""), write("d/notes.txt", "")
    sidecars = [f"tile0.{ending}" for ending in ("pgw", "tfw", "JGW", "wld", "png.aux.xml", "prj")]
    for name in *sidecars, "tile1.png.aux.xml":
        write(f"d/{name}", name)
    cyca("translate", "--src", "d", "--ckpt", "g.pth", "--out", "out", "--exclude", "tile1.png")
    assert files("out") == sorted(["tile0.png", *sidecars])


def test_maps_without_masks_or_images_are_never_taken_for_images():
    images, _ = draw("{0}/images/{0}.png"), draw("{0}/masks/{1}.png", binary)
    assert list(pairs()) == images
    shutil.rmtree("d")
    images, masks, _ = draw("ash/rgb/{0}.png"), draw("ash/seg/{0}.png", regions), draw("elm/seg/{0}.png", regions)
    assert pairs(splits=["train"]) == dict(zip(images, masks, strict=True))
    shutil.rmtree("d")
    images, _ = draw("left/{0}.png"), draw("depth/{0}.png", depth)
    assert pairs() == dict.fromkeys(images)


@pytest.mark.parametrize(
    "pattern",
    [
        "S/C/{0}.png",
        "images/S/C/{0}.png",
        "C/S/{0}.png",
        "C_S/{0}.png",
        "seg_S/seg_S/C/{0}.png",
        "2021/S2017/C/x/{0}.png",
    ],
)
def test_each_command_takes_its_split_and_the_classes_in_it(pattern):
    def place(split, name):
        return pattern.replace("S", split).replace("C", name)

    names = ("car", "bus") if "C_" in pattern else ("car", "train")
    for split in "train", "val", "test":
        for name in names:
            draw(place(split, name), seeds=range(2))
    for wanted in ["train"], ["val", "test"]:
        expected = {place(wanted[0], name).format(seed): name for name in names for seed in range(2)}
        assert labels(*wanted) == expected
    assert len(read(option="--tgt", splits=["train"]).samples) == 4 and len(read().samples) == 12


def test_voc_lists_its_splits_and_has_masks_for_some_images():
    draw("JPEGImages/{0}.jpg", seeds=range(6)), draw("SegmentationClass/{0}.png", regions, range(5))
    for name, stems in {
        "Segmentation/train": "0 1 2",
        "Segmentation/val": "3 4",
        "Main/train": "5",
        "Main/val": "0",
    }.items():
        write(f"d/ImageSets/{name}.txt", stems.replace(" ", "\n"))
    assert report(*PLAN, "--src", "d")["source_images"] == 3 and len(read(splits=["val"]).samples) == 2
    shutil.rmtree("d/ImageSets")
    result = cyca(*PLAN, "--src", "d", "--json")
    assert '"source_images": 5' in result.stdout and "images without masks" in result.stderr


def test_one_line_says_what_was_read_and_info_says_it_in_full():
    for split, seeds in ("train", range(3)), ("val", range(2)):
        draw(split + "/rgb/{0}.png", seeds=seeds), draw(split + "/gt/{0}.png", regions, seeds)
    draw("train/depth/{0}.png", depth, range(3)), write("d/train/rgb/notes.txt", "")
    (line,) = [line for line in cyca(*PLAN, "--src", "d").stderr.splitlines() if "--src: read" in line]
    for part in "train split of d, 3 images, 3 masks in d/train/gt", "outside the train split (2)", "annotations (1)":
        assert part in line
    facts = report("info", "d")
    assert facts["splits"] == {"train": 3, "val": 2} and facts["other_maps"] == {"d/train/depth": 3}


def test_recognition_decodes_a_bounded_sample(monkeypatch):
    looked, look_at = [], pairing.look_at
    monkeypatch.setattr(pairing, "look_at", lambda path: looked.append(path) or look_at(path))
    draw("{0}.png", seeds=range(20))
    assert len(pairs()) == 20 and not looked
    draw("s{0}/a/0.png", seeds=range(150)), draw("s{0}/b/0.png", regions, range(150))
    assert sum(map(bool, pairs().values())) == 150 and len(looked) < 10


PARTS = st.sampled_from(["set", "Scene 2", "été", "{x}", "a.b", "(1)", "v1-2"])


@settings(max_examples=25)
@given(st.lists(PARTS, max_size=2), st.lists(PARTS, max_size=2), PARTS, st.sampled_from(["", "_m", "-lab.v", " GT"]))
def test_pairs_are_found_under_any_names_and_depth(above, below, stem, tag):
    shutil.rmtree("d", ignore_errors=True)

    def pattern(role, ending):
        return "/".join([*above, role, *below, stem]).replace("{x}", "{{x}}") + "_{0}" + ending

    images, masks = draw(pattern("p", ".jpg")), draw(pattern("q", tag + ".png"), regions)
    assert pairs() == dict(zip(images, masks, strict=True))


def test_copies_of_copies_share_their_original():
    names = "cat/1.png", copy_name("cat/1.png", 0), copy_name(copy_name("cat/1.png", 11), 2), "dog/1.png"
    assert [original_of(Sample(f"{n}/{name}", name)) for n, name in enumerate(names)] == [*names[:1] * 3, "dog/1.png"]


def test_an_unknown_segmenter_is_blamed_and_not_the_masks():
    draw("images/{0}.png"), draw("masks/{0}.png", regions)
    torch.save({"down.0.weight": torch.zeros(8, 3, 3, 3), "up.0.weight": torch.zeros(3, 8, 1, 1)}, "unet.pth")
    message = cyca(*PLAN[:2], "--src", "d", "--ckpt", "unet.pth", "--out", "m.safetensors", status=1).stderr
    assert "unet.pth is no segmenter" in message and "has masks" not in message
