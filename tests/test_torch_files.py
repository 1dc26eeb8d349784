"""Files from `torch.save` of every age: their tensors are read, and nothing in them is run."""

import argparse
import collections
import io
import os
import pickle
import pickletools
import struct
import tarfile
import zipfile
from pathlib import Path

import foreign
import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from helpers import bars, cyca, distance, load, photo, report, save, scenes, write
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from cyca import CycaError
from cyca.models.checkpoints import pickles
from cyca.models.checkpoints.tensors import read_tensors

LAYOUTS = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "before 1.6"])


def saved(content, zipped=True, name="f.pth", **options):
    torch.save(content, name, _use_new_zipfile_serialization=zipped, **options)
    return Path(name)


def expect_generator(network, path):
    cyca("translate", "--src", save("a.png"), "--ckpt", path, "--out", "b.png", "--precision", "float32")
    assert distance(load("b.png"), foreign.run(network, photo())) <= 1


# Pickles as Python 2 wrote them, opcode by opcode.


def text(word):
    return b"U" + bytes([len(word)]) + word.encode()


def number(value):
    return b"\x8a\x08" + struct.pack("<q", value)


def row(*parts):
    return b"(" + b"".join(parts) + b"t"


def old_tensor(key, length, offset, shape, strides, view=b"N"):
    storage = row(text("storage"), b"ctorch.cuda\nFloatStorage\n", text(key), text("cuda:1"), number(length), view)
    layout = number(offset), row(*map(number, shape)), row(*map(number, strides))
    return b"ctorch._utils\n_rebuild_tensor\n" + row(storage + b"Q", *layout) + b"R"


def old_dict(entries):
    pairs = b"".join(b"](" + text(name) + value + b"e" for name, value in entries.items())
    return b"ccollections\nOrderedDict\n](" + pairs + b"e\x85R"


def old_file(content, storages):
    start = b"".join(pickle.dumps(part, 2) for part in (0x1950A86A20F9469CFC6C, 1001, {"little_endian": True}))
    keys = b"\x80\x02](" + b"".join(map(text, storages)) + b"e."
    data = b"".join(struct.pack("<q", len(values)) + values.numpy().tobytes() for values in storages.values())
    return write("old.pth", start + b"\x80\x02" + content + b"." + keys + data)


@pytest.mark.parametrize("form", ["tensors", "parameters", "views of one storage"])
def test_a_generator_from_python_2_and_pytorch_0_3_on_a_gpu(network, form):
    state, entries, start = network.state_dict(), {}, 0
    flat = torch.cat([tensor.flatten() for tensor in state.values()])
    for name, tensor in state.items():
        view = row(text(name), number(start), number(tensor.numel()))
        offset, view = (0, view) if form.startswith("views") else (start, b"N")
        entries[name] = old_tensor("94", len(flat), offset, tensor.shape, tensor.stride(), view)
        if form == "parameters":
            entries[name] = b"ctorch.nn.parameter\nParameter\n)\x81" + row(entries[name], b"NN\x88\x89") + b"b"
        start += tensor.numel()
    expect_generator(network, old_file(old_dict(entries), {"94": flat}))


@LAYOUTS
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_tensors_come_back_as_they_were_saved(zipped, protocol):
    grid, marked = torch.randn(4, 6), torch.ones(2)
    marked.note = "with an attribute"
    state = {str(dtype): (grid * 9).to(dtype) for dtype in (torch.half, torch.bfloat16, torch.double, torch.long)}
    state |= {"turned": grid.T, "part": grid[1:, 2::2], "one": grid[2, 3], "none": grid[:0], "flags": grid > 0}
    state |= {"parameter": nn.Parameter(grid), "marked": marked, "spread": grid[0].expand(2, 6)}
    torch.testing.assert_close(read_tensors(saved(state, zipped, pickle_protocol=protocol)).tensors, state)


def test_an_archive_without_checksums_loads_and_one_with_a_flipped_bit_does_not():
    state = {"weight": torch.full((64,), 1.5)}
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        assert read_tensors(saved(state)).tensors["weight"].equal(state["weight"])
    damaged = saved(state).read_bytes().replace(struct.pack("<f", 1.5), struct.pack("<f", 1.75), 1)
    assert "damaged" in cyca("info", write("f.pth", damaged), status=1).stderr


class Settings(dict):
    pass


class Runs:
    def __reduce__(self):
        return os.mkdir, ("ran",)


