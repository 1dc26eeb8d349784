"""`Ops` for images that do not fit in memory: the same arithmetic, a band of rows at a time.

Each layer is swept over the whole image before the next one starts, so every band is normalised with the whole
image's statistics. Maps at a quarter of the image's size or less are kept. Larger ones, and cheap ones, are computed
again on demand.
"""

import contextlib
import math
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor

from cyca.errors import CycaError, explain, is_out_of_memory
from cyca.models.ops import Layer
from cyca.translation.runtime.features import Features
from cyca.translation.runtime.fused import FusedOps

BAND_UNIT = 6  # rows: Winograd's tiles are so high, and a transposed layer's bands must start on even rows
CHEAP_PRODUCTS = 128  # a value of so few is computed again sooner than fresh memory is had for it


def bands(height: int, rows: int) -> Iterator[tuple[int, int]]:
    return ((start, min(start + rows, height)) for start in range(0, height, rows))


class TiledOps(FusedOps):
    def __init__(self, whole: FusedOps, height: int, band: int, budget: int) -> None:
        """Work on `band` of an image's `height` rows at a time, and keep up to `budget` bytes of maps in memory."""
        self.__dict__.update(whole.__dict__)  # shares the prepared weights
        self.height, self.band, self.budget = height, band, budget
        self._in_memory: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def realise(self, lazy: Features, measure: bool) -> Features:
        height = lazy.shape[1]
        store = self._store(lazy.shape) if 4 * height <= self.height else None
        if store is None and not measure:
            return lazy
        moments = []
        for start, stop in bands(height, max(self.band * height // self.height // BAND_UNIT, 1) * BAND_UNIT):
            rows, measured = self._band(lazy, start, stop, measure)
            if measured is not None:
                moments.append(measured)
            if store is not None:
                store[:, start:stop] = rows
        kept = lazy.rows if store is None else lambda start, stop: store[:, start:stop].to(self.device)
        return Features(lazy.shape, kept, moments=torch.cat(moments, 1) if measure else None)

    def add(self, x: Features, y: Features) -> Features:
        return self._added_now(x, y)

    def _is_worth_keeping(self, layer: Layer) -> bool:
        return layer.inputs // layer.groups * layer.kernel**2 > CHEAP_PRODUCTS

    def _store(self, shape: tuple[int, ...]) -> Tensor | _OnDisk:
        size = math.prod(shape) * self.route.dtype.itemsize
        if size + sum(tensor.nbytes for tensor in self._in_memory.values()) > self.budget:
            return _OnDisk(shape, self.route.dtype)
        if self.device.type == "cpu" and hasattr(mmap, "MADV_HUGEPAGE"):
            # On the heap, bands would settle in the holes that these leave, and it would grow to twice the size.
            mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):
                mapping.madvise(mmap.MADV_HUGEPAGE)
            tensor = torch.frombuffer(mapping, dtype=self.route.dtype).view(shape)
        else:
            tensor = torch.empty(shape, dtype=self.route.dtype, device=self.device)
        self._in_memory[id(tensor)] = tensor
        return tensor


class _OnDisk:
    """A tensor in a nameless temporary file, whose pages leave the process after each use."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        size = math.prod(shape) * dtype.itemsize
        try:
            with tempfile.TemporaryFile() as file:
                file.truncate(size)
                if hasattr(os, "posix_fallocate"):  # a full disk must be an error now, not a crash later
                    os.posix_fallocate(file.fileno(), 0, size)
                self._mapping = mmap.mmap(file.fileno(), size)
        except OSError as error:
            if is_out_of_memory(error):
                raise
            raise CycaError(
                f"tiling needs {size / 1e9:.1f} GB more in {tempfile.gettempdir()} ({explain(error)}). "
                "Set TMPDIR to a folder with room."
            ) from None
        self._tensor = torch.frombuffer(self._mapping, dtype=dtype).view(shape)

    def __getitem__(self, index: tuple[slice, slice]) -> Tensor:
        rows = self._tensor[index].clone()
        self._release()
        return rows

    def __setitem__(self, index: tuple[slice, slice], rows: Tensor) -> None:
        self._tensor[index] = rows
        self._release()

    def _release(self) -> None:
        if hasattr(mmap, "MADV_DONTNEED"):
            self._mapping.madvise(mmap.MADV_DONTNEED)
