"""The two layouts of `torch.save`: a zip archive since PyTorch 1.6, and a run of pickles and storages before it."""

import contextlib
import functools
import io
import math
import mmap
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cyca.errors import CycaError
from cyca.models.checkpoints.pickles import Instance, Storage, TensorRecord, Unpickler

MAX_NESTING, MAX_TENSORS = 4, 100_000
MOST_VALUES_PER_BYTE = 16  # room for shared and compressed weights
SAVE_WEIGHTS = "Save the weights alone: torch.save(network.state_dict(), path)."
_MAGIC = 0x1950A86A20F9469CFC6C
# Members of a zip archive that show it to be a program.
_PROGRAMS = {
    "constants.pkl": "TorchScript",
    "archive_format": "torch.export",
    "serialized_exported_program.json": "torch.export",
}

Named = list[tuple[str, str, Tensor]]  # each tensor's dotted path, and its key in its own state dict


def program_in(path: Path) -> str | None:
    """TorchScript or torch.export, by the names in the archive alone."""
    with (
        contextlib.suppress(OSError, ValueError, NotImplementedError, zipfile.BadZipFile),
        zipfile.ZipFile(path) as archive,
    ):
        members = {name.split("/", 1)[-1] for name in archive.namelist()}
        return next((program for marker, program in _PROGRAMS.items() if marker in members), None)
    return None


def read_torch_file(path: Path) -> Named:
    with path.open("rb") as file:
        head = file.read(512)
        if head.startswith(b"PK\3\4"):
            with zipfile.ZipFile(file) as archive:
                return _read_zip(archive, path)
        if _MAGIC.to_bytes(10, "little") in head[:32] or str(_MAGIC).encode() in head[:32]:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
                return _read_sequence(mapped, path)
    if not head or head.lstrip().startswith(b"<"):
        raise CycaError(f"{path} is {'a web page' if head else 'empty'}, not the weights. Download it again.")
    if head[257:262] == b"ustar":
        raise CycaError(f"{path} is a tar archive. Unpack it, or if PyTorch 0.1 wrote it, save it with a later one.")
    raise CycaError(
        f"{path} was written neither by torch.save nor as .safetensors, and cyca reads no other weights. {SAVE_WEIGHTS}"
    )


def _read_zip(archive: zipfile.ZipFile, path: Path) -> Named:
    members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    if program := program_in(path):
        raise CycaError(f"{path} is a {program} program, which cyca can only run as a classifier. {SAVE_WEIGHTS}")
    if "data.pkl" not in members:
        raise CycaError(f"{path} is a zip archive that torch.save did not write. Unpack it, and name the weights.")
    _check_size(sum(member.file_size for member in members.values()), path)
    for member in members.values():
        if not member.CRC:  # torch.save can be told to leave checksums out
            del member.CRC
    if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
        raise CycaError(f"{path} was saved on a big-endian machine. Save it as .safetensors there.")
    unpickler = Unpickler(io.BytesIO(archive.read(members["data.pkl"])))
    return _tensors(unpickler.load(), unpickler, lambda key: archive.read(members[f"data/{key}"]), path)


def _read_sequence(file: mmap.mmap, path: Path) -> Named:
    unpickler = Unpickler(file)
    _magic, _version, _machine, content, keys = (unpickler.load() for _ in range(5))
    places, end = {}, file.tell()
    for key in keys:
        storage: Storage = unpickler.storages[key if isinstance(key, str) else ""]
        start, end = end + 8, end + 8 + storage.length * storage.dtype.itemsize
        if end > len(file) or int.from_bytes(file[start - 8 : start], "little") != storage.length:
            raise ValueError("its weights are cut short")
        places[key] = slice(start, end)
    return _tensors(content, unpickler, lambda key: file[places[key]], path)


def _tensors(content: Any, unpickler: Unpickler, read: Callable[[str], bytes], path: Path) -> Named:
    found = list(_flatten(content, unpickler))
    records = [(name, key, value) for name, key, value in found if isinstance(value, TensorRecord)]
    networks = [value for *_, value in found if isinstance(value, Instance)]
    # Beside a state dict, a pickled module is only a loss or some other setting.
    if networks and not any(name.endswith("weight") for name, *_ in records):
        raise CycaError(f"{path} holds a pickled {networks[0].name!r}, and loading that could run code. {SAVE_WEIGHTS}")
    # A pickle can describe any size in a few bytes, as one value that is repeated.
    _check_size(sum(math.prod(record.shape) for *_, record in records), path)
    if len(records) > MAX_TENSORS:
        raise CycaError(f"{path} holds over {MAX_TENSORS:,} tensors. {SAVE_WEIGHTS}")

    @functools.cache
    def stored(key: str) -> Tensor:
        return torch.frombuffer(bytearray(read(key)), dtype=torch.uint8)

    def tensor(record: TensorRecord) -> Tensor:
        if not all(record.shape):
            return torch.empty(record.shape, dtype=record.dtype)
        return stored(record.storage.key).view(record.dtype).as_strided(record.shape, record.strides, record.offset)

    return [(name, key, tensor(record)) for name, key, record in records]


def _flatten(
    value: Any, unpickler: Unpickler, keys: tuple[str, ...] = ()
) -> Iterator[tuple[str, str, TensorRecord | Instance]]:
    """The tensors and the pickled networks in nested mappings."""
    if isinstance(value, Instance) and value.tensor:
        value = value.tensor
    if (isinstance(value, TensorRecord) and keys) or (isinstance(value, Instance) and value.is_network):
        unpickler.spend(20)  # its name may be long
        yield ".".join(keys), "".join(keys[-1:]), value
    elif isinstance(value, dict) and len(keys) < MAX_NESTING:
        unpickler.spend(len(value))  # a mapping can hold itself, many times over
        for key, inner in value.items():
            yield from _flatten(inner, unpickler, (*keys, key))


def _check_size(values: int, path: Path) -> None:
    if values > MOST_VALUES_PER_BYTE * path.stat().st_size:
        raise CycaError(f"{path} describes far more weights than it holds. Save the network's state dict again.")
