"""Reading named tensors from a .safetensors or PyTorch file, without running any of its code."""

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from cyca.errors import CycaError, explain, is_out_of_memory
from cyca.models.checkpoints.torch_files import read_torch_file

Tensors = dict[str, Tensor]
# Counters that a profiler (thop) or weight averaging leaves among a network's buffers.
_COUNTERS = re.compile(r"(^|\.)(total_ops|total_params|n_averaged)$")
_PREFERRED = re.compile(r"(^|[._])ema[._]|tgt_net\.$", re.IGNORECASE)
_WRAPPERS = re.compile(r"(?:(?<=\.)|^)(?:(?:module|_orig_mod)\.)+")


class Stored(NamedTuple):
    tensors: Tensors  # under their dotted paths, less DataParallel's and torch.compile's prefixes
    metadata: dict[str, str]
    keys: dict[str, str]  # each tensor's key in its own state dict


def read_tensors(path: Path, unwrap: bool = True) -> Stored:
    with _reading(path) as is_safetensors:
        if is_safetensors:
            with safetensors.safe_open(path, "pt") as archive:
                found = [(key, key, archive.get_tensor(key)) for key in archive.keys()]  # noqa: SIM118
                metadata = archive.metadata()
        else:
            found, metadata = read_torch_file(path), None
    if unwrap:
        found = [(unwrapped(name), key, tensor) for name, key, tensor in found if not _COUNTERS.search(name)]
    return Stored({name: tensor for name, _, tensor in found}, metadata or {}, {name: key for name, key, _ in found})


def read_metadata(path: Path) -> dict[str, str]:
    """Without reading any weights."""
    with _reading(path) as is_safetensors:
        if not is_safetensors:
            return {}
        with safetensors.safe_open(path, "pt") as archive:
            return archive.metadata() or {}


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[bool]:
    """Yield whether it is a safetensors file, and explain whatever goes wrong."""
    if not path.is_file():
        raise CycaError(f"{path} is {'a folder' if path.is_dir() else 'missing'}. Name a .safetensors or .pth file.")
    with path.open("rb") as file:
        head = file.read(64)
    if head.startswith(b"version https://git-lfs"):
        raise CycaError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    try:
        yield head[8:9] == b"{"
    except CycaError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise CycaError(f"Out of memory while reading {path}. Free some, or check that it is whole.") from None
        raise CycaError(f"{path} is damaged or cut short ({explain(error)[:200]}). Copy it again.") from None


def plain(tensors: Tensors) -> Tensors:
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }


def to_safetensors(tensors: Tensors, metadata: dict[str, str]) -> bytes:
    return safetensors.torch.save(plain(tensors), metadata)


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def chosen_prefix(found: Collection[str], key: str | None, path: Path, kind: str) -> str:
    """Which of a file's networks to take. A moving average, or CyCADA's adapted network, is the one to use."""
    if key is not None:
        chosen = [prefix for prefix in found if f".{prefix}".endswith(f".{key}.")]
    else:
        chosen = [prefix for prefix in found if _PREFERRED.search(prefix)] or list(found)
    if len(chosen) != 1:
        names = ", ".join(prefix.rstrip(".") or "(unnamed)" for prefix in found)
        raise CycaError(f"{path} holds these {kind}s: {names}. Choose one with --key.")
    return chosen[0]


def under(tensors: Tensors, prefix: str) -> Tensors:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def describe(tensors: Tensors) -> str:
    examples = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in list(tensors.items())[:3])
    return f"{len(tensors)} tensors, starting with {examples}" if tensors else "no named tensors"


def mismatch(expected: Mapping[str, Tensor], found: Tensors) -> str | None:
    """The first reason why `found` cannot stand in for `expected`."""
    for name, tensor in expected.items():
        if name not in found:
            return f"{name} is missing"
        if found[name].shape != tensor.shape:
            return f"{name} is {list(found[name].shape)}, not {list(tensor.shape)}"
        if found[name].is_floating_point() != tensor.is_floating_point():
            return f"{name} is stored as {found[name].dtype}"
    return next((f"{name} is unexpected" for name in found if name not in expected), None)


def fill(network: nn.Module, tensors: Tensors, path: Path) -> None:
    """Give weights to a network that was built on the meta device, so nothing is allocated until all is checked."""
    expected = network.state_dict()
    if reason := mismatch(expected, tensors):
        raise CycaError(f"{path} does not hold the network that it describes: {reason}. Copy or export it again.")
    weights = {name: tensor.detach().to(expected[name].dtype).contiguous() for name, tensor in tensors.items()}
    check_finite(weights, path)
    network.load_state_dict(weights, assign=True)
    network.eval()


def check_finite(tensors: Tensors, path: Path) -> None:
    for name, tensor in tensors.items():
        if not tensor.sum(dtype=torch.float32).isfinite():
            raise CycaError(
                f"{path}: {name} holds NaN or infinity, so its training diverged. Use an earlier checkpoint."
            )
