import os
import signal

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # before anything imports ONNX Runtime

import fake_teachers
import foreign
import pytest
import timm
import torch
from hypothesis import HealthCheck, settings

from cyca.io.cache import cache_folder
from cyca.models.generators import ResnetGenerator
from cyca.teachers.foundation import Foundation

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored

# Workers and their subprocesses share the kernels that install.sh has compiled, though each has a cache of its own.
os.environ.setdefault("NUMBA_CACHE_DIR", str(cache_folder() / "kernels"))

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    os.environ["CYCA_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def teachers_offline(monkeypatch):
    monkeypatch.setattr(Foundation, "_fetched", fake_teachers.offline)


@pytest.fixture(autouse=True)
def small_inception(monkeypatch):
    monkeypatch.setattr("cyca.translation.inception.SIZE", (75, 75))


@pytest.fixture
def as_large_job(monkeypatch):
    """However few and small the images are, they take the routes of a large job."""
    monkeypatch.setattr("cyca.inference.speeds.Outlay.is_repaid_by", lambda self, work: True)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def network(in_empty_folder):
    """A small CycleGAN generator, saved as g.pth."""
    generator = foreign.resnet()
    torch.save(generator.state_dict(), "g.pth")
    return generator


@pytest.fixture
def pass_through(network, monkeypatch):
    """Stand in for the network alone: reading, scaling, padding, cropping and writing are the real ones."""
    from cyca.translation.runtime.features import Features

    def run(self, ops, x):
        return Features(x.shape, lambda start, stop: x.rows(start, stop) / x.gain) if isinstance(x, Features) else x

    monkeypatch.setattr(ResnetGenerator, "run", run)
    for name, channels in ("g.pth", 3), ("grey.pth", 1):  # without instance norm, the input keeps its mean
        torch.save(foreign.resnet(norm="none", channels=(channels, channels)).state_dict(), name)


@pytest.fixture
def backbones(monkeypatch):
    """Random weights in place of downloads."""
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained=False, **options: create(name, False, **options))
