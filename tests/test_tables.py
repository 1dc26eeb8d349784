"""Lists and tables as people export them."""

import json
from pathlib import Path

import pytest
from helpers import cyca, files, report, write
from layouts import depth, draw, regions

from cyca.data.selection import select

PLAN = "train", "model", "--arch", "compact", "--out", "m.safetensors", "--dry-run", "--src"
PETS = {"cat": 2, "dog": 2}


def table(name, header, row, count=4):
    """`row` has {0} for the image's number, {1} for its class, {2} for that class's number and {3} for the other's."""
    rows = [row.format(n, ["cat", "dog"][n % 2], n % 2, 1 - n % 2) for n in range(count)]
    return write(f"d/{name}", "\n".join([header] * bool(header) + rows) + "\n")


def translate(src, *more):
    cyca("translate", "--src", src, "--ckpt", "g.pth", "--out", "out", *more)


@pytest.mark.parametrize(
    ("name", "header", "row", "classes"),
    [
        ("train.csv", "image_id,label", "scan{0},{1}", PETS),
        ("train.csv", ",id,age,diagnosis", "{0},scan{0},5{0},{1}", PETS),
        ("labels.tsv", "name\tkind\tfold", "train/scan{0}\t{1}\t{0}", PETS),
        ("train.csv", "image,cat,dog", "scan{0}.png,{3}.0,{2}.0", PETS),
        ("metadata.jsonl", "", '{{"file_name": "train/scan{0}.png", "label": "{1}", "box": [1]}}', PETS),
        ("list.txt", "", "train/scan{0}.png {1} 0.9{0} train", None),
        ("list.txt", "", "train/scan{0}.png {2} {1}", {"0": 2, "1": 2}),
        ("list.txt", "", "train/scan{0}.png big {1}", {"big cat": 2, "big dog": 2}),
    ],
)
def test_labels_are_found_among_other_columns(network, name, header, row, classes):
    draw("train/scan{0}.png"), draw("test/scan{0}.png")
    src = table(name, header, row)
    translate(src, "--format", "jpg")
    assert report("info", src)["classes"] == report("info", f"out/{name}")["classes"] == (classes or PETS)
    assert {item.path for item in select(src).samples} == {f"d/train/scan{n}.png" for n in range(4)}


@pytest.mark.parametrize("name", ["metadata.csv", "labels.csv"])
def test_a_table_in_the_folder_gives_the_labels_and_not_the_subfolders(name):
    draw("part0/{0}.png", seeds=range(2)), draw("part1/{0}.png", seeds=range(2, 4))
    write(f"d/{name}", "file_name,label\n" + "".join(f"part{n // 2}/{n}.png,{[*PETS][n % 2]}\n" for n in range(4)))
    assert report("info", "d")["classes"] == PETS and report(*PLAN, "d")["classes"] == 2


def test_each_split_may_have_its_metadata():
    for split, count in ("train", 4), ("test", 2):
        (
            draw(split + "/{0}.png", seeds=range(count)),
            table(f"{split}/metadata.csv", "file_name,label", "{0}.png,{1}", count),
        )
    assert report("info", "d")["classes"] == {"cat": 3, "dog": 3} and report(*PLAN, "d")["source_images"] == 4


def test_captions_boxes_and_outdated_tables_do_not_override_class_folders():
    draw("cat/{0}.png", seeds=[0, 1]), draw("dog/{0}.png", seeds=[2, 3])
    table("labels.csv", "id,label", "{0}.png,{1}")
    write("d/boxes.csv", "filename,class\n" + "".join(f"{n}.png,ear\n{n}.png,paw\n" for n in range(4)))
    for _ in range(2):
        assert [item.label for item in select(Path("d")).samples] == ["cat", "cat", "dog", "dog"]
        table("metadata.csv", "file_name,text", "{0}.png,a {1}")


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("pairs.csv", "image,mask", "a/{0}.png,b/{0}.png"),
        ("pairs.csv", "gt,depth,photo,note", "b/{0}.png,c/{0}.png,a/{0}.png,x"),
        ("pairs.txt", "", "a/{0}.png b/{0}.png"),
    ],
)
def test_a_mask_column_makes_a_segmenter_and_is_carried(network, name, header, row):
    _, masks, _ = draw("a/{0}.png"), draw("b/{0}.png", regions), draw("c/{0}.png", depth)
    src = table(name, header, row)
    translate(src)
    assert all(Path(path).read_bytes() == Path("out" + path[1:]).read_bytes() for path in masks)
    assert Path("out", name).read_text() == src.read_text() and len(files("out")) == 1 + 4 * row.count(".png")
    assert Path("out/a/0.png").read_bytes() != Path("d/a/0.png").read_bytes()
    plan = report(*PLAN, f"out/{name}")
    assert (plan["kind"], plan["classes"], plan["source_images"]) == ("segmenter", 3, 4)


def test_a_split_column_is_honoured_and_is_no_label():
    draw("{0}.png", seeds=range(6))
    rows = [f"{n}.png,{'Train' if n < 4 else 'valid'}" for n in range(6)]
    assert "t.csv has no label" in cyca(*PLAN, write("d/t.csv", "\n".join(["path,split", *rows])), status=1).stderr
    write("d/t.csv", "\n".join(["path,use,kind", *(f"{row},{n % 2}" for n, row in enumerate(rows))]))
    assert report(*PLAN, "d/t.csv")["source_images"] == 4 and len(select(Path("d/t.csv"), splits=["val"]).samples) == 2


def test_whole_and_decimal_labels_are_one_class():
    draw("{0}.png")
    assert report("info", write("d/t.csv", "0.png,0\n1.png,1\n2.png,0.0\n3.png,1.0"))["classes"] == {"0": 2, "1": 2}


def test_an_id_that_fits_two_images_is_refused():
    draw("a/{0}.png"), draw("b/{0}.png")
    assert "d/a/0.png or d/b/0.png" in cyca("info", table("t.csv", "id,label", "{0},{1}"), status=1).stderr


def test_a_carried_table_keeps_its_other_cells(network):
    draw("{0}.png")
    text = 'path,label,note,,\n0.png,a,-1e+5,,\n1.png,b,"-3,5"\n2.png, a ,  two  spaces ,\n3.png,b,-5 %\n'
    translate(write("d/t.csv", text))
    assert Path("out/t.csv").read_text() == text
    lines = [{"file_name": f"{n}.png", "score": 1.5, "tags": ["é", None]} for n in range(4)]
    translate(write("d/t.jsonl", "\n".join(map(json.dumps, lines))))
    assert list(map(json.loads, Path("out/t.jsonl").read_text().splitlines())) == lines


def test_broken_metadata_stops_only_what_needs_its_labels():
    draw("cat/{0}.png", seeds=[0, 1]), draw("dog/{0}.png", seeds=[2, 3])
    write("d/metadata.csv", "camera,lens\nA,B\n")
    assert report(*PLAN, "d")["classes"] == 2
    write("d/metadata.csv", "file_name,label\ncat/0.png,é".encode("latin-1"))
    assert "metadata.csv is not UTF-8" in cyca(*PLAN, "d", status=2).stderr and len(select(Path("d")).samples) == 4
    assert report(*PLAN, "d", "--exclude", "metadata.csv")["classes"] == 2
