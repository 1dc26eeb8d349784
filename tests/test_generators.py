"""Other people's generators, on every fast path."""

import json
from pathlib import Path

import foreign
import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import ROOT, cyca, distance, load, photo, psnr, records, save, write
from hypothesis import given
from hypothesis import strategies as st

from cyca.inference.precision import precisions
from cyca.models.checkpoints.format import load_generator
from cyca.runtime.devices import choose_device
from cyca.translation.runtime import translator
from cyca.translation.runtime.fused import FusedOps
from cyca.translation.runtime.kernels import kernels_for, plain

pytestmark = pytest.mark.usefixtures("as_large_job")
DEVICE = choose_device()
TRANSFORMS = {
    "9 blocks": lambda: foreign.resnet(9),
    "6 blocks, grey": lambda: foreign.resnet(6, channels=(1, 1)),
    "grey to colour": lambda: foreign.resnet(channels=(1, 3)),
    "batch norm, dropout": lambda: foreign.resnet(norm="batch", dropout=True),
    "dropout": lambda: foreign.resnet(dropout=True),
    "CUT": lambda: foreign.resnet(blur_down=True, blur_up=True),
    "CUT, plain up": lambda: foreign.resnet(blur_down=True),
    "CUT, plain down": lambda: foreign.resnet(blur_up=True, norm="batch"),
    "U-Net 128": lambda: foreign.unet(7),
    "U-Net 256, instance norm": lambda: foreign.unet(8, norm="instance", channels=(3, 1)),
}


def translate(pixels, *more, ckpt="g.pth", precision="float32"):
    data = save("a.png", pixels).read_bytes()
    result = cyca("translate", "--src", "-", "--ckpt", ckpt, "--precision", precision, *more, stdin=data)
    return load(write("b.png", result.stdout_bytes))


@pytest.mark.parametrize("family", TRANSFORMS)
def test_family_matches_the_network_that_wrote_it(family, monkeypatch):
    network = TRANSFORMS[family]()
    torch.save(network.state_dict(), "g.pth")
    pixels = photo(150, 203, channels=1 if "grey" in family else 3)
    expected = foreign.run(network, pixels, {"U-Net 128": 128, "U-Net 256": 256}.get(family[:9], 4))
    assert expected.std() > 2
    assert distance(translate(pixels), expected) <= 1
    assert distance(translate(pixels, "--tile", 48), expected) <= 1
    assert psnr(np.atleast_3d(translate(pixels, precision="auto")), expected) >= 45
    for precision in precisions(DEVICE)[:-1]:
        for tiling in (), ("--tile", 100):
            assert psnr(np.atleast_3d(translate(pixels, *tiling, precision=precision)), expected) >= 35
    cyca("export", "--ckpt", "g.pth", "--out", "g.safetensors")
    monkeypatch.setenv("CYCA_KERNELS", "plain")
    assert distance(translate(pixels, ckpt="g.safetensors"), expected) <= 1


def test_tiny_images_skip_the_coarse_precisions(network):
    assert (
        distance(
            translate(photo(32, 32), "--device", "cpu", precision="auto"), translate(photo(32, 32), "--device", "cpu")
        )
        == 0
    )


def test_batch_norm_on_each_images_statistics():
    network = foreign.unet(7)
    torch.save(network.state_dict(), "g.pth")
    assert (
        distance(translate(photo(128, 256), "--batch-norm", "image"), foreign.run(network.train(), photo(128, 256)))
        <= 1
    )


def old_instance_norm(weights):
    for norm in "model.2", "model.10.conv_block.2", "model.10.conv_block.6":
        weights |= {f"{norm}.running_mean": torch.rand(8), f"{norm}.running_var": torch.rand(8)}
    return weights | {"model.2.num_batches_tracked": torch.tensor(0)}


