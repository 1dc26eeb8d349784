"""The one training loop: schedule, logging, saving and resuming."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cyca.engine.cuda_graphs import EAGER_STEPS
from cyca.engine.method import Batch, Losses, Method
from cyca.engine.state import Position, load_state, save_state
from cyca.engine.stepper import Stepper
from cyca.errors import CycaError, is_out_of_memory
from cyca.runtime.devices import keep_freed_memory, seed_rngs
from cyca.runtime.distributed import Ranks
from cyca.runtime.progress import progress as progress_bar
from cyca.runtime.threads import Workers

STEPS_PER_RECORD = 25
STEPS_AHEAD = 4  # a batch of frames is too small to give every core a file
SECONDS_BETWEEN_SAVES = 10.0
SCORINGS = 20  # in a whole budget
LEAST_RISE = 0.005  # of the score, over the second half of the steps so far
COOLING = 0.3  # of the steps so far, over which the learning rate then falls to zero


@dataclass(frozen=True)
class Budget:
    steps: int | None = None
    seconds: float | None = None

    def part(self, fraction: float) -> Budget:
        return Budget(self.steps and max(round(self.steps * fraction), 1), self.seconds and self.seconds * fraction)

    def used(self, position: Position, since_origin: bool = False) -> float:
        """With both steps and seconds, whichever runs out first counts."""
        spans = (
            (position.origin_step * since_origin, position.step + position.skipped, self.steps),
            (position.origin_seconds * since_origin, position.seconds, self.seconds),
        )
        return max((now - start) / (end - start) if now < end else 1.0 for start, now, end in spans if end is not None)


@dataclass(frozen=True)
class LoopSpec:
    name: str
    budget: Budget
    seed: int
    ranks: Ranks
    mixed: bool = True
    state: Path | None = None
    record: Callable[[dict[str, Any]], None] = lambda line: None
    saved: Callable[[Position], None] = lambda position: None  # on the first rank, after each save
    score: Callable[[Method, int], float] | None = None  # from 0 to 1, at a step; taken on the first rank
    stops: bool = True  # whether training ends early if that stops rising


def seed_of(*parts: int | str) -> int:
    """Randomness depends only on where in a run we are, so there is no random state to save."""
    numbers = [int.from_bytes(part.encode()) if isinstance(part, str) else part for part in parts]
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


def train(method: Method, stage: LoopSpec) -> Position:
    """Run a stage to the end of its budget, from its saved state if there is one."""
    ranks, budget = stage.ranks, stage.budget
    position = load_state(stage.state, method) if stage.state and stage.state.exists() else Position()
    if stage.score is None or not stage.stops:  # a budget that is stated later is used up too
        position.pace, position.skipped = 1, 0
    if budget.used(position) >= 1:
        return position
    if position.finished:
        position = Position(position.step, position.seconds, False, position.step, position.seconds)
    keep_freed_memory()
    method.train()
    stepper, recorder = Stepper(method, ranks, stage.mixed), _Recorder(stage, position)
    started, pause = time.monotonic() - position.seconds, _seconds_between_saves(method)
    saved, total = position.seconds, budget.steps or math.ceil(budget.seconds or 0)
    with (
        progress_bar(f"Training ({stage.name})", total, int(budget.used(position) * total)) as advance,
        contextlib.closing(_batches(method, stage, position.step)) as batches,
    ):
        while budget.used(position) < 1:
            recorder.add(_take_step(stepper, stage, position, batches))
            _count_step(method, stage, position)
            position.seconds = _synchronise(method, ranks, time.monotonic() - started)
            position.finished = budget.used(position) >= 1
            due = position.finished or position.seconds - saved >= pause
            if due or position.step % STEPS_PER_RECORD == 0:
                recorder.flush()
            advance(int(budget.used(position) * total))
            if due and stage.state:
                _check_weights(method, stage, position)
                if ranks.is_main:
                    save_state(stage.state, method, position)
                    stage.saved(position)
                saved = position.seconds
    return position


def _batches(method: Method, stage: LoopSpec, first: int) -> Generator[Batch]:
    """One for each step. They are the same whether or not they are fetched ahead."""

    def fetch(step: int) -> Batch:
        random = torch.Generator().manual_seed(seed_of(stage.seed, stage.name, step))
        return method.fetch(
            lambda weights, count: stage.ranks.share(torch.multinomial(weights, count, True, generator=random))
        )

    steps = itertools.count(first)
    # Reading may restyle images on the GPU, which must not happen while a step is watched or recorded.
    yield from map(fetch, itertools.islice(steps, EAGER_STEPS + 1) if method.fetches_ahead else steps)
    with Workers(STEPS_AHEAD) as pool:
        yield from pool.map(fetch, steps, buffersize=STEPS_AHEAD)


def _take_step(stepper: Stepper, stage: LoopSpec, position: Position, batches: Iterator[Batch]) -> Losses:
    method, ranks, used = stepper.method, stage.ranks, stage.budget.used(position)
    seed = seed_of(stage.seed, stage.name, position.step)
    seed_rngs(ranks.device, seed)  # alike on all ranks, which must decide alike
    method.prepare(position.step, used)
    seed_rngs(ranks.device, seed + 1 + ranks.rank)
    _set_rates(method, method.rate_at(stage.budget.used(position, since_origin=True)))
    try:
        return stepper.step(next(batches), used)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise CycaError(
            f"Out of memory at step {position.step + 1} of the {stage.name} stage. Free some memory and run "
            "the command again, or lower batch_size in --config."
        ) from None


def _count_step(method: Method, stage: LoopSpec, position: Position) -> None:
    position.step, position.skipped = position.step + 1, position.skipped + position.pace - 1
    steps, score, scores = stage.budget.steps, stage.score, position.scores
    if steps is None:
        due = len(scores) + 1 <= stage.budget.used(position) * SCORINGS
    else:
        due = position.pace == 1 and position.step % max(steps // SCORINGS, 1) == 0
    if score is None or not due:
        return
    scores.append(stage.ranks.on_leader(lambda: score(method, position.step)))
    half = len(scores) // 2
    if steps and stage.stops and half > 1 and max(scores[half:]) < max(scores[:half]) + LEAST_RISE:
        position.pace = max(round((steps - position.step) / (COOLING * position.step)), 1)


def _synchronise(method: Method, ranks: Ranks, seconds: float) -> float:
    """Average the ranks' batch-norm statistics, and return the mean of their clocks."""
    if ranks.count == 1:
        return seconds
    clock = torch.tensor(seconds, device=ranks.device)
    ranks.average([clock, *(buffer for name, buffer in method.named_buffers() if ".running_" in name)])
    return clock.item()


