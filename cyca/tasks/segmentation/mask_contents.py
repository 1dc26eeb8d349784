"""What each mask holds, and what a dataset's masks hold together."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from cyca.data.label_maps import IGNORED, Census, LabelMap, packed, unpacked
from cyca.data.layout import Sample
from cyca.data.mask_files import (
    COLOURED,
    LARGEST_ID,
    SHAPE_TOLERANCE,
    decode_mask,
    palette_colours,
    runs_of,
    solid,
    values_of,
)
from cyca.errors import CycaError
from cyca.io.files import digest_of_bytes
from cyca.io.images import checked_size, read_file

MOST_VALUES = 1024  # of one mask are kept track of. Any more are blends.
FEW_PIXELS, SCARCE_SHARE = 16, 0.001  # a value that has no more of any mask is a slip of the annotator or the tool
LARGEST_CHANNEL_ID = 63  # above this, pure reds, greens and blues are colours


@dataclass(frozen=True, slots=True)
class Contents:
    """Of one mask."""

    values: np.ndarray
    counts: np.ndarray
    solid: np.ndarray  # whether each value forms a region
    colours: np.ndarray | None  # of `values`, in the file's palette
    pixels: int
    lossless: bool
    digest: str
    misfit: str | None  # how its size differs from its image's

    @property
    def holds_ids(self) -> bool:
        return bool((self.solid & (self.values > 1) & (self.values <= LARGEST_ID)).any())

    def meant(self, by_colour: bool) -> list[int]:
        return (self.colours if by_colour and self.colours is not None else self.values).tolist()


def contents_of(sample: Sample) -> Contents | tuple[str, object]:
    """Or else the file that is at fault, and why."""
    if sample.mask is None:
        return sample.path, "it has no mask. Add one with the same stem."
    try:
        height, width = checked_size(read_file(sample.path))
    except CycaError as error:
        return sample.path, str(error)
    try:
        image = decode_mask(data := read_file(sample.mask))
    except CycaError as error:
        return sample.mask, str(error)
    rows, columns = image.pixels.shape[:2]
    misfit = None if (rows, columns) == (height, width) else f"{columns}x{rows} for {width}x{height}"
    if abs(math.log(rows * width / (columns * height))) > SHAPE_TOLERANCE:
        return sample.mask, f"the mask is {columns}x{rows}, but its image is {width}x{height}. Give them one size."
    runs, lengths = runs_of(image)
    values, positions = np.unique(runs, return_inverse=True)
    counts = np.bincount(positions, lengths)
    kept = np.sort(np.argsort(-counts)[:MOST_VALUES])
    values, counts = values[kept], counts[kept]
    colours = None if image.palette is None else palette_colours(image, values)
    regions = np.isin(values, solid(values_of(image.pixels), 3))
    return Contents(values, counts, regions, colours, rows * columns, image.lossless, digest_of_bytes(data), misfit)


class Values:
    """How the values stored in some masks are brought to one form: ids, or else colours."""

    def __init__(self, contents: Sequence[Contents], listed: LabelMap | None) -> None:
        self.contents = contents
        pairs = {
            pair
            for one in contents
            if one.colours is not None
            for pair in zip(one.meant(False), one.meant(True), strict=True)
        }
        # An optimiser gives each file a palette of its own, and then only the colours mean anything.
        self.by_colour = len(pairs) > len(dict(pairs)) or (
            bool(pairs) and any(one.values[-1] >= COLOURED for one in contents)
        )
        self._palette = {} if self.by_colour else dict(pairs)
        stored = {value for one in contents for value in one.meant(self.by_colour)}
        self.plain = _plain(stored, listed is not None and bool(listed.colours) and max(listed.names) >= COLOURED)

    def of(self, contents: Contents) -> list[int]:
        return [self.plain[value] for value in contents.meant(self.by_colour)]

    def census(self, ignored: Collection[str]) -> Census:
        """Without the values that are `ignored` by number."""
        frequencies: dict[int, float] = defaultdict(float)
        regions, many, plenty, together = set[int](), set[int](), set[int](), False
        for one in self.contents:
            values = self.of(one)
            together |= 1 in values and IGNORED in values
            for value, count, is_region in zip(values, one.counts.tolist(), one.solid.tolist(), strict=True):
                frequencies[value] += count / one.pixels / len(self.contents)
                regions.update([value] * is_region)
                many.update([value] * (count > FEW_PIXELS))
                plenty.update([value] * (count > max(FEW_PIXELS, SCARCE_SHARE * one.pixels)))
        frequencies = {
            value: frequency
            for value, frequency in frequencies.items()
            if str(value) not in ignored or value in (0, IGNORED)
        }
        found = frequencies.keys()
        return Census(frequencies, found - regions, found - plenty, found - regions - many, self._palette, together)


def _plain(stored: set[int], listed_by_colour: bool) -> dict[int, int]:
    """Ids are often saved as colours: grey ones, or in one channel alone, as CARLA does."""
    colours = {value: unpacked(value) for value in stored if value >= COLOURED}
    same = {value: value for value in stored}
    if not colours or listed_by_colour:
        return same
    used = [channel for channel in zip(*colours.values(), strict=True) if any(channel)]
    if all(r == g == b for r, g, b in colours.values()) or (len(used) == 1 and max(used[0]) <= LARGEST_CHANNEL_ID):
        return same | {value: max(colour) for value, colour in colours.items()}
    return same | {value: packed([value] * 3) for value in stored if value in (0, IGNORED)}  # a mask without colours
