"""Dice and boundary F1. Both come from counts that add up over images, shards and ranks."""

import math
from typing import Any

import numpy as np

TOLERANCE = 2  # pixels of the mask, as the crow flies
BOUNDARY_COUNTS = 4


def boundary_counts(truth: np.ndarray, found: np.ndarray, classes: int) -> np.ndarray:
    """For each class of two HW masks: its true boundary pixels, those near a predicted one, and the same in reverse."""
    height, width = (side + TOLERANCE for side in truth.shape)  # the margin keeps rows, and classes, apart
    found = np.where(truth < classes, found, truth)  # where nothing is known, nothing is predicted
    sides = [_boundary(mask, classes, height, width) for mask in (truth, found)]
    columns = [part for own, other in (sides, sides[::-1]) for part in (own, own[_is_near(own, other, width)])]
    return np.stack([np.bincount(part // (height * width), minlength=classes) for part in columns], 1)


def _boundary(mask: np.ndarray, classes: int, height: int, width: int) -> np.ndarray:
    """The pixels that differ from one of their four neighbours, as sorted places in a [class, row, column] grid."""
    edge, down, across = np.zeros(mask.shape, bool), mask[1:] != mask[:-1], mask[:, 1:] != mask[:, :-1]
    for part, differs in (edge[1:], down), (edge[:-1], down), (edge[:, 1:], across), (edge[:, :-1], across):
        part |= differs
    rows, columns = np.divmod(np.flatnonzero(edge & (mask < classes)), mask.shape[1])
    return np.sort((mask[rows, columns].astype(np.int64) * height + rows) * width + columns)


def _is_near(places: np.ndarray, others: np.ndarray, width: int) -> np.ndarray:
    near = np.zeros(len(places), bool)
    for down in range(-TOLERANCE, TOLERANCE + 1):
        middle, reach = places + down * width, math.isqrt(TOLERANCE**2 - down**2)
        near |= others.searchsorted(middle - reach) < others.searchsorted(middle + reach, "right")
    return near


def more_scores(confusion: np.ndarray, boundaries: np.ndarray, classes: list[str]) -> dict[str, Any]:
    """A class is left out of a score if it has no pixels, or no boundary, on either side."""
    areas = confusion.sum(0) + confusion.sum(1)
    dice = {name: float(2 * confusion[c, c] / areas[c]) for c, name in enumerate(classes) if areas[c]}
    rows = zip(classes, boundaries.tolist(), strict=True)
    f1 = {name: _f1(*counts) for name, counts in rows if any(counts)}
    return {
        "mean_dice": float(np.mean(list(dice.values()))),
        "dice": dice,
        "mean_boundary_f1": float(np.mean(list(f1.values()))) if f1 else None,
        "boundary_f1": f1,
        "boundary_counts": boundaries.tolist(),
    }


def _f1(true: int, recalled: int, predicted: int, right: int) -> float:
    recall, precision = recalled / max(true, 1), right / max(predicted, 1)
    return 2 * recall * precision / (recall + precision or 1)
