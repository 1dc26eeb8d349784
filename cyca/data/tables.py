"""Reading and writing lists, CSV files and JSON Lines files of images."""

import csv
import io
import json
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cyca.data.layout import marked, stem_of
from cyca.errors import CycaError
from cyca.io.csv_escape import as_text, from_text, path_as_text
from cyca.io.images import has_image_suffix

TABLE_SUFFIXES = (".txt", ".lst", ".list", ".csv", ".tsv", ".jsonl")
MAX_TABLE_BYTES = 2**30
FIRST_ROWS = 50  # in which bare ids are looked for
Numbered = list[tuple[int, list[str]]]  # rows with their line numbers


@dataclass(frozen=True)
class Table:
    file: Path
    delimiter: str  # a space for a list
    header: list[str] | None
    rows: list[list[str]]  # as they are written
    path_column: int
    objects: list[dict[str, Any]] | None = None  # the rows of a JSON Lines file
    base: Path | None = None
    located: dict[int, list[str]] = field(default_factory=dict)  # the files under `base`, by column and row
    in_place: bool = False  # cells name their files loosely, and keep that form

    @property
    def names(self) -> list[str]:
        """Each column's heading in one spelling, or nothing."""
        names = [re.sub(r"[ -]", "_", _meant(name).lower()) for name in self.header or []]
        return names + [""] * (max(map(len, self.rows)) - len(names))

    def column(self, index: int) -> list[str]:
        return [_meant(row[index]) if index < len(row) else "" for row in self.rows]

    def file_names(self, column: int) -> list[str]:
        return [cell.replace("\\", "/") for cell in self.column(column)]

    def file_columns(self) -> list[int]:
        """That of the images, and those that name other files, such as masks."""

        def name_files(cells: list[str]) -> bool:
            return any(cells) and all(
                has_image_suffix(cell) and not re.search("\0|://", cell) for cell in cells if cell
            )

        own = self.file_names(self.path_column)
        others = ((column, self.file_names(column)) for column in range(len(self.names)) if column != self.path_column)
        # A column of file names beside one of their paths names nothing new.
        return [
            self.path_column,
            *(
                column
                for column, cells in others
                if name_files(cells) and not all(map(_same_file, cells, own, strict=True))
            ),
        ]

    def root(self) -> Path:
        """Where `paths` start."""
        return self.base or self.file.parent

    def paths(self) -> list[str]:
        return self.located.get(self.path_column) or self.file_names(self.path_column)

    def with_paths(self, renamed: Iterable[tuple[int, str]]) -> bytes:
        """The file again, with only the given rows and their new paths. A copy's mask takes the copy's mark."""
        lines, images = [], self.paths()
        for index, path in renamed:
            stem, old = stem_of(path), stem_of(images[index])
            mark = stem.removesuffix(old) if stem.endswith(old) else ""
            files = {column: marked(paths[index], mark) for column, paths in self.located.items() if paths[index]}
            cells = {
                column: self._cell(index, column, new) for column, new in (files | {self.path_column: path}).items()
            }
            lines.append(self._line(index, cells))
        heading = [self._joined(self.header)] if self.header and self.objects is None else []
        return "".join([*heading, *lines]).encode(errors="surrogateescape")

    def _cell(self, index: int, column: int, path: str) -> str:
        if not self.in_place:
            return path_as_text(path)
        old, name = _meant(self.rows[index][column]), path.rpartition("/")[2]
        name = name if has_image_suffix(old) else os.path.splitext(name)[0]
        return path_as_text(old[: max(old.rfind("/"), old.rfind("\\")) + 1] + name)

    def _line(self, index: int, cells: dict[int, str]) -> str:
        if self.objects is None or self.header is None:
            return self._joined([cells.get(column, cell) for column, cell in enumerate(self.rows[index])])
        changed = {self.header[column]: cell for column, cell in cells.items()}
        return json.dumps(self.objects[index] | changed, ensure_ascii=False) + "\n"

    def _joined(self, row: list[str]) -> str:
        if self.delimiter == " ":
            return " ".join(row) + "\n"
        text = io.StringIO()
        csv.writer(text, delimiter=self.delimiter, lineterminator="\n").writerow(as_text(from_text(one)) for one in row)
        return text.getvalue()


def _meant(cell: str) -> str:
    return from_text(cell).strip() if cell.startswith("'") else cell.strip()


def _same_file(one: str, other: str) -> bool:
    return f"/{one}".endswith(f"/{other}") or f"/{other}".endswith(f"/{one}")


def _names_image(cell: str) -> bool:
    return has_image_suffix(cell.strip())


