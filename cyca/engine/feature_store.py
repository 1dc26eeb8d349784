"""The output of frozen layers, kept on disk for every later stage and command.

An entry is named by the layers' weights and by the very pixels that went in, so it can never be stale. The store only
saves time: whatever cannot be read or written is worked out again.
"""

import contextlib
import functools
import hashlib
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from cyca.config.options import STORE_VARIABLE, parse_store_size
from cyca.errors import CycaError
from cyca.io.cache import cache_folder
from cyca.io.files import write_whole
from cyca.models.base import TaskModel
from cyca.models.compiled.store import are_compiled
from cyca.models.integer_layers import is_close, kernels
from cyca.runtime.devices import cpu_has_int16
from cyca.runtime.kernels import kernels_wanted

OF_FREE_DISK = 0.25  # at most
CLEARED_AT_ONCE = 0.1  # of the limit, so that the folder is seldom listed
CHECKSUM_BYTES = 8
LEAST_COMPILED_MACS = 5e8  # a smaller stem gains less than loading the kernels costs


class FeatureStore:
    def __init__(self, model: TaskModel) -> None:
        self.model, self.limit = model, parse_store_size(os.environ.get(STORE_VARIABLE))
        self.root = _folder() if self.limit and model.frozen_macs else None
        self._backbone = self._digest_of(model.stem_modules()) if self.root else ""
        self._room, self._written, device = 0.0, 0, model.mean.device
        worth_it = model.stem_macs > LEAST_COMPILED_MACS and device.type == "cpu" and cpu_has_int16()
        self._has_kernels = worth_it and kernels_wanted(device) and are_compiled()

    def _digest_of(self, modules: list[nn.Module]) -> str:
        model = self.model
        shapes = [(type(one).__qualname__, one.extra_repr()) for one in modules]
        digest = hashlib.sha256(repr([shapes, model.preprocessing, model.mean.device.type, torch.__version__]).encode())
        for module in modules:
            for tensor in *module.parameters(recurse=False), *module.buffers(recurse=False):
                digest.update(_bytes_of(tensor))
        return digest.hexdigest()

    @functools.cached_property
    def _whole(self) -> str:
        return self._digest_of(self.model.frozen_modules()) if self.root else ""

    def _file_of(self, image: Tensor, layers: str) -> Path:
        assert self.root is not None
        arithmetic = torch.is_autocast_enabled(image.device.type), self._takes_integers(image)
        digest = hashlib.sha256(repr([layers, image.shape, arithmetic]).encode())
        digest.update(_bytes_of(image))
        return self.root / digest.hexdigest()[:40]

    def find(self, x: Tensor) -> list[Tensor | None]:
        """The frozen layers' output for each of a batch of images in 0..1, where at least the stem's is stored."""
        found = self._find(x, self._whole)
        missing = [index for index, one in enumerate(found) if one is None]
        stems = {
            index: one
            for index, one in zip(missing, self._find(x[missing], self._backbone), strict=True)
            if one is not None
        }
        for index, output in zip(stems, self._after_stem(list(stems.values())) if stems else (), strict=True):
            found[index] = output.bfloat16()
        return found

    def _find(self, x: Tensor, layers: str) -> list[Tensor | None]:
        return [_read(self._file_of(image, layers)) if self.root else None for image in x]

    def frozen_forward(self, x: Tensor) -> Tensor:
        """As the model's, rounded to bfloat16 whether or not it was stored."""
        if not self.model.frozen_macs:
            return x

        def through_stem(x: Tensor) -> Tensor:
            return self._after_stem(self._kept(x, self._backbone, self._stem))

        if self.model.frozen_modules() is self.model.stem_modules():
            return through_stem(x)
        return self.stacked(self._kept(x, self._whole, through_stem))

    def _kept(self, x: Tensor, layers: str, run: Callable[[Tensor], Tensor]) -> list[Tensor | None]:
        found = self._find(x, layers)
        if missing := [index for index, one in enumerate(found) if one is None]:
            for index, output in zip(missing, run(x[missing]).bfloat16(), strict=True):
                found[index] = output
                self._write(x[index], layers, output)
        return found

    def _stem(self, x: Tensor) -> Tensor:
        with self._layers if self._takes_integers(x) else contextlib.nullcontext():
            return self.model.stem(x)

    def _takes_integers(self, x: Tensor) -> bool:
        """Whatever the size of the job, so that an entry does not depend on which job made it."""
        return self._has_kernels and not torch.is_autocast_enabled(x.device.type)

    @functools.cached_property
    def _layers(self) -> contextlib.AbstractContextManager:
        if kernels():
            expected = self.model.stem(x := self.model.example(1))
            with (layers := kernels().CompiledLayers(torch.int16)):
                if is_close(self.model.stem(x), expected):
                    return layers
        return contextlib.nullcontext()

    def _after_stem(self, found: Sequence[Tensor | None]) -> Tensor:
        return self.model.after_stem(self.stacked(found))

    def stacked(self, found: Sequence[Tensor | None]) -> Tensor:
        device = self.model.mean.device
        x = torch.stack([one.to(device) for one in found if one is not None])
        x = x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
        return x if torch.is_autocast_enabled(device.type) else x.float()

    def _write(self, image: Tensor, layers: str, output: Tensor) -> None:
        """A set that is larger than the store stops adding to it, since it would only push out its own start."""
        if self.root is None or self._written + output.nbytes > self.limit * (1 - CLEARED_AT_ONCE):
            return
        data = safetensors.torch.save({"output": output.cpu().contiguous()})
        self._written += len(data)
        with contextlib.suppress(OSError, CycaError):
            if self._room < len(data):
                self._room = self._make_room(self.root)
            if self._room >= len(data):
                write_whole(self._file_of(image, layers), data + _checksum(data), durable=False)
                self._room -= len(data) + CHECKSUM_BYTES

    def _make_room(self, root: Path) -> float:
        """Remove the entries that were used longest ago."""
        entries = sorted((one.stat().st_mtime, one.stat().st_size, one.path) for one in os.scandir(root))
        used = sum(size for _, size, _ in entries)
        self.limit = min(self.limit, OF_FREE_DISK * (shutil.disk_usage(root).free + used))
        for _, size, path in entries:
            if used <= self.limit * (1 - CLEARED_AT_ONCE):
                break
            Path(path).unlink(missing_ok=True)
            used -= size
        return self.limit * CLEARED_AT_ONCE


def _folder() -> Path | None:
    with contextlib.suppress(OSError):
        (folder := cache_folder() / "features").mkdir(0o700, exist_ok=True)
        folder.chmod(0o700)  # this fails on another user's folder, which then is not used
        return folder
    return None


def holds_features() -> bool:
    if parse_store_size(os.environ.get(STORE_VARIABLE)) and (folder := _folder()):
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            return any(entries)
    return False


def _read(file: Path) -> Tensor | None:
    with contextlib.suppress(OSError):
        data = file.read_bytes()
        # Entries are not synced, so a crash can tear one.
        if _checksum(data[:-CHECKSUM_BYTES]) == data[-CHECKSUM_BYTES:]:
            os.utime(file)
            return safetensors.torch.load(data[:-CHECKSUM_BYTES])["output"]
    return None


def _checksum(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:CHECKSUM_BYTES]


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data