def _seconds_between_saves(method: Method) -> float:
    """Large states are saved less often."""
    trained = [one for optimiser in method.optimisers for group in optimiser.param_groups for one in group["params"]]
    values = 4 * sum(map(Tensor.numel, trained)) + sum(map(Tensor.numel, method.buffers()))  # with moments and EMA
    return SECONDS_BETWEEN_SAVES * max(values / 2**24, 1)


def _set_rates(method: Method, factor: float) -> None:
    for optimiser in method.optimisers:
        for group in optimiser.param_groups:
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(group["peak"] * factor)
            else:
                group["lr"] = group["peak"] * factor


def _diverged(stage: LoopSpec, what: str, step: int) -> CycaError:
    kept = f" The last good state is in {stage.state}." if stage.state and stage.state.exists() else ""
    return CycaError(
        f"{what} stopped being finite at step {step} of the {stage.name} stage. Lower learning_rate in --config.{kept}"
    )


def _check_weights(method: Method, stage: LoopSpec, position: Position) -> None:
    tensors = [tensor for tensor in method.state_dict().values() if tensor.is_floating_point()]
    if not all(
        torch.stack(
            [tensor.sum(dtype=torch.float32) for tensor in tensors if tensor.device == stage.ranks.device]
        ).isfinite()
    ):
        raise _diverged(stage, "The weights", position.step)


class _Recorder:
    """Losses stay on the device until a line of the log is due."""

    def __init__(self, stage: LoopSpec, position: Position) -> None:
        self.stage, self.position, self.since = stage, position, position.seconds
        self.names: list[str] = []
        self.rows: list[Tensor] = []

    def add(self, losses: dict[str, Tensor]) -> None:
        self.names = list(losses)
        self.rows.append(torch.stack(list(losses.values())))

    def flush(self) -> None:
        values, self.rows, position = torch.stack(self.rows).cpu(), [], self.position
        for row, column in (~values.isfinite()).nonzero().tolist()[:1]:
            raise _diverged(self.stage, f"The loss '{self.names[column]}'", position.step - len(values) + row + 1)
        line = {"stage": self.stage.name, "step": position.step, "seconds": round(position.seconds, 2)}
        rate = len(values) / max(position.seconds - self.since, 1e-9)
        losses = {name: round(value, 5) for name, value in zip(self.names, values.mean(0).tolist(), strict=True)}
        self.stage.record(line | {"steps_per_second": round(rate, 2), "losses": losses})
        self.since = position.seconds
