"""Generators of architectures that cyca does not know, and the Inception distances."""

import numpy as np
import onnx
import pytest
import torch
from helpers import cyca, distance, load, photo, report, save
from onnx.parser import parse_model

from cyca.translation.inception import fid, kid

POOLED = """small = AveragePool <kernel_shape = [4, 4], strides = [4, 4]> (x)
    scales = Constant <value = float[4] {1, 1, 4, 4}> ()
    large = Resize (small, , scales)
    both = Add (large, x)
    own = Sub (both, large)
    y = Neg (own)"""


def generator(body, shape="N, 3, H, W", kind="float", outputs="y"):
    returns = ", ".join(f"{kind}[{shape}] {name}" for name in outputs)
    header = '<ir_version: 9, opset_import: ["" : 18]>'
    onnx.save(parse_model(f"{header} g ({kind}[{shape}] x) => ({returns}) {{ {body} }}"), "g.onnx")


def inverse(top, kind="float"):
    return f"top = Constant <value = {kind} {{{top}}}> ()\n y = Sub (top, x)"


def translate(*more, ckpt="g.onnx", **options):
    return cyca("translate", "--src", "src", "--ckpt", ckpt, "--out", "out", *more, **options)


@pytest.mark.parametrize(
    ("body", "options"),
    [
        ("y = Neg (x)", {}),
        (POOLED, {}),  # it takes multiples of 4 alone
        ("y = Neg (x)", {"shape": "2, 3, 16, 20"}),
        (inverse(1), {"shape": "N, H, W, 3"}),
        (inverse(255), {"shape": "1, 3, H, W"}),
        (inverse(255, "uint8"), {"shape": "N, H, W, 3", "kind": "uint8"}),
    ],
)
def test_any_onnx_generator_translates_at_the_images_own_size(body, options):
    generator(body, **options)
    save("src/a.png", photo(37, 53)), save("src/b.png", photo(3, 9))
    translate()
    assert all(distance(load(f"out/{name}.png"), 255 - load(f"src/{name}.png")) == 0 for name in "ab")
    assert "Nothing to do" in translate().stderr


def test_what_a_trial_cannot_tell_is_stated():
    save("src/a.png")
    generator("y = Mul (x, x)\n z = Neg (x)", outputs="yz")
    assert "y, z" in translate(status=2).stderr
    translate("--key", "y", "--values", "0:1")
    assert distance(load("out/a.png"), (photo() / 255) ** 2 * 255) <= 0.51
    assert "no effect" in translate("--key", "y", "--tile", 128, status=2).stderr
    generator("y = GlobalAveragePool (x)")
    assert "does not translate images" in translate(status=1).stderr


def test_a_torch_export_generator_needs_trust(network):
    torch.export.save(torch.export.export(network.eval(), (torch.zeros(1, 3, 24, 32),)), "g.pt2")
    save("src/a.png")
    assert "--trust" in translate(ckpt="g.pt2", status=1).stderr
    translate("--trust", ckpt="g.pt2"), cyca("translate", "--src", "src", "--ckpt", "g.pth", "--out", "known")
    assert distance(load("out/a.png"), load("known/a.png")) <= 1


def test_eval_finds_a_perfect_translation_at_no_distance(backbones):
    generator("y = Neg (x)")
    for seed in range(2):
        save(f"src/{seed}.png", photo(seed=seed)), save(f"tgt/{seed}.png", 255 - photo(seed=seed))
    scores = report("eval", "--ckpt", "g.onnx", "--values", "-1:1", "--src", "src", "--tgt", "tgt")
    assert scores["fid"] < 1e-6 * scores["fid_before"] and scores["fid_floor"] is None
    assert scores["fid_network"] == "timm/inception_v3.tv_in1k"


def test_fid_and_kid_are_those_written_out_by_hand():
    random = np.random.default_rng(0)
    a, b = random.normal(0, 1, (30, 5)), random.normal(0.3, 2, (20, 5))
    one, other = np.cov(a.T), np.cov(b.T)
    root = np.sqrt(np.linalg.eigvals(one @ other).real).sum()
    wanted = np.square(a.mean(0) - b.mean(0)).sum() + np.trace(one + other) - 2 * root
    assert fid(torch.tensor(a), torch.tensor(b)) == pytest.approx(wanted)

    def mean(xs, ys):
        return np.mean(
            [(x @ y / 5 + 1) ** 3 for i, x in enumerate(xs) for j, y in enumerate(ys) if xs is not ys or i != j]
        )

    assert kid(torch.tensor(a), torch.tensor(b)) == pytest.approx(mean(a, a) + mean(b, b) - 2 * mean(a, b))
