"""Registries, profiles and settings: what is declared is there, and has an effect."""

import importlib
import pkgutil

import pytest
from helpers import bars, report, scenes, write

import cyca as api
from cyca.config import registry
from cyca.config.schema import Settings
from cyca.methods.adda import Adversarial
from cyca.methods.cyclegan import Translation
from cyca.methods.mada import MadaSettings
from cyca.methods.mean_teacher import MeanTeacherSettings
from cyca.methods.self_training import SelfTrainingSettings
from cyca.methods.supervised import Supervision

QUICK = {"batch_size": 4, "augmentations": ["tone"], "guard": False}


def test_every_registry_entry_loads():
    tables = [table for table in vars(registry).values() if isinstance(table, registry.Registry)]
    assert len(tables) > 5 and all(table.load(name) for table in tables for name in table)
    for kind in registry.FORMATS.values():
        codec = importlib.import_module(f"cyca.io.formats.{kind.codec}")
        assert callable(codec.read) and callable(codec.write)


def test_no_package_hides_a_public_function():
    for module in pkgutil.iter_modules(api.__path__, "cyca."):
        if module.ispkg:
            importlib.import_module(module.name)
    assert all(callable(getattr(api, name)) for name in api.__all__)


def test_a_dry_run_prints_the_stages_that_apply():
    command = "adapt", "--src", bars("src", 2), "--tgt", bars("tgt", 2), "--out", "m.safetensors", "--dry-run"
    stages = report(*command, "--recipe", "cycada")["stages"]
    assert list(stages) == ["prepare", "source", "keep", "translator", "translated", "adapt", "select"]
    assert "30% of the budget" in stages["source"]
    assert list(report(*command)["stages"]) == ["prepare", "source", "keep", "adapt", "select"]


def test_the_profile_and_not_the_device_decides_what_is_trained(backbones):
    command = "train", "translator", "--src", scenes("src", 2, (72, 96)), "--tgt", "src", "--out", "g", "--dry-run"
    networks = [
        report(*command, "--recipe", "cyclegan", "--config", write("c.toml", f'profile = "{name}"'))["network"]
        for name in ("cpu", "cuda")
    ]
    assert "9" in networks[1] and networks[0] != networks[1]
    options = {"arch": "resnet10t", "size": "64", "steps": 2, "config": QUICK | {"profile": "cuda"}}
    assert api.adapt("src", "src/images", "m.safetensors", **options)["stages"] == {"source": "done", "adapt": "done"}


@pytest.mark.parametrize(
    ("kind", "command", "config"),
    [
        (Supervision, "train_model", QUICK | {"batch_size": 8}),
        (MadaSettings, "train_model", QUICK | {"recipe": "mada", "autoencoder_steps": 2, "ascent_steps": 1}),
        (Adversarial, "adapt", QUICK | {"recipe": "adda", "sharing": "partly"}),
        (SelfTrainingSettings, "adapt", QUICK),
        (MeanTeacherSettings, "adapt", QUICK),
        (Translation, "train_translator", {"batch_size": 2, "critic_width": 4, "recipe": "cyclegan"}),
    ],
)
def test_every_setting_is_read_or_else_reported_as_unused(kind, command, config, monkeypatch):
    read, used = set(), []

    def note(settings, name):
        if type(settings) is kind:
            read.add(name), used.append(settings)
        return object.__getattribute__(settings, name)

    draw = scenes if kind is MeanTeacherSettings else bars
    domains = [draw("src", 4), draw("tgt", 4, shifted=True)][: 1 if command == "train_model" else 2]
    monkeypatch.setattr("cyca.methods.self_training.SelfTraining._is_fragile", lambda _: True)
    monkeypatch.setattr(Settings, "__getattribute__", note)
    getattr(api, command)(*domains, "g" if kind is Translation else "m.safetensors", steps=4, config=config)
    assert kind.model_fields.keys() - read - used[-1].unused() <= {"smooth_ascent"}  # which presets others
