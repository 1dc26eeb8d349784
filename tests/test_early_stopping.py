"""Training ends once the score has levelled off, unless the user stated a budget."""

from pathlib import Path

import pytest
import torch
from helpers import bars, report, write
from torch import nn

from cyca.engine import loop
from cyca.engine.method import Method, adam
from cyca.recipes import default
from cyca.runtime.distributed import Ranks


class Counter(Method):
    def __init__(self, fails_at=None):
        super().__init__()
        self.weight, self.fails_at, self.rates = nn.Parameter(torch.zeros(())), fails_at, []
        self.optimisers = [adam([([self.weight], 1.0)])]

    def prepare(self, step, progress):
        self.now = step + 1
        if step == self.fails_at:
            raise KeyboardInterrupt

    def fetch(self, draw):
        return {"x": torch.ones(2)}

    def step(self, batch, progress, update):
        self.rates.append(float(self.optimisers[0].param_groups[0]["lr"]))
        update(loss := -self.weight, self.optimisers[0])
        return {"task": loss}


def run(method, rises_until, state=None):
    ranks, score = Ranks(torch.device("cpu")), lambda method, step: min(method.now, rises_until) / 200
    return loop.train(method, loop.LoopSpec("source", loop.Budget(200), 0, ranks, state=state, score=score))


@pytest.mark.parametrize(("rises_until", "steps"), [(0, 40 + 13), (50, 100 + 34), (110, 200)])
def test_the_rate_falls_to_nothing_soon_after_a_level_second_half(rises_until, steps):
    assert run(method := Counter(), rises_until).step == steps
    assert method.rates[20:] == sorted(method.rates[20:], reverse=True) and method.rates[-1] < 0.01


@pytest.mark.parametrize("fails_at", [25, 45])
def test_an_interrupted_run_stops_at_the_same_step(monkeypatch, fails_at):
    monkeypatch.setattr(loop, "_seconds_between_saves", lambda method: 0)
    expected = run(whole := Counter(), 0).step
    with pytest.raises(KeyboardInterrupt):
        run(Counter(fails_at), 0, state := Path("state.safetensors"))
    assert run(resumed := Counter(), 0, state).step == expected
    assert resumed.weight.equal(whole.weight) and resumed.rates == whole.rates[fails_at:]


def test_an_easy_set_ends_early_and_a_stated_budget_is_used_up(monkeypatch):
    monkeypatch.setitem(default.CLASSIFIER.small, "steps", 400)
    config = write("c.toml", 'batch_size = 8\naugmentations = ["tone"]\nascent_share = 0')
    command = "train", "model", "--src", bars("src"), "--out", "m.safetensors", "--config", config
    summary = report(*command)
    assert summary["steps"] < 300 and summary["held_out_accuracy"] == 1
    assert report(*command)["steps"] == summary["steps"]
    assert report(*command, "--steps", 401)["steps"] == 401
