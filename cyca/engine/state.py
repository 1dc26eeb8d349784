"""A stage's state on disk: weights, optimisers and position, in one safetensors file."""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from cyca.engine.method import Method
from cyca.errors import CycaError
from cyca.io.files import write_whole
from cyca.models.checkpoints.tensors import mismatch, read_tensors, to_safetensors, under

STATE_VERSION = 1
# The format's names for a method's attributes, where they differ.
_STORED_AS = {"ema": "average", "discriminator": "adversary", "discriminators": "critics"}
_STORED_AS |= {"frequencies": "shares", "first_frequencies": "first_shares"}


@dataclass
class Position:
    step: int = 0
    seconds: float = 0.0
    finished: bool = False
    # Where the learning rate's schedule began. A finished stage that is extended starts a new one.
    origin_step: int = 0
    origin_seconds: float = 0.0
    # Once the scores stop rising, each step counts for `pace` steps of the budget, so the schedule soon ends.
    scores: list[float] = field(default_factory=list)
    pace: int = 1
    skipped: int = 0


def _changing(method: Method) -> dict[str, Tensor]:
    """Frozen weights come from the run's inputs again, so they are left out."""
    trained = {id(p) for optimiser in method.optimisers for group in optimiser.param_groups for p in group["params"]}
    trained |= set() if method.ema is None else {id(ours) for ours, _ in method.ema._pairs}
    tensors = method.state_dict(keep_vars=True)
    kept = {name: t for name, t in tensors.items() if id(t) in trained or not isinstance(t, torch.nn.Parameter)}
    return {re.sub(r"^\w+", lambda top: _STORED_AS.get(top[0], top[0]), name): t for name, t in kept.items()}


def save_state(path: Path, method: Method, position: Position) -> None:
    tensors = {f"method.{name}": tensor for name, tensor in _changing(method).items()}
    for index, optimiser in enumerate(method.optimisers):
        for parameter, moments in optimiser.state_dict()["state"].items():
            tensors |= {f"optimiser.{index}.{parameter}.{name}": tensor for name, tensor in moments.items()}
    metadata = {"cyca_state": json.dumps({"format_version": STATE_VERSION, **asdict(position)})}
    write_whole(path, to_safetensors(tensors, metadata))


def load_state(path: Path, method: Method) -> Position:
    tensors, metadata, _ = read_tensors(path, unwrap=False)
    position = json.loads(metadata.get("cyca_state", "{}"))
    own, stored = _changing(method), under(tensors, "method.")
    if method.ema is not None and "average.count" not in stored:  # ADDA's stored runs may have no EMA
        stored |= {name: stored.get(name.replace("average.network", "model"), own[name]) for name in own}
    reason = (
        mismatch(own, stored) if position.pop("format_version", None) == STATE_VERSION else "another format version"
    )
    if reason:
        raise CycaError(f"{path} is not the state of this run ({reason}). Add --overwrite to start afresh.")
    with torch.no_grad():
        for name, tensor in own.items():
            tensor.copy_(stored[name])
    for index, optimiser in enumerate(method.optimisers):
        parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]
        for key, tensor in under(tensors, f"optimiser.{index}.").items():
            number, name = key.split(".")
            parameter = parameters[int(number)]
            # Fused optimisers need moments in their parameter's memory layout.
            moment = (
                tensor.to(parameter.device, copy=True) if name == "step" else torch.empty_like(parameter).copy_(tensor)
            )
            optimiser.state[parameter][name] = moment
    return Position(**position)