def read_text(file: Path) -> str:
    if file.stat().st_size > MAX_TABLE_BYTES:
        raise CycaError(f"{file} is over the limit of 1 GiB for a text file. Split it.")
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise CycaError(f"{file} is not UTF-8 text. Save it as UTF-8 (in Excel: CSV UTF-8).") from None


def read_table(file: Path, is_id: Callable[[str], bool]) -> Table:
    """`is_id` says whether a cell without an extension names an image. It is asked only if none has one."""
    text = read_text(file)
    objects = _objects(file, text) if file.suffix.lower() == ".jsonl" else None
    readings = {",": _as_rows(objects)} if objects is not None else {one: _rows(file, text, one) for one in "\t;, "}
    for names_image, most in (_names_image, None), (lambda cell: is_id(_meant(cell)), FIRST_ROWS):
        # The right delimiter is the one that sets image names apart in cells of their own.
        fits = {
            key: _fit(rows[:most], names_image, key == " " and file.suffix.lower() != ".csv")
            for key, rows in readings.items()
        }
        delimiter = max(fits, key=fits.__getitem__)
        if fits[delimiter][0]:
            return _table(file, delimiter, readings[delimiter], names_image, objects)
    raise CycaError(f"{file} names no images. Each row needs a path, such as cats/1.jpg, or the stem of one nearby.")


def _table(
    file: Path, delimiter: str, numbered: Numbered, names_image: Callable[[str], bool], objects: list[Any] | None
) -> Table:
    first = 1 if objects else next(index for index, (_, row) in enumerate(numbered) if any(map(names_image, row)))
    rows = [row for _, row in numbered[first:]]
    above = numbered[first - 1][1] if first and delimiter != " " else []
    header = above if len(_filled(above)) >= len(_filled(rows[0])) else None
    path_column = _path_column(rows, header, names_image)
    for line, row in numbered[first:]:
        cell = row[path_column] if path_column < len(row) else ""
        if "\0" in cell or not (_names_image(cell) if names_image is _names_image else cell.strip()):
            raise CycaError(f"{file}, line {line}: {delimiter.join(row)[:80]!r} names no image. Mend or remove it.")
    return Table(file, delimiter, header, rows, path_column, objects)


def _path_column(rows: list[list[str]], header: list[str] | None, names_image: Callable[[str], bool]) -> int:
    """The one that names the most images. Row numbers and labels may pass for ids, so a heading counts too."""

    def merit(column: int) -> tuple[bool, int, bool]:
        cells = {row[column] for row in rows[:FIRST_ROWS] if column < len(row) and names_image(row[column])}
        heading = header[column].strip().lower() if header and column < len(header) else "file"
        return bool(cells and heading), len(cells), any("/" in cell and "://" not in cell for cell in cells)

    return max(range(len(rows[0])), key=merit)


def _objects(file: Path, text: str) -> list[dict[str, Any]]:
    objects = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            objects += [{**json.loads(line)}] if line.strip() else []
        except ValueError, TypeError, RecursionError:
            raise CycaError(f"{file}, line {number}: it is not a JSON object. Mend or remove it.") from None
    return objects


def _as_rows(objects: list[dict[str, Any]]) -> Numbered:
    keys = list(dict.fromkeys(key for one in objects for key in one))
    rows = ([str(one[key]) if isinstance(one.get(key), str | int | float) else "" for key in keys] for one in objects)
    return list(enumerate([keys, *rows]))


def _rows(file: Path, text: str, delimiter: str) -> Numbered:
    """Rows that hold something."""
    if delimiter == " ":
        rows = list(enumerate(map(_words, text.split("\n")), 1))
    else:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=f'{delimiter} "' in text)
        try:
            rows = [(reader.line_num, row) for row in reader]
        except csv.Error as error:
            raise CycaError(f"{file}, line {reader.line_num}: {error}. Look for an unclosed quote.") from None
    return [
        (line, row)
        for line, row in rows
        if "".join(row).strip() and not (row[0].lstrip().startswith("#") and not any(map(_names_image, row)))
    ]


def _words(line: str) -> list[str]:
    """The cells of a list's line. A path may hold spaces, and ends at its extension."""
    cells, start = [], 0
    for word in re.finditer(r"\S+", line):
        if "." in word[0] and has_image_suffix(word[0]):
            cells.append(line[start : word.end()].strip())
            start = word.end()
    return cells + line[start:].split()


def _filled(row: list[str]) -> list[str]:
    """Without the empty cells at its end."""
    return row[: max((index + 1 for index, cell in enumerate(row) if cell.strip()), default=0)]


def _fit(numbered: Numbered, names_image: Callable[[str], bool], preferred: bool) -> tuple[int, int, bool]:
    widths = [len(_filled(row)) for _, row in numbered if any(map(names_image, row))]
    return len(widths), sum(width > 1 for width in widths), preferred