def prefixed(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        old_instance_norm,
        lambda weights: prefixed("module.", weights),
        lambda weights: {"model": prefixed("_orig_mod.module.", weights), "epoch": 3},
        lambda weights: {"state_dict": prefixed("model.", weights) | {"netD.model.0.weight": torch.ones(1)}},
        lambda weights: {"state_dict": foreign.resnet(seed=1).state_dict(), "state_dict_ema": weights},
        lambda weights: {name: tensor.double() for name, tensor in weights.items()},
    ],
)
def test_wrapped_and_old_keys(network, wrap):
    torch.save(wrap(dict(network.state_dict())), "g.pth", _use_new_zipfile_serialization=wrap is not old_instance_norm)
    assert distance(translate(photo()), foreign.run(network, photo())) <= 1


def test_foreign_safetensors_and_a_file_saved_on_a_gpu(network, monkeypatch):
    safetensors.torch.save_file(network.state_dict(), "theirs.safetensors")
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        torch.save(network.state_dict(), "gpu.pth")
    assert b"cuda:3" in Path("gpu.pth").read_bytes()
    for ckpt in "theirs.safetensors", "gpu.pth":
        assert distance(translate(photo(), ckpt=ckpt), foreign.run(network, photo())) <= 1


def test_two_generators_in_one_file_need_a_key(network):
    torch.save({"netG_T2S": foreign.resnet(seed=1).state_dict(), "netG_S2T": network.state_dict()}, "g.pth")
    assert "netG_T2S, netG_S2T" in cyca("info", "g.pth", status=1).stderr
    assert distance(translate(photo(), "--key", "netG_S2T"), foreign.run(network, photo())) <= 1


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda w: {"encoder.weight": torch.ones(4, 2)}, "encoder.weight [4, 2]"),
        (lambda w: {f"model.{index}.weight": torch.ones(1, 1, 4, 4) for index in (0, 2, 5, 8, 11)}, "discriminator"),
        (lambda w: {name: t for name, t in w.items() if name != "model.7.bias"}, "model.7.bias is missing"),
        (lambda w: w | {"model.30.weight": torch.ones(2, 2, 1, 1)}, "model.30.weight is unexpected"),
        (lambda w: w | {"model.4.weight": w["model.4.weight"] * torch.nan}, "NaN"),
        (lambda w: foreign.resnet(channels=(300, 3)).state_dict(), "in_channels 300"),
        (lambda w: torch.nn.Sequential(), "container.Sequential"),
        (lambda w: [1, 2], "no named tensors"),
    ],
)
def test_anything_else_is_refused_with_what_was_found(network, change, said):
    torch.save(change(dict(network.state_dict())), "g.pth")
    save("src/a.png")
    assert said in cyca("translate", "--src", "src", "--ckpt", "g.pth", status=1).stderr
    assert not Path("src-translated").exists()


@pytest.mark.parametrize("content", [b"", b"<html>", b"version https://git-lfs.github.com/spec/v1", b"PK\3\4cut"])
def test_broken_checkpoint(content):
    assert "g.pth" in cyca("info", write("g.pth", content), status=1).stderr


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"format_version": 99}, "Upgrade"),
        ({"architecture": {"width": 10**9}}, "width"),
        ({"architecture": {"width": 1024}}, "stem.weight"),
    ],
)
def test_metadata_is_checked_before_anything_is_built(network, change, said):
    checkpoint = load_generator(Path("g.pth"))
    metadata = {"cyca": json.dumps(checkpoint.card.model_dump() | change)}
    safetensors.torch.save_file(checkpoint.network.state_dict(), "g.safetensors", metadata)
    assert said in cyca("info", "g.safetensors", status=1).stderr


def test_version_1_generator_still_opens():
    stored = ROOT / "tests/formats"
    assert records(cyca("info", stored / "generator-v1.safetensors", "--json"))[0]["architecture"]["depth"] == 1
    assert (
        distance(translate(photo(), ckpt=stored / "generator-v1.safetensors"), load(stored / "generator-v1.png")) <= 1
    )


def test_tiles_share_the_whole_images_statistics(network, monkeypatch):
    pixels = photo(512, 512) // 4
    pixels[:, 256:] += 180
    pixels[256:] += 10
    whole = translate(pixels)
    assert distance(translate(pixels, "--tile", 128), whole) <= 1
    monkeypatch.setattr(translator, "CPU_BUDGET", 600_000)  # tiles by itself, and keeps maps on disk
    assert distance(translate(pixels), whole) <= 1


