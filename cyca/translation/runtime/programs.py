"""A generator of any architecture, from a file that can only be run: ONNX, torch.export or TorchScript."""

import itertools
import logging
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from cyca.errors import CycaError, UsageError, explain, is_out_of_memory
from cyca.inference.black_boxes import BlackBox
from cyca.inference.precision import probe_image
from cyca.inference.programs import open_program
from cyca.io.pixels import FULL_RANGE, Range, from_signed, mirror_indices, padded_side, to_signed, with_channels
from cyca.models.checkpoints.spec import ModelSpec
from cyca.models.small import Size
from cyca.tasks.segmentation.windows import counts_to_cover, joined, size_of_windows

log = logging.getLogger(__name__)
VALUES = {"-1:1": (-1, 1), "0:1": (0, 1), "0:255": (0, 255)}
LEAST_PROBE, MOST_MULTIPLE = 48, 512
TRACED_SIDES = 256, 512, 224, 128  # tried where a file takes one size and does not say which


class _Box(BlackBox):
    def arranged(self, output: Tensor, images: Tensor) -> Tensor | None:
        if output.ndim != 4 or not (output.is_floating_point() or output.dtype == torch.uint8):
            return None
        forms = [output.permute(0, 3, 1, 2), output][:: 1 if self.is_nhwc else -1]
        return next(
            (
                one.float()
                for one in forms
                if one.shape[1] in (1, 3, images.shape[1]) and one.shape[2:] == images.shape[2:]
            ),
            None,
        )


class ProgramTranslator:
    """It is called as a `Translator` is. Running the file shows which sizes and values it takes."""

    device = torch.device("cpu")
    macs_per_pixel = 1e6  # a guess, which only sizes a video's parts
    values_per_pixel, has_norms = 256, False  # a guess too; and its norms are out of reach

    def __init__(self, spec: ModelSpec, values: str | None) -> None:
        self.path, self.box = spec.path, _Box(open_program(spec))
        names = self._probe()
        if spec.key not in (None, *names) or (spec.key is None and len(names) > 1):
            raise UsageError(f"{self.path} gives these images: {', '.join(names)}. Choose one with --key.")
        self.box.output = spec.key or names[0]
        self.out_channels = self.box(torch.zeros(1, self.channels, *self.size)).shape[1]
        if values not in (None, *VALUES):
            raise UsageError(f"--values: there is no {values!r}. Choose from {', '.join(VALUES)}.")
        self.values = values or self._likely_values()
        if values is None and self.box.program.dtype.is_floating_point:
            log.info("Taking %s for a generator of values in %s. --values states others.", self.path, self.values)

    def _shapes(self) -> Iterator[tuple[Size, int | None]]:
        """Sizes to try, each with the multiple that it would prove. With none, the file takes that size alone."""
        _, _, height, width = self.box.shape
        multiples = [2**power for power in range(MOST_MULTIPLE.bit_length())] if not (height or width) else []
        for multiple in multiples:
            side = (-(-LEAST_PROBE // multiple) | 1) * multiple
            yield (side, side + 2 * multiple), multiple
        yield from dict.fromkeys(((height or side, width or side), None) for side in TRACED_SIDES)

    def _probe(self) -> list[str]:
        """Returns the outputs that are images of the input's size."""
        (batch, channels, _, _), reason = self.box.shape, "no output is an image of the input's size"
        self.box.batch = batch or 1
        for depth, (size, multiple) in itertools.product([channels] if channels else [3, 1], self._shapes()):
            try:
                if names := list(self.box.outputs(torch.zeros(1, depth, *size))):
                    self.channels, self.size, self.multiple = depth, size, multiple
                    return names
            except Exception as error:  # ONNX Runtime's have no common class
                if is_out_of_memory(error):
                    raise
                reason = explain(error)[:200]
        raise CycaError(f"{self.path} does not translate images ({reason}). Name a generator with --ckpt.")

    def _likely_values(self) -> str:
        """Most generators end in a tanh. Others give themselves away by what comes out."""
        if not self.box.program.dtype.is_floating_point:
            return "0:255"
        x = with_channels(to_signed(probe_image(*self.size), (0, 255)), self.channels).permute(0, 3, 1, 2)
        made = self.box(torch.cat([x, (x - 3) / 4]))
        return "0:255" if made.max() > 8 else "0:1" if made.min() > -0.02 else "-1:1"

    def precisions_for(self, pixels: np.ndarray) -> tuple[str, ...]:
        return ("float32",)

    def choose(self, allowed: tuple[str, ...]) -> str:
        return "float32"

    def batch_size(self, height: int, width: int, precision: str) -> int:
        return 1

    @torch.inference_mode()
    def __call__(
        self,
        pixels: Tensor,
        precision: str,
        levels: Range | None = None,
        out_levels: Range | None = None,
        *,
        norms: object = None,
    ) -> Tensor:
        """A file that takes one size is run on windows that fade into each other. Nothing is resized."""
        (low, high), size, full = VALUES[self.values], pixels.shape[1:3], FULL_RANGE[pixels.dtype]
        x = with_channels((to_signed(pixels, levels or full) + 1) * ((high - low) / 2) + low, self.channels)
        counts, window = (1, 1), self.size
        if self.multiple:
            window = tuple(padded_side(side, self.multiple, self.size[0]) for side in size)
        else:
            counts = counts_to_cover(size, window)
        for axis, side in enumerate(size_of_windows(window, counts), 1):
            x = x.index_select(axis, mirror_indices(x.shape[axis], 1, side, self.device))
        try:
            made = joined(x.permute(0, 3, 1, 2), self.box, window, counts)[..., : size[0], : size[1]]
        except (RuntimeError, KeyError) as error:
            if is_out_of_memory(error):
                raise
            raise CycaError(
                f"{self.path} does not run at this size ({explain(error)[:200]}). Export it anew."
            ) from None
        if not made.isfinite().all():
            raise CycaError(f"{self.path} gives values that are not finite. Check it, and --values.")
        made = to_signed(made.permute(0, 2, 3, 1), (low, high)).clamp(-1, 1)
        return from_signed(made, out_levels or full, pixels.dtype).contiguous()
