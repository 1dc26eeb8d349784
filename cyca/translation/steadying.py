"""Translating frames that follow one another, so that what stands still does not flicker."""

import numpy as np
import torch
from torch import Tensor

from cyca.io.pixels import FULL_RANGE, Range
from cyca.translation.opening import AnyTranslator
from cyca.translation.runtime.fused import RunningNorms

SAMPLES = 48  # along each side of a frame, to tell how much it changed
CUT = 0.1  # of the range of values: a mean change from which on nothing of earlier frames counts
LEAST_SHARE = 0.05  # of each frame in the norms' statistics
SLACK = 2 / 255  # of the range of values: how far a pixel may stay behind its own translation


class Steadied:
    """Two things flicker: norms, which answer to all that moves in a frame, and noise, which a generator amplifies."""

    def __init__(self, translator: AnyTranslator) -> None:
        self.translator, self.norms = translator, RunningNorms()
        self.forget()

    def forget(self) -> None:
        self._sample: np.ndarray | None = None
        self._last: Tensor | None = None
        self._form: object = None

    def __call__(self, pixels: Tensor, precision: str, *levels: Range | None) -> Tensor:
        """As the translator, for a batch of one frame."""
        given, made = (one or FULL_RANGE[pixels.dtype] for one in levels or (None, None))
        change = self._change_to(pixels[0].numpy()) / (given[1] - given[0])
        self.norms.share = min(max((change / CUT) ** 2, LEAST_SHARE), 1)
        out = self.translator(pixels, precision, *levels, norms=self.norms)
        if self._last is not None and (slack := round(SLACK * (1 - self.norms.share) * (made[1] - made[0]))):
            out = held(self._last, out, slack)
        self._last = out
        return out

    def _change_to(self, pixels: np.ndarray) -> float:
        rows, columns = (max(side // SAMPLES, 1) for side in pixels.shape[:2])
        last, sample, form = self._sample, pixels[::rows, ::columns].astype(np.float32), (pixels.shape, pixels.dtype)
        follows, self._sample, self._form = form == self._form, sample, form
        return float(np.abs(sample - last).mean()) if follows and last is not None else np.inf


def held(last: Tensor, new: Tensor, slack: int) -> Tensor:
    """Each value stays as it was, as far as that is within `slack` of the new one. So nothing can smear."""
    top = FULL_RANGE[new.dtype][1]
    x, last = (new, last) if new.dtype == torch.uint8 else (new.int(), last.int())
    low, high = x.clamp(min=slack).sub_(slack), x.clamp(max=top - slack).add_(slack)
    return torch.minimum(torch.maximum(last, low, out=low), high, out=low).to(new.dtype)
