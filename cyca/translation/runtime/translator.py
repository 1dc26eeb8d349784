"""A generator on its tuned path: pixels in, pixels of the same size out."""

import contextlib
import copy
import functools
import logging
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cyca.config.options import MIN_TILE
from cyca.errors import CycaError, is_out_of_memory
from cyca.inference.precision import REQUIRED_PSNR, float_type, precisions, probe_image, psnr, suits, thumbnail
from cyca.inference.speeds import Outlay, Way, usual_ways, without_kernels
from cyca.io.pixels import (
    FULL_RANGE,
    Range,
    mirror_indices,
    pad_for,
    padded_side,
    to_signed,
    with_channels,
)
from cyca.models.generators import Generator
from cyca.runtime import memory
from cyca.runtime.devices import keep_freed_memory
from cyca.translation.runtime.choice import measured_ways
from cyca.translation.runtime.features import Features
from cyca.translation.runtime.fused import FusedOps, RunningNorms
from cyca.translation.runtime.kernels import kernels_for, plain
from cyca.translation.runtime.routes import Route
from cyca.translation.runtime.tiled import TiledOps, bands

log = logging.getLogger(__name__)

CPU_BUDGET = 2_400_000_000  # bytes of feature maps
SHARE_OF_ROOM = 1 / 3  # for feature maps; the rest is for the images, the band at work and holes in the heap
AUTOMATIC_TILE = {"cpu": 640, "cuda": 1536, "mps": 1024}
CACHED_PIXELS, LEAST_CACHED_ROWS = 2**18, 64  # with fewer rows, their halos cost more than the cache saves
BATCH_PIXELS = {"cpu": 2**16, "cuda": 2**21, "mps": 2**19}
# In multiply-adds. Plain PyTorch does this many in the time that loading the kernels and checking a precision take.
WORTH_LOADING = 1e11
WORTH_COMPILING = 5e11  # the same for compiling them
WEIGHTS_AS_DEAR = 2e7  # preparing so many for the kernels takes as long as loading those
# What else costs as much as so many: launching a layer, and the passes over a pixel outside the convolutions.
LAYER_WORK, PIXEL_WORK = 2e7, 5e3


