"""Which routes are fastest on this processor. They are timed once and remembered, so that every run chooses alike."""

import functools
import json
import math
import os
from pathlib import Path

import torch

import cyca
from cyca.errors import CycaError
from cyca.inference.precision import precisions
from cyca.io.cache import cache_folder
from cyca.io.files import digest_of_bytes, locked, write_whole
from cyca.models.ops import Layer
from cyca.runtime.devices import seconds_of
from cyca.translation.runtime.convolutions import backend_for
from cyca.translation.runtime.features import Features
from cyca.translation.runtime.kernels import plain
from cyca.translation.runtime.routes import Route

Way = tuple[str, bool]  # a precision, and whether its convolutions are cyca's own
CPU = torch.device("cpu")
TRIAL_SHAPE = 1, 48, 48, 256  # a residual layer of a 192x192 image: a few milliseconds
TRIAL_ROUNDS = 3  # in turns, so that a busy moment does not decide
_SWITCHES = "ONEDNN_MAX_CPU_ISA", "ATEN_CPU_CAPABILITY", "NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES"


def usual_ways() -> list[Way]:
    """Fastest first on most processors."""
    own = [(name, True) for name in precisions(CPU) if name in ("int16", "float32")]
    return own + [(name, False) for name in precisions(CPU) if name != "int16"]


@functools.cache
def measured_ways() -> list[Way]:
    """Fastest first. Where no measurement can be kept, none is made."""
    machine = cyca.__version__, torch.__version__, dict(torch.cpu.get_capabilities()), *map(os.environ.get, _SWITCHES)
    try:
        file = cache_folder() / "speeds" / f"{digest_of_bytes(repr(machine).encode())[:16]}.json"
        if (seconds := _remembered(file)) is None:
            with locked(file.with_suffix(".lock")):  # the ranks of a job all come here at once
                if (seconds := _remembered(file)) is None:
                    seconds = _measure()
                    write_whole(file, json.dumps(seconds, indent=1).encode())
    except OSError, CycaError:
        return usual_ways()
    return sorted(usual_ways(), key=lambda way: seconds[_name(way)])


def _name(way: Way) -> str:
    return f"{way[0]}, {'cyca' if way[1] else 'PyTorch'}"


def _remembered(file: Path) -> dict[str, float] | None:
    try:
        stored = json.loads(file.read_bytes())
        return {name: float(stored[name]) for name in map(_name, usual_ways())}
    except FileNotFoundError, ValueError, LookupError, TypeError:
        return None


@torch.inference_mode()
def _measure() -> dict[str, float]:
    layer, random = Layer(TRIAL_SHAPE[3], TRIAL_SHAPE[3], 3, reflect=True), torch.Generator().manual_seed(0)
    layer.weight.normal_(generator=random)
    values, trials = torch.randn(TRIAL_SHAPE, generator=random), {}
    for way in usual_ways():
        route = Route(CPU, way[0], plain, way[1])
        stored = values.to(route.dtype)
        x = Features.of(stored, plain.row_moments(stored))
        trials[_name(way)] = functools.partial(backend_for(layer, route)(x).rows, 0, TRIAL_SHAPE[1])
    seconds = dict.fromkeys(trials, math.inf)
    for name, trial in [*trials.items()] * TRIAL_ROUNDS:
        seconds[name] = min(seconds[name], seconds_of(trial))
    return seconds
