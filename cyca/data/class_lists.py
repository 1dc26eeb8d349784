"""Finding and reading the files that name the classes of masks."""

import contextlib
import csv
import itertools
import json
import os
import re
from pathlib import Path

from cyca.data.label_maps import IGNORED, Colour, LabelMap, packed, unpacked
from cyca.data.labels import folded
from cyca.data.tables import read_text
from cyca.errors import CycaError

LIST_NAMES = (
    *("classes.txt", "class_names.txt", "classes.csv", "class_dict.csv", "label_colors.txt", "labelmap.txt"),
    *("label_names.txt", "_classes.csv", "label_class_dict.csv", "class_dict_seg.csv", "id2label.json"),
)
_IGNORED_NAMES = {"void", "ignore", "ignored", "__ignore__"}
_COLUMNS = (
    ("name", "class", "class_name", "class_names", "label"),
    ("id", "index", "value", "pixel value"),
    ("r", "red"),
    ("g", "green"),
    ("b", "blue"),
    ("color", "colour"),
)
_NAME_THEN_COLOUR = re.compile(r'"?([^\W\d][^,;:=\t"]*)"?[,;:=\t][\s(\["]*(\d+)\W+(\d+)\W+(\d+)[\s)\]"]*(:.*)?')
Row = tuple[str, list[int]]  # a name with its id, its colour or both


def find_class_list(root: Path, mask: str, known: dict[str, Path | None] | None = None) -> Path | None:
    """The list nearest to a mask, in the dataset's folder or just above a split of it. `known` spares listings."""
    known = {} if known is None else known
    top, folders = Path(os.path.abspath(root)).parent, list(Path(os.path.abspath(mask)).parents)
    for folder in map(str, folders[: folders.index(top) + 1] if top in folders else folders[:2]):
        if folder not in known:
            known[folder] = _list_in(folder)
        if known[folder]:
            return known[folder]
    return None


def _list_in(folder: str) -> Path | None:
    with contextlib.suppress(OSError):
        found = {name.lower(): name for name in os.listdir(folder) if name.lower() in LIST_NAMES}
        return next((Path(folder, found[name]) for name in LIST_NAMES if name in found), None)
    return None


def read_class_list(file: Path) -> LabelMap:
    """Each line has a name, and perhaps an id, a colour as R G B or #rrggbb, or both. Otherwise lines count from 0."""
    rows = _json_rows(file) if file.suffix.lower() == ".json" else _text_rows(read_text(file))
    if not rows:
        raise CycaError(f"{file} names no classes. Put one on each line, or remove the file.")
    widest = max(len(numbers) for _, numbers in rows)
    names: dict[int, str | None] = {}
    colours: dict[str, Colour] = {}
    for position, (name, numbers) in enumerate(rows, -(rows[0][0] == "__ignore__")):  # LabelMe counts it as -1
        if not name or len(numbers) not in {0, 1, 3, 4} & {widest} or (widest > 1 and max(numbers[-3:]) > 255):
            raise CycaError(f"{file}: cannot read the line for {name!r}. Use NAME, ID NAME or NAME R G B.")
        meaning = None if folded(name) in _IGNORED_NAMES else name
        names[numbers[0] if widest in (1, 4) else position] = meaning
        if widest >= 3:
            names[packed(numbers[-3:])] = meaning
            colours.setdefault(name, unpacked(packed(numbers[-3:])))
    classes = list(dict.fromkeys(name for name, _ in rows if folded(name) not in _IGNORED_NAMES))
    lines = [] if widest else [names[position] for position in names if position >= 0]
    return LabelMap(classes, {IGNORED: None} | names, colours, lines=lines)


def _json_rows(file: Path) -> list[Row]:
    try:
        return sorted(
            ((str(name), [int(key)]) for key, name in json.loads(read_text(file)).items()), key=lambda row: row[1]
        )
    except ValueError, AttributeError, RecursionError:
        raise CycaError(f'{file} is no list of classes. Write it as {{"0": "road", "1": "car"}}.') from None


def _text_rows(text: str) -> list[Row]:
    lines = [line.strip() for line in text.splitlines()]
    lines = [line for line in lines if line.strip(",;\t") and not re.match(r"#(?![0-9a-fA-F]{6}\b)", line)]
    rows = _by_header(lines) or list(map(_row, lines))
    while len(rows) > 2 and not rows[0][1] and sum(not numbers for _, numbers in rows) <= min(2, len(rows) // 2):
        rows.pop(0)  # a title or a header
    counts = {len(numbers) for _, numbers in rows}
    # Numbers may be parts of names, as in "speed limit 30".
    if counts == {3, 4}:
        return [(" ".join([name, *map(str, numbers[:-3])]), numbers[-3:]) for name, numbers in rows]
    if max(counts, default=0) >= 3 or (counts < {0, 1} and len({name for name, _ in rows}) > 1):
        return rows
    numbered = [re.fullmatch(r"(\d{1,5})[\s,;:=]+(.+)", line) for line in lines]
    if all(numbered):
        return [(match[2], [int(match[1])]) for match in numbered if match]
    return [(line, []) for line in lines]


def _by_header(lines: list[str]) -> list[Row]:
    """The rows of a table that heads its columns, in whatever order. Otherwise none."""
    for start, delimiter in itertools.product(range(len(lines[:5])), ",;\t"):
        header = [folded(cell.strip('" ')) for cell in lines[start].split(delimiter)]
        name, *numbers = ([header.index(one) for one in spellings if one in header][:1] for spellings in _COLUMNS)
        if name and (any(numbers) or (len(lines) > 2 and header == ["name"])):
            places = [place for found in numbers for place in found]
            table = ([*cells, *[""] * len(header)] for cells in csv.reader(lines[start + 1 :], delimiter=delimiter))
            return [(row[name[0]].strip(), _row("x " + " ".join(row[place] for place in places))[1]) for row in table]
    return []


def _row(line: str) -> Row:
    if match := _NAME_THEN_COLOUR.fullmatch(line):  # as CVAT writes them
        return match[1].strip(), [int(number[:9]) for number in match.group(2, 3, 4)]
    line = re.sub(r"#([0-9a-fA-F]{6})\b", lambda hex: " {} {} {} ".format(*unpacked(int(hex[1], 16))), line)
    line = re.sub(r"(?<=\d)\.0+\b", "", line)
    words = [word for word in re.split(r"[\s,;:=()\[\]\"]+", line) if word]
    if len(words) == 1:
        return words[0], []
    is_number = [word.isdecimal() and len(word) <= 5 for word in words]
    name = " ".join(word for word, number in zip(words, is_number, strict=True) if not number)
    return name, [int(word) for word, number in zip(words, is_number, strict=True) if number]