EXTRAS = {
    "args": argparse.Namespace(lr=0.1, data=Path("data"), device=torch.device("cpu")),
    "best": np.float64(91.5),
    "history": [np.arange(5), {1, 2}, b"\xff", range(3), collections.deque([1]), 2**80],
    "counts": collections.defaultdict(list, {(1, 2): [3]}),
    "hyper_parameters": {"loss": nn.CrossEntropyLoss()},
    "hook": Runs(),
}


@LAYOUTS
def test_a_training_checkpoint_loads_and_its_other_objects_are_not_run(network, zipped):
    expect_generator(network, saved(Settings(EXTRAS, state_dict=network.state_dict()), zipped))
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("build", "kind"),
    [
        (foreign.resnet, "generator"),
        (lambda: torchvision.models.shufflenet_v2_x0_5(num_classes=3), "classifier"),
        (lambda: torchvision.models.get_model("deeplabv3_mobilenet_v3_large", weights_backbone=None), "segmenter"),
    ],
)
def test_a_profilers_counters_and_training_arguments_are_passed_over(build, kind):
    network = build()
    for module in network.modules():
        for counter in "total_ops", "total_params":
            module.register_buffer(counter, torch.zeros(1, dtype=torch.float64))
    path = saved(EXTRAS | {"state_dict": network.state_dict()}, name="last.pth.tar")
    feeding = ["--mean", 0, "--std", 1] * (kind != "generator")
    assert report("export", "--ckpt", path, "--out", "m.safetensors", *feeding)["kind"] == kind


@LAYOUTS
@pytest.mark.filterwarnings("ignore:Couldn't retrieve source")
def test_a_whole_pickled_network_is_refused_with_the_remedy(zipped):
    for content in nn.Linear(2, 2), {"model": nn.Linear(2, 2), "optimizer": {"state": {0: {"step": torch.ones(1)}}}}:
        said = cyca("info", saved(content, zipped), status=1).stderr
        assert "linear.Linear" in said and "state_dict()" in said


def archive(*names):
    with zipfile.ZipFile("f.pt", "w") as file:
        for name in names:
            file.writestr(name, b"")


def tar():
    with tarfile.open("f.pt", "w") as file:
        file.addfile(tarfile.TarInfo("weights.pth"))


def program():
    torch.export.save(torch.export.export(nn.Linear(1, 1), (torch.ones(1, 1),)), "f.pt2")
    Path("f.pt2").rename("f.pt")


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (program, "torch.export program"),
        (lambda: archive("m/data.pkl", "m/constants.pkl", "m/code/__torch__.py"), "TorchScript"),
        (lambda: archive("config.json", "model.weights.h5"), "zip archive"),
        (tar, "tar archive"),
        (lambda: write("f.pt", b"\x89HDF\r\n\x1a\n" + bytes(99)), "reads no other weights"),
        (lambda: write("f.pt", "\n<!DOCTYPE html>"), "web page"),
    ],
)
def test_a_whole_file_of_another_format_is_not_called_damaged(make, said):
    make()
    error = cyca("predict", "--ckpt", "f.pt", "--src", save("a.png"), status=1).stderr
    assert said in error and "Copy it again" not in error


def convolutions(*names):
    return {f"{name}.weight": torch.ones(4, 4, 3, 3) for name in names}


UNKNOWN_SEGMENTERS = {
    "smp": convolutions("encoder.conv1", "encoder.layer1.0.conv1", "decoder.blocks.0.conv1.0", "segmentation_head.0"),
    "home-made": convolutions("first", "middle", "classifier"),
    "with linear layers": {"mix.fc.weight": torch.ones(4, 4)} | convolutions("final"),
    "transformer": {"segformer.query.weight": torch.ones(4, 4)} | convolutions("decode_head.classifier"),
}


@pytest.mark.parametrize("name", UNKNOWN_SEGMENTERS)
def test_an_unknown_segmenter_is_blamed_and_not_the_data(name):
    path, src = saved(UNKNOWN_SEGMENTERS[name]), scenes("src", 2)
    if name == "transformer":
        path = write("f.safetensors", safetensors.torch.save(UNKNOWN_SEGMENTERS[name]))
    for command in "eval", "predict --out out", "export --out m.onnx", "adapt --tgt src --out m.safetensors":
        said = cyca(*command.split(), "--ckpt", path, "--src", src, status=1).stderr
        assert f"{path} is no segmenter" in said and "DeepLabV3" in said


def test_a_classifier_that_ends_in_a_convolution_can_still_be_named():
    path = saved(torchvision.models.squeezenet1_1(num_classes=2).state_dict())
    feeding = "--arch", "torchvision:squeezenet1_1", "--mean", 0, "--std", 1, "--size", 32
    assert report("predict", "--ckpt", path, "--src", bars("src", 1), *feeding)["label"] in "01"