class Translator:
    def __init__(
        self,
        generator: Generator,
        device: torch.device,
        precision: str = "auto",
        tile: int | None = None,
        sample: Callable[[], np.ndarray | None] = lambda: None,
        images: float = math.inf,
    ) -> None:
        """`sample` gives an 8-bit image of the job to check precisions on, and `images` is the job's size.

        Both are the same in every shard and rerun, so that those take the same route.
        """
        self.sample, self.images = sample, images
        self.generator, self.device, self.precision, self.tile = generator, device, precision, tile
        weights = [layer.weight.numel() for layer in generator.layers()]
        self.macs_per_pixel = generator.macs_per_pixel
        self.channels, self.out_channels = generator.shape.in_channels, generator.shape.out_channels
        self.values_per_pixel = generator.values_per_pixel
        self.has_norms = any(layer.uses_image_statistics for layer in generator.layers())
        self._layers = len(weights)
        self._outlay = Outlay(WORTH_LOADING * (1 + sum(weights) / WEIGHTS_AS_DEAR), WORTH_COMPILING)
        self._offered = [name for name in precisions(device) if generator.is_wide or name != "int8"]
        self._ops = functools.cache(lambda route: FusedOps(generator, route))
        self._route = functools.cache(self._route_for)
        self._mirrored = functools.lru_cache(1024)(
            lambda side: mirror_indices(side, generator.multiple, generator.smallest, device)
        )
        self._holds = functools.cache(self._check)
        self._budget = int(min(CPU_BUDGET, memory.room() * SHARE_OF_ROOM))
        if device.type == "cuda":
            self._budget = min(torch.cuda.mem_get_info(device)[0] // 2, 8 * 2**30)
        keep_freed_memory()

    def precisions_for(self, pixels: np.ndarray) -> tuple[str, ...]:
        """The precisions that an image allows."""
        if pixels.dtype == np.uint16:
            return ("float32",)
        if self.precision != "auto":
            return (self.precision,)
        if self._is_small_job(*pixels.shape[:2]):
            return ("float32",)
        return tuple(name for name in self._offered if suits(name, pixels))

    def choose(self, allowed: tuple[str, ...]) -> str:
        """The fastest that this generator can afford."""
        if len(allowed) == 1:
            return allowed[0]
        ranked = (name for name, _ in self._ways if name in allowed)
        return next(name for name in ranked if name == "float32" or self._holds(name))

    @functools.cached_property
    def _ways(self) -> list[Way]:
        """Fastest first."""
        compiles = self.device.type == "cpu" and kernels_for(self.device) is not plain
        return measured_ways() if compiles and self.generator.is_wide else usual_ways(self.device, compiles)

    def _is_small_job(self, height: int, width: int) -> bool:
        area = self._padded(height) * self._padded(width)  # a U-Net's may be many times the image's
        work = area * (self.macs_per_pixel + PIXEL_WORK) + self._layers * LAYER_WORK
        return self.device.type == "cpu" and not self._outlay.is_repaid_by(self.images * work)

    def _route_for(self, precision: str, is_small_job: bool) -> Route:
        if precision == "int8" and not self.generator.is_wide:
            precision = str(float_type(precision, self.device)).removeprefix("torch.")
        if is_small_job and precision != "int16":
            return Route(self.device, precision, plain)
        kernels = kernels_for(self.device)
        if precision == "int16" and kernels is plain:
            raise without_kernels()
        compiled = precision == "int16" or (
            precision == "float32" and next(way.compiled for way in self._ways if way.precision == precision)
        )
        return Route(self.device, precision, kernels, compiled)

    def batch_size(self, height: int, width: int, precision: str) -> int:
        area = self._padded(height) * self._padded(width)
        alone = self._must_tile(area, 4) or precision == "int8"
        return 1 if alone else min(max(BATCH_PIXELS[self.device.type] // area, 1), 256)

    @torch.inference_mode()
    def __call__(
        self,
        pixels: Tensor,
        precision: str,
        levels: Range | None = None,
        out_levels: Range | None = None,
        *,
        norms: RunningNorms | None = None,
    ) -> Tensor:
        """Translate an NHWC uint8 or uint16 batch. Memory that runs out leads to smaller pieces, never to resizing."""
        (count, height, width, _), itemsize = pixels.shape, float_type(precision, self.device).itemsize
        levels, out_levels = levels or FULL_RANGE[pixels.dtype], out_levels or FULL_RANGE[pixels.dtype]
        tile, budget = None, self._budget
        if self._must_tile(self._padded(height) * self._padded(width), itemsize):
            tile, budget = self._tiling(itemsize)
        while True:
            try:
                with self._launching(precision, self._is_small_job(height, width)) as ops:
                    ops.norms, on_device = norms, pixels.to(self.device, non_blocking=True)
                    return self._translate(ops, on_device, levels, out_levels, tile, budget)
            except (RuntimeError, MemoryError, OSError) as error:
                if not is_out_of_memory(error):
                    raise
            memory.release()
            if count > 1:
                return torch.cat([self(half, precision, levels, out_levels) for half in pixels.chunk(2)])
            if not budget and tile == MIN_TILE:
                raise CycaError("out of memory, even in the smallest tiles. Free some memory, or try another --device.")
            tile = max((tile or 2 * AUTOMATIC_TILE["cpu"]) // 2, MIN_TILE)
            budget = budget // 8 if tile > MIN_TILE else 0
            log.info("Out of memory on a %dx%d image. Trying again with --tile %d.", width, height, tile)

    def _tiling(self, itemsize: int) -> tuple[int, int]:
        """The side of a tile, and the bytes of maps to keep, now that a large image has taken its room."""
        budget = self._budget
        if self.device.type != "cuda":
            memory.release()
            budget = int(min(budget, memory.room() * SHARE_OF_ROOM))
        fitting = math.isqrt(budget // (2 * self.generator.values_per_pixel * itemsize))
        return self.tile or max(min(AUTOMATIC_TILE[self.device.type], fitting), MIN_TILE), budget

    @contextlib.contextmanager
    def _launching(self, precision: str, is_small_job: bool = False) -> Iterator[FusedOps]:
        """Triton launches on the calling thread's GPU, whichever holds the tensors. And float32 means float32."""
        on_gpu = self.device.type == "cuda"
        convolutions: Any = torch.backends.cudnn.conv if on_gpu else torch.backends.mkldnn.conv  # type: ignore[attr-defined]
        with contextlib.ExitStack() as stack:
            if on_gpu:
                stack.enter_context(torch.cuda.device(self.device))
            if precision == "float32" and convolutions.fp32_precision not in ("ieee", "none"):
                stack.callback(setattr, convolutions, "fp32_precision", convolutions.fp32_precision)
                convolutions.fp32_precision = "ieee"
            yield copy.copy(self._ops(self._route(precision, is_small_job)))  # which shares the prepared weights

    def _translate(
        self, ops: FusedOps, pixels: Tensor, levels: Range, out_levels: Range, tile: int | None, budget: int
    ) -> Tensor:
        count, height, width, _ = pixels.shape
        x = self._input(ops, pixels, levels)
        band = height if tile is None else max(tile * tile // x.shape[2], 16)
        out = pixels.new_empty(count, height, width, self.generator.shape.out_channels)
        y = self.generator.run(ops if tile is None else TiledOps(ops, x.shape[1], band, budget), x)
        # The light generator does most of its work here, where a few rows at a time stay in a CPU's cache.
        few = self.device.type == "cpu" and self.generator.shape.family == "light"
        for start, stop in bands(
            height, min(band, max(CACHED_PIXELS // (count * width), LEAST_CACHED_ROWS)) if few else band
        ):
            ops.kernels.to_pixels(y.rows(start, stop), out_levels, out, start)
        return out

    def _input(self, ops: FusedOps, pixels: Tensor, levels: Range) -> Features:
        """Pixels less a centre, over a power of two: 8-bit values then reach the network exactly, even in bfloat16."""
        generator, (count, height, width, _) = self.generator, pixels.shape
        span = levels[1] - levels[0]
        unit = 2 ** (span.bit_length() - 1)
        centre: Tensor | float = sum(levels) / 2
        first = next(generator.layers())
        # Under an image's own statistics any constant cancels, and the mean leaves least to round.
        if first.reflect and first.uses_image_statistics and ops.norms is None:
            centre = pixels[:, ::8, ::8].float().mean((1, 2), keepdim=True).round()
        ys, beyond = self._mirrored(height), self._mirrored(width)[width:]

        def rows(start: int, stop: int) -> Tensor:
            # PyTorch cannot index uint16, so it is moved as int16.
            band = pixels.view(torch.int16) if pixels.dtype == torch.uint16 else pixels
            band = band[:, start:stop] if stop <= height else band.index_select(1, ys[start:stop])
            return with_channels(
                ops.kernels.from_pixels(band.view(pixels.dtype), beyond, centre, 1 / unit), first.inputs
            )

        return Features((count, len(ys), width + len(beyond), first.inputs), rows, gain=span / 2 / unit)

    def _padded(self, side: int) -> int:
        return padded_side(side, self.generator.multiple, self.generator.smallest)

    def _must_tile(self, area: int, itemsize: int) -> bool:
        if self.tile is not None and area > self.tile**2:
            return True
        return area * self.generator.values_per_pixel * itemsize > self._budget

    def measure(self, precision: str) -> float:
        """The lowest PSNR against the plain float32 network, on a fixed picture and on the job's sample."""
        worst = math.inf
        with torch.inference_mode(), self._launching(precision) as ops:
            for probe, reference in self._references:
                y = self.generator.run(ops, self._input(ops, probe.to(self.device), (0, 255)))
                worst = min(worst, psnr(y.rows(0, y.shape[1]).cpu(), reference))
        return worst

    @functools.cached_property
    def _references(self) -> list[tuple[Tensor, Tensor]]:
        sample = self.sample()
        probes = [probe_image(96, 96), *([] if sample is None else [thumbnail(sample)])]
        references = []
        for probe in probes:
            probe = pad_for(probe, self.generator.multiple, self.generator.smallest)
            x = with_channels(to_signed(probe, (0, 255)), self.generator.shape.in_channels)
            references.append((probe, self.generator(x.permute(0, 3, 1, 2).contiguous()).permute(0, 2, 3, 1)))
        return references

    def _check(self, precision: str) -> bool:
        try:
            measured = self.measure(precision)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return False
        if measured < REQUIRED_PSNR[precision]:
            log.info("This generator is too sensitive for %s (%.0f dB in a check). Stepping up.", precision, measured)
        return measured >= REQUIRED_PSNR[precision]
