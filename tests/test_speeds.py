"""When the compiled kernels are used, where they are kept, and what is remembered of them."""

import errno
import logging

import pytest
import torch
from helpers import write

from cyca.inference import forward, speeds
from cyca.inference.precision import precisions
from cyca.inference.speeds import CPU, Outlay, Way, fastest_first
from cyca.models.backbones import architecture_named
from cyca.models.base import make_preprocessing
from cyca.models.checkpoints.format import ModelCard, ModelCheckpoint, build_model
from cyca.models.compiled import store
from cyca.models.compiled.launch import kernel

WAYS = [Way("int16", True), Way("float32")]


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("CYCA_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("NUMBA_CACHE_DIR")
    store.kernel_folder.cache_clear()
    yield tmp_path / "cache"
    store.kernel_folder.cache_clear()


def doubled(value):
    return 2 * value


def test_only_a_job_that_repays_it_waits_for_compiling(empty_cache, monkeypatch, caplog):
    monkeypatch.setattr(speeds, "log", logging.getLogger("watched"))
    caplog.set_level(logging.INFO, "watched")
    cold = Outlay(10, 1000)
    assert not cold.is_repaid_by(9) and not caplog.messages
    assert not cold.is_repaid_by(10) and not cold.is_repaid_by(1000) and cold.is_repaid_by(1e6)
    assert len(caplog.messages) == 1 and "cyca.cli.compile" in caplog.text
    for name in "direct", "winograd":
        write(store.kernel_folder() / f"compiled/{name}._convolve.nbi", b"")
    assert Outlay(10, 1000).is_repaid_by(10)
    assert not cold.is_repaid_by(10), "a job keeps its choice"


def test_kernels_are_kept_in_the_cache(empty_cache):
    assert kernel(doubled)(2) == 4 and list(empty_cache.glob("kernels/*/*/test_speeds.doubled*.nbi"))


def test_a_full_disk_does_not_stop_a_kernel(empty_cache, monkeypatch):
    def fail(*names):
        raise OSError(errno.ENOSPC, "No space left on device")

    compiled = kernel(doubled)
    monkeypatch.setattr("os.replace", fail)
    assert compiled(2) == 4 and not list(empty_cache.rglob("*.nbi"))


def test_without_a_cache_kernels_still_run_and_nothing_is_timed(empty_cache):
    write(empty_cache, b"a file is in its place")
    assert kernel(doubled)(2) == 4 and not store.are_compiled()
    assert fastest_first("work", WAYS, pytest.fail) == WAYS


def test_a_measurement_is_made_once(empty_cache, monkeypatch):
    monkeypatch.setattr(speeds, "seconds_of", lambda way: 2 if way.compiled else 1)
    assert fastest_first("work", WAYS, lambda way: way) == fastest_first("work", WAYS, pytest.fail) == WAYS[::-1]
    write(next(empty_cache.glob("speeds/*.json")), b"{")
    assert fastest_first("work", WAYS, lambda way: way) == WAYS[::-1]


@pytest.mark.skipif("int16" not in precisions(CPU), reason="this processor has no fast int16")
@pytest.mark.parametrize(("arch", "side"), [("resnet10t", 64), ("test_vit", 160)])
@torch.no_grad()
def test_a_long_job_takes_the_kernels_unless_they_are_inexact(arch, side, as_large_job, monkeypatch):
    torch.manual_seed(0)
    preprocessing = make_preprocessing(3, size=(side, side), mean=[0.5], std=[0.25])
    card = ModelCard(architecture=architecture_named(arch), preprocessing=preprocessing, classes=list("abcde"))
    model = build_model(card).eval()
    model.head.weight.normal_()
    x = model.example(3)
    expected = model(x)
    monkeypatch.setattr(forward, "fastest_first", lambda subject, ways, trial_of: ways)
    logits = forward.Forward(ModelCheckpoint(model, card), CPU, "auto")
    logits.images = 100
    assert 0 < (logits(x) - expected).norm() < 0.002 * expected.norm() and logits.way == WAYS[0]
    monkeypatch.setattr("cyca.models.integer_layers.LARGEST_ERROR", 0)
    logits.way = None
    assert logits(x).shape == expected.shape and not logits.way.compiled