def holding_itself():
    return b"}q\0(" + b"".join(text(str(index)) + b"h\0" for index in range(200)) + b"u"


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (old_dict({"w": old_tensor("0", 4, 1, [4], [1])}), "beyond its storage"),
        (old_dict({"w": old_tensor("0", 4, 0, [2, 2], [3, 1])}), "beyond its storage"),
        (old_dict({"w": old_tensor("0", 4, 3, [4], [-1])}), "out of range"),
        (old_dict({"w": old_tensor("0", 4, 0, [2**30, 2**30, 0], [0, 0, 0])}), "out of range"),
        (old_dict({"w": old_tensor("0", 4, 0, [1] * 9, [1] * 9)}), "too many axes"),
        (old_dict({"w": old_tensor("0", 4, 0, [2**30], [0])}), "far more weights"),
        (old_dict({"w": old_tensor("0", 2**35, 0, [4], [1])}), "cut short"),
        (b"Nr\xff\xff\xff\xff", "out of range"),
        (b"N" * 60_000, "millions of objects"),
        (old_tensor("0", 4, 0, [4], [1]) + holding_itself(), "millions of objects"),
    ],
    ids=range(10),
)
def test_sizes_offsets_strides_and_work_are_bounded(content, said, monkeypatch):
    monkeypatch.setattr(pickles, "MAX_STEPS", 50_000)
    assert said in cyca("info", old_file(content, {"0": torch.ones(4)}), status=1).stderr


def test_a_deeply_nested_key_is_passed_over():
    content = b"}(N" + b"\x85" * 200_000 + b"N" + text("w") + old_tensor("0", 4, 0, [4], [1]) + b"u"
    assert list(read_tensors(old_file(content, {"0": torch.ones(4)})).tensors) == ["w"]


def test_an_archive_that_unpacks_to_far_more_is_refused():
    with zipfile.ZipFile("f.pth", "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("m/data.pkl", bytes(2**20))
    assert "far more" in cyca("info", "f.pth", status=1).stderr


def tensors_or_refusal(path):
    try:
        tensors = read_tensors(path).tensors
    except CycaError as error:
        assert path.name in str(error) and len(str(error)) < 1000
    else:
        assert sum(tensor.clone().numel() for tensor in tensors.values()) <= 16 * path.stat().st_size
    assert not Path("ran").exists()


def changed(content, data):
    for _ in range(data.draw(st.integers(1, 3))):
        at, cut = data.draw(st.integers(0, len(content))), data.draw(st.sampled_from([0, 1, 1, 1, 4, 10**6]))
        content = (
            content[:at] + data.draw(st.binary(min_size=min(cut, 1), max_size=max(cut % 8, 1))) + content[at + cut :]
        )
    return content


@settings(max_examples=500)
@given(st.sampled_from(["before 1.6", "zip", "the pickle in the zip"]), st.data())
def test_any_damage_gives_tensors_or_a_refusal(part, data):
    state = {"net": {"weight": torch.ones(3, 4).T, "bias": nn.Parameter(torch.ones(3))}, "hook": Runs()}
    content = saved(state, part != "before 1.6").read_bytes()
    if part == "the pickle in the zip":
        with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile("f.pth", "w") as new:
            for name in old.namelist():
                new.writestr(name, changed(old.read(name), data) if name.endswith(".pkl") else old.read(name))
    else:
        write("f.pth", changed(content, data))
    tensors_or_refusal(Path("f.pth"))


PIECES = [opcode.code.encode("latin-1") for opcode in pickletools.opcodes if opcode.arg is None]
PIECES += [b"q\0", b"h\0", b"cos\nmkdir\n", text("ran"), number(-1), number(3), b"ccollections\nOrderedDict\n"]
SIZES = st.sampled_from([-1, 0, 1, 1, 2, 2, 3, 6, 2**31, 2**62])
TENSORS = st.builds(old_tensor, st.just("0"), st.just(6), SIZES, *[st.lists(SIZES, min_size=2, max_size=2)] * 2)


@settings(max_examples=400)
@given(st.lists(st.sampled_from(PIECES) | TENSORS, max_size=8), TENSORS)
def test_any_run_of_opcodes_gives_tensors_or_a_refusal(pieces, tensor):
    tensors_or_refusal(old_file(b"".join(pieces) + old_dict({"w": tensor}), {"0": torch.ones(6)}))
