"""Runs that version 0.3.0 began or finished. `runs.json` has their commands, and the losses of its own resumed runs."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, cyca

from cyca.engine import loop
from cyca.models.generators import GeneratorShape
from cyca.translation import monitor

FORMATS = ROOT / "tests/formats"
RUNS = json.loads((FORMATS / "runs-v1/runs.json").read_text())


@pytest.fixture(autouse=True)
def stored(in_empty_folder, monkeypatch):
    """To stay small, the runs had generators of width 2, which are never sound. They logged every step."""
    shutil.copytree(FORMATS / "runs-v1", ".", dirs_exist_ok=True)
    for name, file in {"classifier": "run-v1/m", "segmenter": "segmenter-v1", "generator": "generator-v1"}.items():
        shutil.copy(FORMATS / f"{file}.safetensors", f"{name}.safetensors")
    validate = GeneratorShape.model_validate
    monkeypatch.setattr(GeneratorShape, "model_validate", lambda fields: validate(fields | {"width": 2}))
    monkeypatch.setattr(monitor, "fault_of", lambda *_: (None, "is not judged"))
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_SAVES", 0)


@pytest.mark.parametrize("name", RUNS["interrupted"])
def test_an_interrupted_run_resumes_with_the_same_losses(name):
    words, expected = RUNS["interrupted"][name]["command"].split(), RUNS["interrupted"][name]["losses"]
    cyca(*words)
    lines = list(map(json.loads, Path(f"{words[words.index('--out') + 1]}.run/log.jsonl").read_text().splitlines()))
    assert [(line["stage"], line["step"]) for line in lines] == [(line["stage"], line["step"]) for line in expected]
    for line, wanted in zip(lines, expected, strict=True):
        assert line["losses"] == pytest.approx(wanted["losses"], rel=1e-3, abs=1e-4)  # processors round differently


@pytest.mark.parametrize("name", RUNS["finished"])
def test_a_finished_output_still_counts_as_done(name):
    assert "Nothing to do" in cyca(*RUNS["finished"][name].split(), "--device", "cpu").stderr
