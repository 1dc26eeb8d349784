"""Which values are black and white, and bringing any image's values to a network."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cyca.errors import CycaError
from cyca.io.formats.image import Image

type Range = tuple[int, int]  # of a 16-bit picture, whose values may not leave it
type BandRanges = tuple[tuple[float, ...], tuple[float, ...]]  # the lows and the highs. Values may lie beyond them.
type AnyRange = Range | BandRanges
TAIL = 0.001  # of a band's values lie beyond each end of a learnt range, so that a few glints do not darken the rest
SAMPLED_SIDE = 128


def is_per_band(levels: AnyRange | None) -> bool:
    return levels is not None and isinstance(levels[0], tuple)


def whole_range(levels: Any) -> Range | None:
    return None if is_per_band(levels) else levels


def bands_of(levels: AnyRange | None) -> int | None:
    """How many a network with these levels takes, unless it takes grey or colour."""
    count = np.size(levels[0]) if levels else 1
    return None if count in (1, 3) else count


def ends(levels: AnyRange, bands: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The lows and the spans, to broadcast over a last axis. Colours' ranges are averaged for one of 1 `bands`."""
    low, high = (np.atleast_1d(np.array(part, np.float64)) for part in levels)
    low, high = (low.mean(keepdims=True), high.mean(keepdims=True)) if bands == 1 else (low, high)
    return low.astype(np.float32), (high - low).astype(np.float32)


def for_bands(levels: AnyRange, count: int) -> BandRanges:
    if count != np.size(levels[0]) != 1:
        raise CycaError(
            f"--range is for {np.size(levels[0])} bands, and there are {count}. Give one range, or one each."
        )
    low, high = (tuple(np.broadcast_to(np.array(part, float), count).tolist()) for part in levels)
    return low, high


def as_stated(stated: AnyRange | None, learnt: AnyRange | None) -> AnyRange | None:
    """What --range says, in the form that the data needs."""
    return for_bands(stated, np.size(learnt[0])) if stated and learnt and is_per_band(learnt) else stated or learnt


def shown(levels: AnyRange) -> str:
    """As --range takes it."""
    return ",".join(f"{low:g}:{high:g}" for low, high in zip(*map(np.atleast_1d, levels), strict=True))


def some_values(image: Image) -> np.ndarray:
    """[N, bands], with NaN where there is no data."""
    places = tuple(slice(None, None, -(-side // SAMPLED_SIDE)) for side in image.pixels.shape[:2])
    values = image.pixels[places].astype(np.float32)
    if image.gaps is not None:
        values[image.gaps[places]] = np.nan
    return values.reshape(-1, values.shape[2])


def learnt_range(samples: Sequence[np.ndarray]) -> BandRanges:
    """From `some_values` of a few images."""
    lows, highs = [], []
    for band in np.concatenate(samples).T:
        band = known if len(known := band[np.isfinite(band)]) else np.zeros(1)
        low, high = np.quantile(band, [TAIL, 1 - TAIL], method="nearest").tolist()
        low, high = (low, high) if low < high else (float(band.min()), float(band.max()))
        lows.append(low)
        highs.append(high if low < high else low + max(abs(low), 1))
    return tuple(lows), tuple(highs)


def in_common(one: AnyRange | None, other: AnyRange | None) -> list[AnyRange | None]:
    """Two domains in the same unit share a range. Otherwise what each happens to show would shift every value."""
    if one is None or other is None or not (is_per_band(one) and is_per_band(other)):
        return [one, other]
    if np.size(one[0]) != np.size(other[0]):
        return [one, other]
    lows, highs = np.array([one[0], other[0]]), np.array([one[1], other[1]])
    if np.median((highs.min(0) - lows.max(0)) / (highs.max(0) - lows.min(0))) < 1 / 3:
        return [one, other]
    return [(tuple(lows.min(0).tolist()), tuple(highs.max(0).tolist()))] * 2


def bands_for(image: Image, levels: AnyRange | None) -> int:
    """How many of the image's first bands a network with these levels is given."""
    has, wanted = image.pixels.shape[2], bands_of(levels)
    if has == wanted or (wanted is None and has in (1, 3)):
        return has
    if wanted is None and image.starts_with_colours:
        return 3
    takes = wanted or "grey or colour"
    raise CycaError(f"it has {has} band{'s' * (has > 1)}, and the network takes {takes}. Train one on such images.")


def for_network(image: Image, levels: AnyRange | None) -> np.ndarray:
    """A picture's own 8 or 16 bits. Other values come as float32, with their range at 0 to 1 and nothing clipped."""
    count = bands_for(image, levels)
    pixels = np.ascontiguousarray(filled(image)[..., :count])
    if pixels.dtype == np.uint8 and count in (1, 3):
        return pixels
    if pixels.dtype == np.uint16 and not is_per_band(levels) and not (image.is_measured and levels):
        check_levels(pixels, whole_range(levels))
        return pixels
    if levels is None:
        raise CycaError(
            "its values have no fixed black and white, and the network was made for 8-bit pictures. "
            f"Say which they are, as in --range={shown(learnt_range([some_values(image)[:, :count]]))}."
        )
    low, span = ends(levels, count)
    return (pixels.astype(np.float32, copy=False) - low) / span


def filled(image: Image) -> np.ndarray:
    """Each gap takes the value of a neighbour with data, so that a network sees no edge there."""
    pixels, gaps = image.pixels, image.gaps
    if gaps is None or not gaps.any():
        return pixels
    pixels = np.where(gaps, pixels.dtype.type(0), pixels)
    for axis in 1, 0:
        places = np.arange(gaps.shape[axis], dtype=np.int32).reshape(-1, *[1] * (2 - axis))
        nearest = np.maximum.accumulate(np.where(gaps, gaps.argmin(axis, keepdims=True).astype(np.int32), places), axis)
        pixels, gaps = np.take_along_axis(pixels, nearest, axis), gaps.all(axis, keepdims=True)
    return pixels


def check_levels(pixels: np.ndarray, levels: Range | None) -> None:
    """Refuse 16-bit values that a network would see as too dark, or as beyond white."""
    low, high = int(pixels.min()), int(pixels.max())
    if levels is None and 0 < high < 2**14:
        bits = next(bits for bits in (8, 10, 12, 14) if high < 2**bits)
        raise CycaError(
            f"its 16-bit values end at {high}, which is very dark unless the data has fewer bits. "
            f"Say which: --range 0:{2**bits - 1} for {bits} bits, or --range 0:65535."
        )
    if levels is not None and (low < levels[0] or high > levels[1]):
        raise CycaError(f"its values, {low} to {high}, leave the range {levels[0]}:{levels[1]}. Widen it with --range.")
