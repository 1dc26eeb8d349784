"""What the values in a dataset's masks mean. This is decided once for a dataset, never for each file."""

import colorsys
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from cyca.data import cityscapes
from cyca.data.labels import folded
from cyca.data.mask_files import COLOURED, LARGEST_ID
from cyca.errors import UsageError

Colour = tuple[int, int, int]
IGNORED = 255
MOST_UNNAMED = 64
NEAR_WHITE = 240
LEVEL_GAP = 8  # grey levels that were chosen to be told apart by eye differ by at least this
LEAST_BLENDS, MOST_BLENDED = 4, 0.25  # so many thin values, over at most this fraction of the pixels, are blended edges
STREET_IDS, STREET_FRACTION = 8, 0.95  # of Cityscapes' ids must occur, and its ids cover this fraction of the pixels
_USUAL_COLOURS = dict(zip(cityscapes.NAMES, cityscapes.COLOURS, strict=True))


@dataclass(frozen=True)
class Census:
    """What all of a dataset's masks hold."""

    frequencies: dict[int, float]  # of the pixels
    thin: set[int]  # values that form no region anywhere
    scarce: set[int]  # that cover next to nothing of any mask
    specks: set[int]  # that are thin, and a few pixels at most
    palette: dict[int, int]  # each index's colour
    one_beside_white: bool  # whether any one mask holds both 1 and 255

    def noise(self) -> set[int]:
        """Stray pixels and blended edges. Ids that count up without a gap are classes, however small."""
        counted = {value for place, value in enumerate(sorted(self.frequencies)) if value <= place + 1}
        thin = self.thin - counted - {IGNORED}
        blended = len(thin) >= LEAST_BLENDS and sum(self.frequencies[value] for value in thin) <= MOST_BLENDED
        return (thin | self.scarce if blended else self.specks) - counted - {IGNORED}


@dataclass(frozen=True)
class LabelMap:
    classes: list[str]
    names: dict[int, str | None]  # of each value; None is ignored
    colours: dict[str, Colour] = field(default_factory=dict)
    named: bool = True  # otherwise classes are called by their values
    lines: list[str | None] = field(default_factory=list)  # of a list that gives names alone

    def without(self, ignored: Collection[str]) -> LabelMap:
        """Ignore more values, given as ids or as class names."""
        wanted = set(map(folded, ignored))
        gone = {name for value, name in self.names.items() if name and {folded(name), str(value)} & wanted}
        names = {value: None if name in gone else name for value, name in self.names.items()}
        names |= {int(text): None for text in wanted if text.isdecimal()}
        return replace(self, classes=[name for name in self.classes if name not in gone], names=names)


def packed(colour: Sequence[int]) -> int:
    return COLOURED | colour[0] << 16 | colour[1] << 8 | colour[2]


def unpacked(value: int) -> Colour:
    return value >> 16 & 255, value >> 8 & 255, value & 255


def shown(value: int) -> str:
    return str(value) if value < COLOURED else f"#{value - COLOURED:06x}"


