"""The tuned path inside someone else's program."""

import functools
import importlib
import sys

import torch
from helpers import cyca, save

from cyca.translation.runtime import kernels

TRANSLATE = "translate", "--src", "a.png", "--ckpt", "g.pth", "--precision", "float32"


def test_the_calling_programs_precision_is_left_as_it_was(network, monkeypatch, request):
    save("a.png")
    for backend, precision in (torch.backends.cudnn.conv, "ieee"), (torch.backends.mkldnn.conv, "bf16"):
        request.addfinalizer(functools.partial(setattr, backend, "fp32_precision", backend.fp32_precision))
        backend.fp32_precision = precision
    convolve, seen = torch.nn.functional.conv2d, set()

    def watched(*arguments, **options):
        seen.add(torch.backends.mkldnn.conv.fp32_precision)
        return convolve(*arguments, **options)

    monkeypatch.setattr(torch.nn.functional, "conv2d", watched)
    cyca(*TRANSLATE, "--device", "cpu")
    assert seen == {"ieee"} and torch.backends.mkldnn.conv.fp32_precision == "bf16"


def test_kernels_that_do_not_load_are_announced(network, as_large_job, monkeypatch):
    save("a.png")
    importlib.import_module("cyca.translation.runtime.kernels.cpu")
    monkeypatch.setitem(sys.modules, "cyca.translation.runtime.kernels.cpu", None)
    monkeypatch.setattr(kernels, "_fused_if_working", kernels._fused_if_working.__wrapped__)
    assert "slower plain kernels" in cyca(*TRANSLATE, "--device", "cpu", "--quiet").stderr