def test_running_out_of_memory_retries_in_tiles(network, monkeypatch):
    def fail(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(FusedOps, "realise", fail)
    assert distance(translate(photo(200, 300)), foreign.run(network, photo(200, 300))) <= 1
    monkeypatch.setattr(translator.TiledOps, "realise", fail)
    assert "out of memory" in cyca("translate", "--src", "a.png", "--ckpt", "g.pth", status=1).stderr


@pytest.mark.parametrize("precision", precisions(DEVICE))
def test_neighbours_in_a_batch_change_nothing(network, precision):
    for index in range(8):
        save(f"src/{index}.png", photo(*[(40, 40), (64, 90)][index > 4], seed=index) // (index + 1))
    for out, more in ("one", "0.png"), ("two", "0.png"), ("all", "*"):
        cyca("translate", "--src", "src", "--ckpt", "g.pth", "--out", out, "--include", more, "--precision", precision)
    assert Path("one/0.png").read_bytes() == Path("two/0.png").read_bytes()
    assert distance(load("one/0.png"), load("all/0.png")) <= (1 if precision == "float32" else 3)


@pytest.mark.skipif(len(precisions(DEVICE)) == 1, reason="this device has float32 alone")
def test_sensitive_generator_steps_up(network):
    network.model[-2].weight.data *= 2000
    torch.save(network.state_dict(), "g.pth")
    expected = foreign.run(network, photo(64, 64))
    assert psnr(translate(photo(64, 64), precision=precisions(DEVICE)[0]), expected) < 45
    assert psnr(translate(photo(64, 64), precision="auto"), expected) >= 45


@given(
    shape=st.tuples(st.integers(1, 2), st.integers(4, 9), st.integers(4, 70), st.sampled_from([3, 64, 96])),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    pad=st.sampled_from([0, 1, 3]),
    slope=st.sampled_from([0.0, 0.2, 1.0]),
    adds=st.booleans(),
)
def test_fused_kernels_match_the_plain_ones(shape, dtype, pad, slope, adds):
    fused = kernels_for(DEVICE)
    if fused is plain:
        pytest.skip("no fused kernels on this machine")
    torch.manual_seed(0)
    x, skip = (torch.randn(2, *shape, device=DEVICE) + 5).to(dtype)
    moments, learned = plain.row_moments(x), torch.randn(2, shape[3], device=DEVICE)
    torch.testing.assert_close(fused.row_moments(x), moments, atol=1e-4, rtol=1e-4)
    affine = plain.standardising_affine(moments, learned, 1e-5)
    torch.testing.assert_close(fused.standardising_affine(moments, learned, 1e-5), affine, atol=1e-4, rtol=1e-4)
    outs = torch.zeros(2, shape[0], shape[1] + 2 * pad, shape[2] + 2 * pad, shape[3] + 8, dtype=dtype, device=DEVICE)
    for kernels, out in zip((plain, fused), outs, strict=True):
        kernels.activate(x, affine, slope, out, 8, skip if adds else None)
    torch.testing.assert_close(outs[1], outs[0], atol=1e-4, rtol=1e-2 if dtype == torch.bfloat16 else 1e-4)


@pytest.mark.parametrize(("inputs", "outputs", "factor"), [(3, 3, 4), (1, 3, 12), (3, 1, 8), (1, 1, 4)])
def test_fused_repainting_equals_plain(inputs, outputs, factor):
    torch.manual_seed(0)
    x, coefficients = (
        torch.rand(2, inputs, 13, 5 * factor) * 2 - 1,
        torch.randn(2, 3, 5, (inputs + 2) * outputs + 2) / 5,
    )
    coefficients[..., -2:] *= 15  # as far as the gains level out
    arguments = x, 3, coefficients, torch.linspace(0, 2, 8), outputs
    fused = kernels_for(torch.device("cpu")).repaint(*arguments)
    torch.testing.assert_close(fused, plain.repaint(*arguments), atol=1e-4, rtol=0)
