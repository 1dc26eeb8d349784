"""Measuring a translation: whether it went wrong, and how much of each image it kept."""

import kornia
import torch
from torch import Tensor

from cyca.io.pixels import like, resize_image

LEVEL = 2 / 255


def _luma(x: Tensor) -> Tensor:
    return resize_image(x, 1, x.shape[2:])


def _standardised(x: Tensor) -> Tensor:
    spread, mean = torch.std_mean(luma := _luma(x), (1, 2, 3), keepdim=True, correction=0)
    return (luma - mean) / (spread + LEVEL)


def structure_kept(before: Tensor, after: Tensor) -> Tensor:
    """For each image, the SSIM of its brightness, once overall exposure and contrast are set aside."""
    one, other = (_standardised(x) / 4 for x in (before, after))
    window = min(11, (min(one.shape[2:]) - 1) | 1)
    # Lifted well above zero, local brightness counts little beside local contrast and structure.
    return kornia.metrics.ssim(one + 4, other + 4, window).mean((1, 2, 3))


def _polarity(x: Tensor) -> float:
    """Positive for light marks on a dark ground, negative for the reverse, and near 0 for photos."""
    return _standardised(x).pow(3).mean((1, 2, 3)).tanh().mean().item()


def _correlation(one: Tensor, other: Tensor) -> float:
    return (_standardised(one) * _standardised(other)).mean().item()


def fault_of(before: Tensor, after: Tensor, target: Tensor, is_paired: bool = False) -> tuple[str | None, str]:
    """From samples in -1..1: inverted, collapsed, unchanged or None, with a sentence on it."""
    if not after.isfinite().all():
        return "collapsed", "has collapsed: its output is not finite"
    variety = [_luma(x).std(0, correction=0).mean().item() for x in (before, after, target)]
    contrast = [_luma(x).std((1, 2, 3), correction=0).mean().item() for x in (before, after, target)]
    if any(made < 0.2 * min(given, wanted) for given, made, wanted in (variety, contrast)):
        return "collapsed", "has collapsed: its images are blank, or much the same whatever goes in"
    correlation = _correlation(before, after)
    is_meant = is_paired and _correlation(before, target) < -0.2  # as by a teacher
    if correlation < -0.2 and not is_meant and abs(_polarity(before) - _polarity(target)) < 0.6:
        return "inverted", f"turns dark into light (correlation {correlation:.2f}), though the domains do not differ so"
    change = (after - like(before, after)).abs().mean().item() / LEVEL
    if change < 0.5:
        return "unchanged", "changes nothing: its images are within half a level of their sources"
    return None, f"changes pixels by {change:.0f} levels on average"
