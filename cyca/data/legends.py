"""What the values in a data set's masks mean. This is decided once for a data set, never for each file.

A value is an id, or a colour packed into an integer above all ids.
"""

import colorsys
import csv
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cyca.data import cityscapes
from cyca.data.labels import folded
from cyca.data.tables import read_text
from cyca.errors import CycaError, UsageError

Colour = tuple[int, int, int]
IGNORED = 255
COLOURED = 1 << 24
MOST_UNNAMED = 64
LIST_NAMES = ("classes.txt", "class_names.txt", "classes.csv", "class_dict.csv", "label_colors.txt", "labelmap.txt")
_IGNORED_NAMES = {"void", "ignore", "ignored", "__ignore__"}
_COLUMNS = (
    ("name", "class", "class_name", "class_names", "label"),
    ("id", "index", "value"),
    ("r", "red"),
    ("g", "green"),
    ("b", "blue"),
    ("color", "colour"),
)
_USUAL_COLOURS = dict(zip(cityscapes.NAMES, cityscapes.COLOURS, strict=True))


@dataclass(frozen=True)
class Legend:
    classes: list[str]
    names: dict[int, str | None]  # of each value; None is ignored
    colours: dict[str, Colour] = field(default_factory=dict)
    named: bool = True  # otherwise classes are called by their values

    def without(self, ignored: Collection[str]) -> Legend:
        """Ignore more values, given as ids or as class names."""
        wanted = set(map(folded, ignored))
        gone = {name for value, name in self.names.items() if name and {folded(name), str(value)} & wanted}
        names = {value: None if name in gone else name for value, name in self.names.items()}
        names |= {int(text): None for text in wanted if text.isdecimal()}
        return Legend([name for name in self.classes if name not in gone], names, self.colours, self.named)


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


def find_class_list(root: Path, mask: str) -> Path | None:
    """The list nearest to the masks, in the data set's folder or just above a split of it."""
    top, folders = root.absolute().parent, list(Path(mask).absolute().parents)
    for folder in folders[: folders.index(top) + 1] if top in folders else folders[:2]:
        for name in LIST_NAMES:
            if found := [path for path in folder.glob("*.[tTcC][xXsS][tTvV]") if path.name.lower() == name]:
                return found[0]
    return None


