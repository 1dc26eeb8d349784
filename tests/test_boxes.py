"""COCO, Pascal VOC and YOLO datasets."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
import yaml
from helpers import cyca, files, load, records, report, save, write
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as codec
from pycocotools.coco import COCO
from torch.nn import functional as F

from cyca.data.boxes.warps import Warp
from cyca.data.rng import PerSampleRng
from cyca.data.selection import select
from cyca.data.transforms import GEOMETRY, sampling_grid
from cyca.io.images import read_image
from cyca.models.detectors import Detections, detector_at, share_kept

HEIGHT, WIDTH, COUNT = 48, 64, 4
MOVES = 'augmentations = ["shift", "zoom", "turn", "warp", "flip"]'


def box_of(index):
    return 10 + 6 * index, 8 + 3 * index, 32 + 6 * index, 28 + 3 * index


def draw(folder, suffix="png"):
    """A red box on black, with a green dot at its middle."""
    for index in range(COUNT):
        left, top, right, bottom = box_of(index)
        pixels = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
        pixels[top:bottom, left:right, 0] = pixels[top + 8 : top + 12, left + 9 : left + 13, 1] = 255
        save(f"{folder}/{index}.{suffix}", pixels)


def coco():
    draw("src/images")
    images = [{"id": n + 1, "file_name": f"{n}.png", "height": HEIGHT, "width": WIDTH} for n in range(COUNT)]
    objects = []
    for index in range(COUNT):
        left, top, right, bottom = box_of(index)
        polygon = [[left, top, right, top, right, bottom, left, bottom]]
        region = codec.merge(codec.frPyObjects(polygon, HEIGHT, WIDTH))
        shape = polygon if index % 2 else region | {"counts": region["counts"].decode()}
        points = {"keypoints": [left + 11, top + 10, 2, 0, 0, 0], "num_keypoints": 1}
        objects.append(
            {
                "id": index + 7,
                "image_id": index + 1,
                "category_id": 3,
                "bbox": [left, top, 22, 20],
                "area": 440,
                "iscrowd": 0,
                "segmentation": shape,
            }
            | points
        )
    data = {"info": {}, "images": images, "annotations": objects, "categories": [{"id": 3, "name": "brick"}]}
    write("src/annotations/instances.json", json.dumps(data))


def voc():
    draw("src/JPEGImages")
    for index in range(COUNT):
        sides = "".join(
            f"<{name}>{value}</{name}>"
            for name, value in zip(("xmin", "ymin", "xmax", "ymax"), box_of(index), strict=True)
        )
        size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
        thing = f"<object><name>brick</name><difficult>1</difficult><bndbox>{sides}</bndbox></object>"
        write(f"src/Annotations/{index}.xml", f"<annotation><filename>{index}.png</filename>{size}{thing}</annotation>")
    write("src/ImageSets/Main/trainval.txt", "0\n1\n2\n3\n")


def yolo():
    draw("src/images")
    for index in range(COUNT):
        left, top, right, bottom = np.array(box_of(index)) / [WIDTH, HEIGHT, WIDTH, HEIGHT]
        box = (left + right) / 2, (top + bottom) / 2, right - left, bottom - top
        row = box if index % 2 else (left, top, right, top, right, bottom, left, bottom, left, top)
        # As Windows and spreadsheets save them.
        write(f"src/labels/{index}.txt", "\ufeff\r\n1 " + (", " if index == 1 else " ").join(map(str, row)) + "\r\n")
    write("src/data.yaml", f"path: {Path('src').absolute()}\ntrain: images\nnames: [stone, brick]\n")
    write("src/train.txt", "".join(f"./images/{index}.png\n" for index in range(COUNT)))


def extent(path):
    rows, columns = np.nonzero(load(path)[..., 0] > 140)
    return columns.min(), rows.min(), columns.max() + 1, rows.max() + 1


def augment(*more):
    config = write("c.toml", MOVES)
    cyca(
        "augment", "--src", "src", "--out", "out", "--copies", 2, "--steps", 1, "--config", config, "--overwrite", *more
    )


@pytest.mark.parametrize("make", [coco, voc, yolo])
def test_boxes_are_described_and_learnt_from_as_masks(make):
    make()
    facts = report("info", "src")
    assert (facts["box_classes"], facts["problems"]) == ({"brick": COUNT}, [])
    layout = select(Path("src"), splits=["train"])
    for sample in layout.samples[1::2]:
        mask, red = read_image(sample.mask).pixels[..., 0], load(sample.path)[..., 0] > 0
        assert (
            layout.drawn_classes == ("background", "brick") and (mask[red] == 1).all() and mask.sum() < 1.15 * red.sum()
        )


def test_info_names_faulty_annotations():
    voc()
    for index, (old, new) in enumerate(
        [("<xmax>32", "<xmax>10"), ("<xmax>38", "<xmax>90"), ("<width>64", "<width>48"), ("</object>", "")]
    ):
        write(file := Path(f"src/Annotations/{index}.xml"), file.read_text().replace(old, new))
    write("src/Annotations/gone.xml", "<annotation/>")
    errors = " ".join(one["error"] for one in report("info", "src", status=1)["problems"])
    for part in (
        "0.xml has no area",
        "1.xml leaves the image",
        "2.xml says 48x48",
        "no VOC file",
        "no image has its name",
    ):
        assert part in errors


@pytest.mark.parametrize("make", [coco, voc, yolo])
def test_translated_sets_stay_valid_under_another_format(make, network):
    make()
    cyca("translate", "--src", "src", "--ckpt", "g.pth", "--out", "out", "--format", "jpeg")
    assert report("info", "out")["boxes"] == COUNT
    texts = [Path("out", name).read_text() for name in files("out") if not name.endswith(".jpg")]
    assert not any(".png" in text or "/src" in text for text in texts) and any("2.jpg" in text for text in texts)


def test_cocos_boxes_polygons_regions_and_keypoints_follow_each_warp():
    coco()
    augment("--originals")
    made = COCO("out/annotations/instances.json")
    assert len(made.imgs) == len(made.anns) == 3 * COUNT and made.anns[7]["bbox"] == [10, 8, 22, 20]
    moved = 0
    for one in made.anns.values():
        path, (left, top, width, height) = f"out/images/{made.imgs[one['image_id']]['file_name']}", one["bbox"]
        assert np.allclose(extent(path), (left, top, left + width, top + height), atol=2)
        assert (made.annToMask(one) != (load(path)[..., 0] > 140)).sum() < 0.08 * one["area"]
        dot = np.argwhere(load(path)[..., 1] > 140).mean(0)[::-1] + 0.5
        assert np.allclose(one["keypoints"], [*dot, 2, 0, 0, 0], atol=1.5)
        moved += abs(left - box_of(int(path[-5]))[0]) > 2
    assert moved >= 3


def test_vocs_boxes_follow_each_warp_in_every_shard():
    voc()
    for shard in "0/2", "1/2":
        augment("--shard", shard)
    stems = Path("out/ImageSets/Main/trainval.txt").read_text().split()
    assert len(stems) == 2 * COUNT
    for stem in stems:
        root = ElementTree.parse(f"out/Annotations/{stem}.xml")
        box = [int(side.text) for side in root.find("object/bndbox")]
        assert np.allclose(extent(f"out/JPEGImages/{root.findtext('filename')}"), box, atol=2)
        assert root.findtext("object/difficult") == "1"


def test_yolos_boxes_and_polygons_follow_each_warp():
    yolo()
    augment()
    assert yaml.safe_load(Path("out/data.yaml").read_text()) == {"train": "images", "names": ["stone", "brick"]}
    names = Path("out/train.txt").read_text().split()
    assert len(names) == 2 * COUNT
    for name in names:
        kind, *row = np.loadtxt(f"out/labels/{Path(name).stem}.txt")
        points = np.reshape(row, (-1, 2)) * [WIDTH, HEIGHT]
        points = points[0] + np.outer([-0.5, 0.5], points[1]) if len(row) == 4 else points
        assert kind == 1 and np.allclose(extent(f"out/{name}"), [*points.min(0), *points.max(0)], atol=2)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(0, 10**6), st.integers(20, 90), st.integers(20, 90))
def test_a_point_lands_where_the_image_takes_it(seed, height, width):
    blank = torch.empty(1, 0, height, width)
    grid = sampling_grid(blank, PerSampleRng([seed], blank), GEOMETRY, 1.0)
    points = np.random.default_rng(seed).uniform(0.3, 0.7, (8, 2))
    places = torch.tensor(Warp(grid[0].numpy()).points(points)).float() * 2 - 1
    sources = F.grid_sample(grid.movedim(3, 1), places[None, None], align_corners=False)[0, :, 0].T
    inside = (places.abs() < 0.94).all(1)
    assert torch.allclose(sources[inside], torch.tensor(points).float()[inside] * 2 - 1, atol=1e-3)


def test_each_detection_must_be_found_again_in_its_class_and_place():
    boxes = torch.tensor([[0, 0, 10, 10], [1, 0, 11, 10], [20, 20, 30, 30], [40, 40, 50, 50], [60, 60, 70, 70.0]])
    before = Detections(boxes, torch.tensor([0.9, 0.9, 0.9, 0.9, 0.4]), torch.tensor([1, 1, 2, 3, 1]))
    after = Detections(boxes[[0, 2, 3]] + torch.tensor([[1], [0], [5]]), torch.full([3], 0.45), torch.tensor([1, 1, 3]))
    assert share_kept(before, after) == 1 / 4 and share_kept(before, before) == 1 and share_kept(after, before) is None


@pytest.fixture
def detector():
    """A tiny one of transformers, which is sure of all that it sees."""
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    config = transformers.YolosConfig(image_size=[32, 32], num_detection_tokens=3, num_labels=2, **sizes)
    model = transformers.YolosForObjectDetection(config)
    model.class_labels_classifier.layers[-1].bias.data[1] = 9
    model.save_pretrained("detector")
    transformers.YolosImageProcessor(size={"height": 32, "width": 32}).save_pretrained("detector")
    return "detector"


def test_a_detector_judges_translations_and_gives_a_translator_its_boxes(detector, network):
    draw("src")
    arguments = "--src", "src", "--labeler", detector, "--json"
    assert [
        one["labels_kept"] for one in records(cyca("translate", "--ckpt", "g.pth", "--out", "out", *arguments))
    ] == [1] * COUNT
    plan = records(cyca("train", "translator", "--tgt", "out", "--out", "g", "--dry-run", *arguments))[0]
    assert "labeler" in plan["stages"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ssdlite320_mobilenet_v3_large", "fasterrcnn_mobilenet_v3_large_fpn"])
def test_a_detector_of_torchvision_is_recognised(name):
    from torchvision.models import get_model

    model, x = get_model(name, num_classes=4, weights_backbone=None).eval(), torch.rand(3, 64, 64)
    torch.save({"model": model.state_dict()}, "d.pth")
    assert torch.allclose(detector_at(Path("d.pth"), torch.device("cpu"))(x).boxes, model([x])[0]["boxes"], atol=1e-3)


@pytest.mark.slow
def test_a_translator_trains_a_labeler_on_the_boxes():
    voc()
    for index in range(COUNT):
        save(f"tgt/{index}.png", Image.open(f"src/JPEGImages/{index}.png").point(lambda value: value // 2 + 40))
    config = write("c.toml", 'batch_size = 2\narch = "light"')
    summary = report(
        "train", "translator", "--src", "src", "--tgt", "tgt", "--out", "g", "--steps", 5, "--config", config
    )
    assert "labels_kept" in summary and report("info", "g.run/labeler.safetensors")["classes"] == [
        "background",
        "brick",
    ]