def colours_for(classes: Sequence[str], known: Mapping[str, Colour]) -> list[Colour]:
    """The data's own colours, else the usual ones of street classes, else hues that lie far apart."""
    colours: list[Colour] = []
    for index, name in enumerate(classes):
        colour, turn = known.get(name) or _USUAL_COLOURS.get(folded(name)), index
        while colour is None or colour in colours:
            hue = colorsys.hsv_to_rgb(turn * 0.618 % 1, 0.9 - 0.3 * (turn // 2 % 2), 1 - 0.3 * (turn % 2))
            colour, turn = (round(255 * hue[0]), round(255 * hue[1]), round(255 * hue[2])), turn + len(classes)
        colours.append(colour)
    return colours


def street_label_map(ids: Sequence[int], others: Collection[int] = ()) -> LabelMap:
    names: dict[int, str | None] = dict.fromkeys([IGNORED, *others])
    return LabelMap(cityscapes.NAMES, names | dict(zip(ids, cityscapes.NAMES, strict=True)), _USUAL_COLOURS)


TRAIN_IDS = street_label_map(range(len(cityscapes.NAMES)))
LABEL_IDS = street_label_map(cityscapes.LABEL_IDS, range(cityscapes.LAST_LABEL_ID + 1))


def decide_label_map(census: Census, listed: LabelMap | None, expected: Sequence[str] | None) -> LabelMap:
    """From the values that occur, the class list and a model's classes."""
    values, classes = census.frequencies.keys() - census.noise(), listed.classes if listed else expected
    if listed is None or _are_streets(listed.classes):
        street = _as_street(census, values, classes)
        if street is not None and (listed is None or not values <= listed.names.keys()):
            return street
    if (classes is None or len(classes) == 2) and _is_black_and_white(census):
        return _two_classes(census, classes, listed)
    values -= set() if _are_grey_levels(values) else {IGNORED}
    if listed is not None:
        return _as_listed(listed, values, census.palette)
    if expected is not None:
        return _for_model(census, values, expected)
    if len(values) > MOST_UNNAMED:
        raise UsageError(
            f"--src: the masks hold {len(values)} values, as if they had been blended in resizing. Save them without "
            "smoothing. If there are that many classes, name them in a classes.txt."
        )
    return _by_value(sorted(values), census.palette)


def _two_classes(census: Census, classes: Sequence[str] | None, listed: LabelMap | None) -> LabelMap:
    pair = list(classes or ("0", "255"))
    dark, light = pair[::-1] if listed and listed.names[IGNORED] == pair[0] else pair
    least = 1 if _saved_two_ways(census) else 128
    names: dict[int, str | None] = {
        value: light if value >= least else dark for value in (0, IGNORED, *census.frequencies)
    }
    return LabelMap(pair, names, named=classes is not None)


def _saved_two_ways(census: Census) -> bool:
    """Some masks mark their objects with 1, and the others with 255."""
    return census.frequencies.keys() == {0, 1, IGNORED} and not census.one_beside_white


def _for_model(census: Census, values: set[int], expected: Sequence[str]) -> LabelMap:
    """Masks without a class list, for a model whose classes have names or are called by their values."""
    by_value = any(re.fullmatch(r"\d+|#\w{6}", name) and name != str(place) for place, name in enumerate(expected))
    if not by_value and (ranked := _ranked(values, expected)):
        return LabelMap(list(expected), {IGNORED: None} | ranked)
    known = {value for value in census.frequencies if shown(value) in expected or value < len(expected)}
    return _by_value(sorted((values - {IGNORED}) | known), census.palette)


def _by_value(values: list[int], palette: Mapping[int, int]) -> LabelMap:
    colours = {shown(one): unpacked(palette.get(one, one)) for one in values if one in palette or one >= COLOURED}
    return LabelMap(list(map(shown, values)), {IGNORED: None} | {one: shown(one) for one in values}, colours, False)


def _as_listed(listed: LabelMap, values: set[int], palette: Mapping[int, int]) -> LabelMap:
    by_colour = {value: listed.names[colour] for value, colour in palette.items() if colour in listed.names}
    by_voc = {_voc_colour(place): name for place, name in enumerate(listed.lines)}
    if values and values <= by_voc.keys() | {_voc_colour(IGNORED)}:
        return replace(listed, names=listed.names | {_voc_colour(IGNORED): None} | by_voc)
    more = by_colour if palette and len(by_colour) == len(palette) else _ranked(values, listed.lines)
    return replace(listed, names=listed.names | more)


def _voc_colour(index: int) -> int:
    """Pascal VOC's colour for a class, which LabelMe and others paint with. It deals the index's bits to R, G and B."""
    return packed([sum((index >> 3 * bit + channel & 1) << 7 - bit for bit in range(3)) for channel in range(3)])


def _ranked(values: set[int], names: Sequence[str | None]) -> dict[int, str | None]:
    """As many values as names go together in order, if they cannot be the names' positions."""
    ordered = sorted(values)
    if not ordered or len(ordered) != len(names) or (ordered[-1] >= COLOURED and ordered[:-1] != [COLOURED]):
        return {}  # colours have no order, but for one on black
    fits = ordered == list(range(1, len(names) + 1)) or not any(0 < value < len(names) for value in ordered)
    return dict(zip(ordered, names, strict=True)) if fits else {}


def _is_black_and_white(census: Census) -> bool:
    """Then white is a class, and not the mark of unlabelled pixels."""
    values = census.frequencies.keys()
    between = values - {0, IGNORED}
    if not between or _saved_two_ways(census):
        return True
    if max(values) != IGNORED:
        return False
    rippled = any(value >= NEAR_WHITE for value in between)  # as JPEG leaves both ends
    rest = {value for value in between if not (rippled and min(value, IGNORED - value) <= IGNORED - NEAR_WHITE)}
    return rest <= census.specks or (
        rest <= census.thin | census.scarce and len(between) > 1 and max(rest) > LARGEST_ID
    )


def _are_grey_levels(values: set[int]) -> bool:
    """As 0, 128 and 255 are. Beside small ids, 255 marks unlabelled pixels."""
    ordered = sorted(values)
    apart = all(high - low >= LEVEL_GAP for low, high in itertools.pairwise(ordered))
    return len(ordered) > 2 and ordered[-1] == IGNORED and ordered[-2] > LARGEST_ID and apart


def _are_streets(classes: Sequence[str]) -> bool:
    return len(classes) == len(cityscapes.NAMES) and classes[0].lower() == "road"


def _as_street(census: Census, values: set[int], classes: Sequence[str] | None) -> LabelMap | None:
    colours = list(map(packed, cityscapes.COLOURS))
    if len(values & set(colours)) >= 3:
        return street_label_map(colours, census.frequencies)
    for ids, label_map in (cityscapes.LABEL_IDS, LABEL_IDS), (range(len(colours)), TRAIN_IDS):
        if sum(census.palette.get(value) == colour for value, colour in zip(ids, colours, strict=True)) >= 2:
            return label_map
    if not len(colours) <= max(values - {IGNORED}, default=0) <= cityscapes.LAST_LABEL_ID:
        return None
    if classes is not None and len(classes) == len(colours):  # the ids do not fit as they are
        return LABEL_IDS if _are_streets(classes) or all(map(str.isdecimal, classes)) else None
    # Many of its ids, hardly any of those that it leaves out, and more road than almost anything.
    road, frequencies = cityscapes.LABEL_IDS[0], census.frequencies
    covered = sum(frequencies.get(value, 0) for value in (*range(road), *cityscapes.LABEL_IDS, IGNORED))
    likely = len(values & set(cityscapes.LABEL_IDS)) >= STREET_IDS and covered >= STREET_FRACTION * sum(
        frequencies.values()
    )
    return LABEL_IDS if likely and road in sorted(frequencies, key=frequencies.__getitem__)[-3:] else None
