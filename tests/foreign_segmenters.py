"""Small segmenters of other libraries, made and run with those libraries alone."""

from pathlib import Path

import numpy as np
import torch
from helpers import cyca, load, save, scenes, write
from torch import nn
from torch.nn import functional as F

MEAN, STD = 0.5, 0.25
STATED = "--mean", MEAN, "--std", STD
NAMES = ["ground", "box", "disc"]
QUICK = "augmentations = []\nbatch_size = 2\nguard = false\nlearning_rate = 1e-4\n"


def smp_model(decoder="Unet", encoder="mobilenet_v2", **options):
    import segmentation_models_pytorch as smp

    torch.manual_seed(0)
    return getattr(smp, decoder)(encoder, encoder_weights=None, **{"classes": 3} | options)


def small_unet(**options):
    return smp_model(encoder_depth=3, decoder_channels=(16, 16, 16), **options)


def binary_scenes(folder, grey=False, size=(64, 64)):
    """The box alone is marked, in white."""
    scenes(folder, 3, size), Path(folder, "classes.txt").unlink()
    for path in Path(folder, "masks").iterdir():
        save(path, (load(path) == 1).astype(np.uint8) * 255)
    for path in Path(folder, "images").iterdir() if grey else ():
        save(path, load(path)[..., 0])
    return folder


def stacked(folder):
    return torch.tensor(np.stack([np.atleast_3d(load(path)) for path in sorted(Path(folder).glob("*.png"))]))


def images_in(folder):
    return (stacked(f"{folder}/images").permute(0, 3, 1, 2) / 255 - MEAN) / STD


def outputs_of(network, x):
    found = network(x)
    found = found[0] if isinstance(found, tuple) else found
    found = found.get("logits", found.get("out")) if isinstance(found, dict) else found
    return F.interpolate(found, x.shape[2:], mode="bilinear")


@torch.no_grad()
def fitted(network, last, folder):
    """With the batch statistics of a folder of `scenes`, and a `last` layer that fits its masks."""
    x, masks, seen = images_in(folder), stacked(f"{folder}/masks").permute(0, 3, 1, 2), []
    for module in network.eval().modules():
        if isinstance(module, nn.BatchNorm2d):
            module.train().momentum = None
    network(x)
    with last.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        network.eval()(x)
    rows = F.unfold(seen[0], last.kernel_size, padding=last.padding).mT.flatten(0, 1).double()
    rows, labels = F.pad(rows, (0, 1), value=1), F.interpolate(masks, seen[0].shape[2:], mode="nearest-exact")
    wanted = (labels.reshape(-1, 1) == torch.tensor([0, 1, 2] if last.out_channels == 3 else [255])) * 2.0 - 1
    evened = rows / labels.flatten().bincount()[labels.flatten().long(), None].clamp(min=30)
    gram = evened.T @ rows
    ridge = 1e-2 * gram.diagonal()[:-1].mean() * torch.eye(len(gram))
    solved = torch.linalg.solve(gram + ridge, evened.T @ wanted.double())
    last.weight.copy_(solved[:-1].T.reshape(last.weight.shape)), last.bias.copy_(solved[-1])
    return network


@torch.no_grad()
def assert_segments_as(network, ckpt, *options, src="src", threshold=0.0):
    """`predict` gives the masks that the library does."""
    command = "predict", "--ckpt", ckpt, "--src", f"{src}/images", "--out", "out", "--overwrite"
    cyca(*command, "--precision", "float32", *options)
    outputs = outputs_of(network.eval(), images_in(src))
    expected = outputs.argmax(1) if outputs.shape[1] > 1 else (outputs[:, 0] > threshold).long()
    assert len(expected.unique()) > 1
    assert (stacked("out")[..., 0] == expected).float().mean() > 0.995


def trained_on(ckpt, *options, command="adapt --tgt src/images", config="", out="a.safetensors"):
    settings = "--steps", 2, "--config", write("c.toml", QUICK + config), "--out", out
    cyca(*command.split(), "--src", "src", "--ckpt", ckpt, *settings, *options)
    return out