def read_class_list(file: Path) -> Legend:
    """Each line has a name, and perhaps an id, a colour as R G B or #rrggbb, or both. Otherwise lines count from 0."""
    lines = [line.strip() for line in read_text(file).splitlines()]
    lines = [line for line in lines if line.strip(",;\t") and not re.match(r"#(?![0-9a-fA-F]{6}\b)", line)]
    rows = _by_header(lines) or list(map(_row, lines))
    while len(rows) > 2 and not rows[0][1] and sum(not numbers for _, numbers in rows) <= min(2, len(rows) // 2):
        rows.pop(0)  # a title or a header
    counts = {len(numbers) for _, numbers in rows}
    if max(counts, default=0) < 3 and (len(counts) > 1 or len({name for name, _ in rows}) == 1):
        rows, counts = [(line, []) for line in lines], {0}  # the numbers are parts of names, like "speed limit 30"
    if not rows:
        raise CycaError(f"{file} names no classes. Put one on each line, or remove the file.")
    classes: list[str] = []
    names: dict[int, str | None] = {}
    colours: dict[str, Colour] = {}
    for position, (name, numbers) in enumerate(rows):
        if (
            not name
            or len(numbers) not in {0, 1, 3, 4} & {max(counts)}
            or max(numbers[-3:] if len(numbers) > 1 else [0]) > 255
        ):
            raise CycaError(f"{file}: cannot read the line for {name!r}. Use NAME, ID NAME or NAME R G B.")
        meaning = None if folded(name) in _IGNORED_NAMES else name
        names[numbers[0] if len(numbers) in (1, 4) else position] = meaning
        if len(numbers) >= 3:
            names[packed(numbers[-3:])] = meaning
            colours.setdefault(name, unpacked(packed(numbers[-3:])))
        classes += [name] * (meaning is not None and name not in classes)
    return Legend(classes, {IGNORED: None} | names, colours)


def _by_header(lines: list[str]) -> list[tuple[str, list[int]]]:
    """The rows of a table that heads its columns, in whatever order. Otherwise none."""
    for start, delimiter in itertools.product(range(len(lines[:5])), ",;\t"):
        header = [folded(cell.strip('" ')) for cell in lines[start].split(delimiter)]
        name, *numbers = ([header.index(one) for one in spellings if one in header][:1] for spellings in _COLUMNS)
        if name and (any(numbers) or (len(lines) > 2 and header == ["name"])):
            places = [place for found in numbers for place in found]
            table = ([*cells, *[""] * len(header)] for cells in csv.reader(lines[start + 1 :], delimiter=delimiter))
            return [(row[name[0]].strip(), _row("x " + " ".join(row[place] for place in places))[1]) for row in table]
    return []


def _row(line: str) -> tuple[str, list[int]]:
    line = re.sub(r"#([0-9a-fA-F]{6})\b", lambda hex: " {} {} {} ".format(*unpacked(int(hex[1], 16))), line)
    line = re.sub(r"(?<=\d)\.0+\b", "", line)
    words = [word for word in re.split(r"[\s,;:=()\[\]\"]+", line) if word]
    if len(words) == 1:
        return words[0], []
    is_number = [word.isdecimal() and len(word) <= 5 for word in words]
    name = " ".join(word for word, number in zip(words, is_number, strict=True) if not number)
    return name, [int(word) for word, number in zip(words, is_number, strict=True) if number]


def street_legend(ids: Sequence[int], others: Collection[int] = ()) -> Legend:
    names: dict[int, str | None] = dict.fromkeys([IGNORED, *others])
    return Legend(cityscapes.NAMES, names | dict(zip(ids, cityscapes.NAMES, strict=True)), _USUAL_COLOURS)


TRAIN_IDS = street_legend(range(len(cityscapes.NAMES)))
LABEL_IDS = street_legend(cityscapes.LABEL_IDS, range(cityscapes.LAST_LABEL_ID + 1))


def decide_legend(
    values: set[int], palette: Mapping[int, int], listed: Legend | None, expected: Sequence[str] | None
) -> Legend:
    """From all the values that occur, their colours in the files' palette, the class list and a model's classes."""
    if listed is None or (listed.classes and len(listed.classes) == 19 and listed.classes[0].lower() == "road"):
        street = _as_street(values, palette)
        if street is not None and (listed is None or not values <= listed.names.keys()):
            return street
    classes = listed.classes if listed else expected
    if values <= {0, IGNORED} and (classes is None or len(classes) == 2):  # black and white, and nothing ignored
        background, foreground = classes or ("0", "255")
        return Legend([background, foreground], {0: background, IGNORED: foreground}, named=classes is not None)
    if listed is not None:
        by_colour = {value: listed.names[colour] for value, colour in palette.items() if colour in listed.names}
        return Legend(
            listed.classes, listed.names | (by_colour if len(by_colour) == len(palette) else {}), listed.colours
        )
    found = sorted(values - {IGNORED})
    if len(found) > MOST_UNNAMED and expected is None:
        raise UsageError(
            f"--src: the masks hold {len(found)} values, as if they had been blended in resizing. Save them without "
            "smoothing. If there are that many classes, name them in a classes.txt."
        )
    colours = {
        shown(value): unpacked(palette.get(value, value)) for value in found if value in palette or value >= COLOURED
    }
    return Legend(list(map(shown, found)), {IGNORED: None} | {value: shown(value) for value in found}, colours, False)


def _as_street(values: set[int], palette: Mapping[int, int]) -> Legend | None:
    colours = list(map(packed, cityscapes.COLOURS))
    if len(values & set(colours)) >= 3:
        return street_legend(colours, values)
    for ids, legend in (cityscapes.LABEL_IDS, LABEL_IDS), (range(len(colours)), TRAIN_IDS):
        if sum(palette.get(value) == colour for value, colour in zip(ids, colours, strict=True)) >= 2:
            return legend
    # Road among scattered ids. A data set of its own would number its classes without gaps.
    ids = sorted(values - {IGNORED})
    scattered = 7 in ids and 19 <= ids[-1] <= cityscapes.LAST_LABEL_ID and len(ids) < ids[-1] - 1
    return LABEL_IDS if scattered else None
