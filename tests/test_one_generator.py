"""Translators of one direction: `--arch redraw`, `--recipe cut`, and the copy of a `--teacher`."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import ROOT, cyca, distance, files, load, photo, psnr, report, same_weights, save, write
from test_generator_programs import generator as onnx_generator
from torch.nn import functional as F

from cyca.data.dataset import Dataset
from cyca.engine.crop_loader import CropLoader
from cyca.inference.precision import precisions
from cyca.methods.cut import Contrast, Cut
from cyca.methods.redrawing import price_of_change
from cyca.models.checkpoints.format import GeneratorCard, GeneratorCheckpoint
from cyca.models.generators import GeneratorShape, build_generator
from cyca.models.ops import PlainOps
from cyca.models.pruning import prune, pruned_shape
from cyca.models.textures import resnet18
from cyca.models.trunks import Trunk
from cyca.runtime.devices import choose_device
from cyca.translation import held_out, monitor

CPU = torch.device("cpu")


def train(*more, steps=4, config="batch_size = 1\ncrop = 32", out="g", **options):
    command = "train", "translator", "--src", "src", "--out", out, "--steps", steps
    return report(*command, "--config", write("c.toml", config), *more, **options)


@pytest.fixture
def photos():
    for seed in range(4):
        save(f"src/{seed}.png", photo(66, 80, seed=seed)), save(f"tgt/{seed}.png", photo(66, 80, seed=9 + seed) // 3)


def redraw(**shape):
    generator = build_generator(GeneratorShape(family="redraw", depth=1, norm="none", **shape)).initialise(0)
    torch.nn.init.normal_(generator.head.weight, std=0.03, generator=torch.Generator().manual_seed(0))
    return generator.requires_grad_(False)


@pytest.mark.parametrize("shape", [{"width": 32}, {"width": 8, "shrink": 2, "out_channels": 1}])
def test_a_redraw_generator_is_the_same_on_every_path(shape, as_large_job):
    generator, pixels = redraw(**shape), photo(160, 128)
    write("g.safetensors", GeneratorCheckpoint(generator, GeneratorCard(architecture=generator.shape)).to_bytes())
    expected = generator(torch.from_numpy(pixels).permute(2, 0, 1)[None] / 127.5 - 1)[0].permute(1, 2, 0)
    expected, _ = ((expected + 1) * 127.5).round().numpy(), save("a.png", pixels)
    assert np.abs(expected - pixels).mean() > 3 and report("info", "g.safetensors")["format_version"] == 5
    for precision in precisions(choose_device()):
        for more in (), ("--tile", 48):
            command = "translate", "--src", "a.png", "--ckpt", "g.safetensors", "--out", "b.png", "--overwrite"
            cyca(*command, "--precision", precision, *more)
            made = np.atleast_3d(load("b.png"))
            assert distance(made, expected) <= 1 if precision == "float32" else psnr(made, expected) > 35


def test_format_version_5_opens():
    cyca("translate", "--src", save("a.png"), "--ckpt", ROOT / "tests/formats/redraw-v5.safetensors", "--out", "b.png")
    assert distance(load("b.png"), load(ROOT / "tests/formats/redraw-v5.png")) <= 1


@pytest.mark.slow
def test_a_redraw_generator_is_exported():
    cyca("export", "--ckpt", ROOT / "tests/formats/redraw-v5.safetensors", "--out", "g.onnx")
    made = onnxruntime.InferenceSession("g.onnx").run(None, {"image": photo()[None]})[0][0]
    assert distance(made, load(ROOT / "tests/formats/redraw-v5.png")) <= 1


def test_the_trunk_is_resnet_18_away_from_the_borders(monkeypatch):
    network, x = resnet18(False), torch.rand(1, 3, 160, 160)
    for name, tensor in network.state_dict().items():
        tensor.uniform_(0.5, 1) if "bn" in name and tensor.is_floating_point() else None
    monkeypatch.setattr("cyca.models.textures.resnet18", lambda _: network)
    (trunk := Trunk()).load(True)
    seen = (x - torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)) / torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
    wanted = network.forward_intermediates(seen, [2], intermediates_only=True)[0]
    torch.testing.assert_close(
        trunk.run(PlainOps(), 2 * x - 1)[2][..., 8:12, 8:12], wanted[..., 8:12, 8:12], atol=1e-3, rtol=1e-3
    )


def test_redraw_keeps_its_best_generator_and_resumes(photos, backbones, monkeypatch):
    monkeypatch.setattr(monitor, "fault_of", lambda *_: (None, "is not judged"))
    scores, real = iter([0.1, 0.2, 0.9, 0.3, 0.3] * 2), held_out.Distance.__call__
    monkeypatch.setattr(held_out.Distance, "__call__", lambda *given: real(*given) | {"score": next(scores)})
    summary = train("--tgt", "tgt", "--arch", "redraw", "--device", "cpu")
    assert summary["best_step"] == 3 and summary["steps"] == 4 and files("g") == ["g_st.safetensors"]
    lines = list(map(json.loads, Path("g.run/log.jsonl").read_text().splitlines()))
    curve = {line["step"]: line["losses"] for line in lines if line["stage"] == "held out"}
    assert summary["kid_left"] == pytest.approx(curve[3]["kid_left"], abs=1e-4) and curve[3] != curve[4]

    def interrupt(watcher, position):
        if position.step == 2:
            raise KeyboardInterrupt

    command = "train", "translator", "--src", "src", "--tgt", "tgt", "--arch", "redraw", "--out", "h", "--steps", 4
    with monkeypatch.context() as patch:
        patch.setattr("cyca.engine.loop.SECONDS_BETWEEN_SAVES", 0), patch.setattr(monitor.Monitor, "saved", interrupt)
        cyca(*command, "--config", "c.toml", "--device", "cpu", status=130)
    cyca(*command, "--config", "c.toml", "--device", "cpu")
    assert same_weights("g/g_st.safetensors", "h/g_st.safetensors")


def test_a_change_costs_less_in_one_place_than_spread_out():
    gathered, spread = torch.zeros(2, 1, 3, 16, 16)
    gathered[..., :8, :8], spread[:] = 0.8, 0.2
    costs = [price_of_change(torch.zeros(1, 3, 16, 16), one).item() for one in (gathered, spread)]
    assert costs == pytest.approx([(np.log(9) + 3 * np.log(1.1)) / 4, np.log(3)], abs=2e-3)


def test_patch_nce_is_the_one_written_out_by_hand():
    torch.manual_seed(0)
    images = Dataset.holding(torch.zeros(2, 3, 32, 32, dtype=torch.uint8), torch.zeros(2).long())
    generator = build_generator(GeneratorShape(width=4, depth=2)).initialise(0)
    method = Cut(generator, [CropLoader(images, (32, 32), 2, 0)] * 2, Contrast(critic_width=4), CPU)
    x, y = torch.rand(2, 1, 3, 16, 16)  # with no more places than are drawn, all count
    found = []
    for project, *maps in zip(
        method.projections, *([one, *generator.encoding(PlainOps(), one)] for one in (x, y)), strict=True
    ):
        keys, queries = (F.normalize(project(one[0].flatten(1).T)) for one in maps)
        found.append(F.cross_entropy(queries @ keys.T / 0.07, torch.arange(len(keys))).item())
    assert method.patch_nce(x, y).item() == pytest.approx(np.mean(found), rel=1e-3)


def test_cut_writes_one_generator_and_sets_an_earlier_way_back_aside(photos, backbones, monkeypatch):
    monkeypatch.setattr(monitor, "fault_of", lambda *_: (None, "is not judged"))
    write("g/g_ts.safetensors", "of an earlier run")
    train("--tgt", "tgt", "--recipe", "cut", "--overwrite", steps=3)
    assert files("g") == ["g_st.safetensors"] and "contrastive" in Path("g.run/log.jsonl").read_text()


@pytest.mark.parametrize("options", [{}, {"blur_down": True, "blur_up": True}])
def test_pruning_finds_a_narrow_generator_inside_a_wide_one(options):
    """Each of the wide one's channels is there four times over, and its last block does nothing."""
    narrow, x = build_generator(GeneratorShape(width=8, depth=1, **options)).initialise(0), torch.rand(2, 3, 32, 32)
    wide = build_generator(GeneratorShape(width=32, depth=2, **options)).requires_grad_(False)
    for name, tensor in wide.state_dict().items():
        own = narrow.state_dict().get(name, torch.zeros_like(tensor))
        times = [many // few for many, few in zip(tensor.shape, own.shape, strict=True)]
        tensor.copy_(own.repeat(times) / (4 if name == "head.weight" else 1))
    prune(wide, student := build_generator(pruned_shape(wide)), x)
    assert student.shape == narrow.shape and narrow(x).std() > 0.1
    torch.testing.assert_close(student(x), wide(x), atol=0.01, rtol=0)


@pytest.mark.slow
def test_a_copy_comes_closer_to_its_teacher_on_other_images(network, monkeypatch):
    for seed in range(12):
        save(f"src/{seed}.png", photo(66, 80, seed=seed))
    monkeypatch.setattr(monitor, "fault_of", lambda *_: (None, "is not judged"))
    found = []
    for ckpt, steps in ("g.pth", 0), ("g/g_st.safetensors", 1), ("g/g_st.safetensors", 100):
        summary = steps and train("--teacher", "g.pth", steps=steps, config="")
        cyca(
            "translate", "--src", save("a.png", photo(66, 80, seed=20)), "--ckpt", ckpt, "--out", "b.png", "--overwrite"
        )
        found.append(load("b.png"))
    assert psnr(found[2], found[0]) > psnr(found[1], found[0]) + 0.5
    assert "On images that it trained on" in summary["reason"]
    assert summary["psnr"] == pytest.approx(psnr(found[2], found[0]), abs=1.5)


@pytest.mark.parametrize("side", [32, 70])
def test_a_program_is_copied_at_its_own_depth(side, backbones, monkeypatch):
    monkeypatch.setattr(monitor, "fault_of", lambda *_: (None, "is not judged"))
    onnx_generator("y = Neg (x)", "N, 1, H, W")
    for seed in range(2):
        save(f"src/{seed}.png", photo(side, side, 1, seed).astype(np.uint16) * 16)
    train("--teacher", "g.onnx", "--range", "0:4095", steps=2)
    card = report("info", "g/g_st.safetensors")
    assert card["architecture"]["out_channels"] == 1 and card["preprocessing"]["output_range"] == [0, 4095]


@pytest.mark.slow
@pytest.mark.parametrize("left", [0.2, 0.8])
def test_light_names_redraw_where_it_leaves_most_of_the_distance(left, backbones, monkeypatch):
    """A backbone with random weights cannot tell what is left."""
    monkeypatch.setattr(monitor, "fault_of", lambda *_: (None, "is not judged"))
    monkeypatch.setattr(held_out.Distance, "__call__", lambda _, made: {"kid_left": left})
    for seed in range(20):
        save(f"src/{seed}.png", photo(66, 66, seed=seed)), save(f"tgt/{seed}.png", photo(66, 66, seed=20 + seed) // 2)
    summary = train("--tgt", "tgt", steps=20, config="batch_size = 2\ncrop = 32\nregions = 2")
    assert summary["kid_left"] == left and ("--arch redraw" in summary["reason"]) == (left > 0.5)


def test_options_that_do_not_go_together_are_named(photos, network):
    command = "train", "translator", "--src", "src", "--out", "g"
    for more, said in (
        ((), "--teacher"),
        (("--tgt", "tgt", "--teacher", "g.pth"), "either"),
        (("--teacher", "g.pth", "--recipe", "cut"), "Drop --recipe"),
        (("--teacher", "none.pth"), "missing"),
        (("--tgt", "tgt", "--trust"), "no effect"),
        (("--tgt", "tgt", "--recipe", "cut", "--arch", "light"), "does not train a light"),
        (("--tgt", "tgt", "--recipe", "cyclegan", "--arch", "redraw"), "does not train a redraw"),
    ):
        assert said in cyca(*command, *more, status=2).stderr
