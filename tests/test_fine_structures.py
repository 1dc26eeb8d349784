"""The segmenter that sees every pixel, and its loss."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import cyca, load, report, save, scenes, write

from cyca.engine.run import Run
from cyca.io.pixels import WAYS, turned
from cyca.models.checkpoints.format import load_own_model
from cyca.models.labeler import Labeler
from cyca.tasks.segmentation import TASK

NETWORK = "--arch", "vit_tiny_patch16_224", "--size", "64x48"
QUICK = 'pretrained = false\ntrained_gmacs = 0\naugmentations = ["flip"]\nbatch_size = 2\n'


def threads(folder, count, seed=0):
    """Dark lines of one pixel on grainy ground."""
    random, (y, x) = np.random.default_rng(seed), np.mgrid[:48, :64]
    for index in range(count):
        mask = np.zeros((48, 64), np.uint8)
        for row, slope in zip(random.uniform(5, 43, 3), random.uniform(-0.7, 0.7, 3), strict=True):
            mask[y == np.round(row + slope * (x - 32))] = 1
        pixels = np.array([(170, 120, 90), (110, 70, 60)])[mask] + random.normal(0, 6, (48, 64, 3))
        save(f"{folder}/images/{index}.png", pixels.clip(0, 255).astype(np.uint8))
        save(f"{folder}/masks/{index}.png", 255 * mask)
    return folder


def train(src, steps, out="m.safetensors"):
    cyca("train", "model", "--src", src, "--out", out, "--steps", steps, "--config", write("c.toml", QUICK), *NETWORK)
    return load_own_model(Path(out))


def dice(ckpt, src):
    return min(report("eval", "--ckpt", ckpt, "--src", src)["dice"].values())


def test_lines_of_one_pixel_are_learnt_adapted_and_written_as_the_source_has_them():
    checkpoint = train(threads("src", 6), 50)
    assert json.loads(checkpoint.card.model_dump_json())["format_version"] == 4
    assert dice("m.safetensors", threads("test", 3, seed=1)) > 0.9
    command = "adapt", "--ckpt", "m.safetensors", "--src", "src", "--tgt", threads("tgt", 4, seed=2)
    report(*command, "--out", "a.safetensors", "--steps", 6, "--config", write("c.toml", f"{QUICK}guard = false"))
    assert dice("a.safetensors", "tgt") > 0.9
    cyca("predict", "--ckpt", "m.safetensors", "--src", "test/images", "--out", "out", "--mask-values", "source")
    assert np.unique(load("out/0.png")).tolist() == [0, 255]
    assert Labeler(checkpoint.network, (32, 32))(torch.zeros(1, 3, 32, 32)).shape == (1, 2, 32, 32)


@pytest.mark.slow
def test_the_onnx_file_draws_them_too():
    train(threads("src", 6), 50), cyca("export", "--ckpt", "m.safetensors", "--out", "m.onnx")
    assert dice("m.onnx", "src") == pytest.approx(dice("m.safetensors", "src"), abs=0.005)


@pytest.mark.slow
def test_broad_shapes_get_the_plain_decoder_and_so_does_a_run_that_began_with_it(monkeypatch):
    assert not train(scenes("broad", 3), 1, "b.safetensors").network.sees_every_pixel
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(Run, "began_with", lambda *_: False)
        train(threads("src", 3), 1)
    assert not train("src", 2).network.sees_every_pixel


def test_cached_cells_turn_with_the_pixels_that_are_folded_into_them():
    model = train(threads("src", 2), 1).network
    model.freeze(0)
    cells = model.frozen_forward(torch.rand(1, 3, *model.preprocessing.size))
    found = [model.maps(model.turned_cells(cells[0], way)[None]) for way in range(WAYS)]
    for way, maps in enumerate(found):
        assert all(one.equal(turned(plain, way)) for one, plain in zip(maps, model.maps(cells), strict=True))
    assert len({maps[-1].flatten()[:9].sum().item() for maps in found}) == WAYS


def test_the_dice_loss_is_the_one_written_out_by_hand():
    shares = torch.tensor([[0.7, 0.2, 0.1], [0.5, 0.4, 0.1], [0.1, 0.8, 0.1], [0.3, 0.3, 0.4]])
    loss = TASK.objective.overlap(shares.log().T.reshape(1, 3, 2, 2), torch.tensor([[[0, 0], [1, 255]]]))
    first, second = (2 * 1.2 + 1) / (1.3 + 2 + 1), (2 * 0.8 + 1) / (1.4 + 1 + 1)  # the third class is not shown
    assert loss.item() == pytest.approx(1 - (first + second) / 2)
