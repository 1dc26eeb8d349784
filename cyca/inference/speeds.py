"""Which ways to run a network are fastest here. They are timed once and remembered, so that every run chooses alike."""

import functools
import json
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import cyca
from cyca.errors import CycaError, UsageError
from cyca.inference.precision import precisions
from cyca.io.cache import cache_folder
from cyca.io.files import digest_of_bytes, locked, write_whole
from cyca.models.compiled.store import are_compiled, processor
from cyca.runtime.devices import seconds_of
from cyca.runtime.kernels import kernels_wanted

log = logging.getLogger(__name__)

CPU = torch.device("cpu")
TRIAL_ROUNDS = 3  # in turns, so that a busy moment does not decide


class Way(NamedTuple):
    precision: str
    compiled: bool = False  # whether the convolutions are cyca's own

    def __str__(self) -> str:
        return f"{self.precision}, {'cyca' if self.compiled else 'PyTorch'}"


class Outlay:
    """The work, in multiply-adds of plain PyTorch, over which the kernels win back what they cost at first."""

    def __init__(self, loading: float, compiling: float) -> None:
        self.loading, self.compiling = loading, compiling
        self._has_told = False

    @functools.cached_property
    def _whole(self) -> float:
        """Compiling takes one core, where the plain path would have all."""
        return self.loading + (0 if are_compiled() else self.compiling * torch.get_num_threads())

    def is_repaid_by(self, work: float) -> bool:
        if work < self.loading:
            return False
        if work < self._whole and not self._has_told and kernels_wanted(CPU):
            self._has_told = True
            log.info("Jobs of this size are faster once you have run: python -m cyca.cli.compile")
        return work >= self._whole


def usual_ways(device: torch.device, compiles: bool) -> list[Way]:
    """Fastest first on most processors."""
    own = [Way(name, True) for name in precisions(device) if name in ("int16", "float32")]
    return own * (compiles and device.type == "cpu") + [Way(name) for name in precisions(device) if name != "int16"]


def fastest_first(subject: str, ways: list[Way], trial_of: Callable[[Way], Callable[[], Tensor]]) -> list[Way]:
    """For the work that `subject` names. Where no measurement can be kept, none is made, and the order stays."""
    machine = cyca.__version__, torch.__version__, *processor()
    try:
        file = cache_folder() / "speeds" / f"{digest_of_bytes(repr((subject, ways, machine)).encode())[:16]}.json"
        if (seconds := _remembered(file, ways)) is None:
            with locked(file.with_suffix(".lock")):  # the ranks of a job all come here at once
                if (seconds := _remembered(file, ways)) is None:
                    seconds = _measured({str(way): trial_of(way) for way in ways})
                    write_whole(file, json.dumps(seconds, indent=1).encode())
    except OSError, CycaError:
        return ways
    return sorted(ways, key=lambda way: seconds[str(way)])


def _remembered(file: Path, ways: list[Way]) -> dict[str, float] | None:
    try:
        stored = json.loads(file.read_bytes())
        return {name: float(stored[name]) for name in map(str, ways)}
    except FileNotFoundError, ValueError, LookupError, TypeError:
        return None


def _measured(trials: dict[str, Callable[[], Tensor]]) -> dict[str, float]:
    seconds = dict.fromkeys(trials, math.inf)
    for name, trial in [*trials.items()] * TRIAL_ROUNDS:
        seconds[name] = min(seconds[name], seconds_of(trial))
    return seconds


def without_kernels() -> UsageError:
    return UsageError("--precision: int16 needs the compiled kernels, which are not in use. Choose auto.")
