"""Reading named tensors from a .safetensors or PyTorch file, without running any of its code."""

import contextlib
import pickle
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from cyca.errors import CycaError, explain, is_out_of_memory

Tensors = dict[str, Tensor]
MAX_NESTING = 4
MOST_VALUES_PER_BYTE = 16  # room for shared and compressed weights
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
                content, metadata = {key: archive.get_tensor(key) for key in archive.keys()}, archive.metadata()  # noqa: SIM118
        else:
            with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
                content, metadata = torch.load(file, map_location="cpu", weights_only=True), None
    found = [(unwrapped(name) if unwrap else name, key, tensor) for name, key, tensor in _flatten(content)]
    # A pickle can describe any size in a few bytes, as one value that is repeated.
    if sum(tensor.numel() for *_, tensor in found) > MOST_VALUES_PER_BYTE * path.stat().st_size:
        raise CycaError(f"{path} describes far more weights than it holds. Save the network's state dict again.")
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
    except Exception as error:
        if is_out_of_memory(error):
            raise CycaError(f"Out of memory while reading {path}. Free some, or check that it is whole.") from None
        if isinstance(error, pickle.UnpicklingError) and (pickled := re.search(r"GLOBAL ([\w.]+)", str(error))):
            raise CycaError(
                f"{path} holds a pickled {pickled[1]}, and loading that could run code. "
                "Save the weights alone: torch.save(network.state_dict(), path)."
            ) from None
        reason = "" if "weights_only" in str(error) else f" ({explain(error)})"
        raise CycaError(f"{path} is not a whole .safetensors or PyTorch weights file{reason}. Copy it again.") from None


def to_safetensors(tensors: Tensors, metadata: dict[str, str]) -> bytes:
    plain = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    return safetensors.torch.save(plain, metadata)


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _flatten(content: object, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, str, Tensor]]:
    if isinstance(content, Mapping) and depth < MAX_NESTING:
        for key, value in content.items():
            if isinstance(value, Tensor) and not value.is_meta and not value.is_quantized:
                yield f"{prefix}{key}", str(key), value
            else:
                yield from _flatten(value, f"{prefix}{key}.", depth + 1)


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
        if found[name].is_floating_point() != tensor.is_floating_point() or found[name].layout != torch.strided:
            return f"{name} is stored as {found[name].dtype}, {found[name].layout}"
    return next((f"{name} is unexpected" for name in found if name not in expected), None)


def fill(network: nn.Module, tensors: Tensors, path: Path) -> None:
    """Give weights to a network that was built on the meta device, so nothing is allocated until all is checked."""
    expected = network.state_dict()
    if reason := mismatch(expected, tensors):
        raise CycaError(f"{path} does not hold the network that it describes: {reason}. Copy or export it again.")
    weights = {name: tensor.detach().to(expected[name].dtype).contiguous() for name, tensor in tensors.items()}
    for name, tensor in weights.items():
        if not tensor.sum().isfinite():
            raise CycaError(
                f"{path}: {name} holds NaN or infinity, so its training diverged. Use an earlier checkpoint."
            )
    network.load_state_dict(weights, assign=True)
    network.eval()
