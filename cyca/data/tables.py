"""`path label` lists and CSV files of images."""

import csv
import io
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from cyca.cells import as_text, from_text, path_as_text
from cyca.data.images import has_picture_suffix
from cyca.errors import CycaError

TABLE_SUFFIXES = (".txt", ".lst", ".list", ".csv", ".tsv")
MAX_TABLE_BYTES = 2**30
_LABEL_HEADERS = (
    "label",
    "labels",
    "class",
    "class_name",
    "classname",
    "category",
    "target",
    "y",
    "class_id",
    "label_id",
)


@dataclass(frozen=True)
class Table:
    file: Path
    delimiter: str  # a space for a list
    header: list[str] | None
    rows: list[list[str]]
    path_column: int
    label_column: int | None

    def paths(self) -> list[str]:
        return [row[self.path_column].replace("\\", "/") for row in self.rows]

    def labels(self) -> list[str | None]:
        column = self.label_column
        return [row[column] or None if column is not None and column < len(row) else None for row in self.rows]

    def root(self) -> Path:
        """Where relative paths start. Lists often lie in a folder of their own under the data set's root."""
        folder = self.file.parent
        places = [folder, Path(os.path.normpath(folder / "..")), folder / "images", folder / self.file.stem, Path()]
        paths = self.paths()
        sample = paths[:: max(len(paths) // 20, 1)]
        return max(places, key=lambda place: sum(os.path.isfile(place / path) for path in sample))

    def with_paths(self, renamed: Iterable[tuple[int, str]]) -> bytes:
        """The file again, with only the given rows and their new paths."""
        column = self.path_column
        rows = [
            [*self.rows[index][:column], path_as_text(path), *self.rows[index][column + 1 :]] for index, path in renamed
        ]
        text = io.StringIO()
        if self.delimiter == " ":
            text.writelines(" ".join(row) + "\n" for row in rows)
        else:
            writer = csv.writer(text, delimiter=self.delimiter, lineterminator="\n")
            writer.writerows(map(as_text, row) for row in ([self.header, *rows] if self.header else rows))
        return text.getvalue().encode(errors="surrogateescape")


def read_text(file: Path) -> str:
    if file.stat().st_size > MAX_TABLE_BYTES:
        raise CycaError(f"{file} is over the limit of 1 GiB for a text file. Split it.")
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise CycaError(f"{file} is not UTF-8 text. Save it as UTF-8 (in Excel: CSV UTF-8).") from None


def read_table(file: Path) -> Table:
    text = read_text(file)
    readings = {delimiter: _rows(file, text, delimiter) for delimiter in ("\t", ";", ",", " ")}
    # The right delimiter is the one that sets image names apart in cells of their own.
    delimiter = max(readings, key=lambda key: _fit(readings[key], key == " " and file.suffix.lower() != ".csv"))
    numbered = readings[delimiter]
    first = next((index for index, (_, row) in enumerate(numbered) if any(map(has_picture_suffix, row))), None)
    if first is None:
        raise CycaError(f"{file} names no images. Each row needs a path with its extension, such as cats/1.jpg.")
    rows = [row for _, row in numbered[first:]]
    path_column = next(column for column, cell in enumerate(rows[0]) if has_picture_suffix(cell))
    header = (
        numbered[first - 1][1] if first and delimiter != " " and len(numbered[first - 1][1]) >= len(rows[0]) else None
    )
    for line, row in numbered[first:]:
        if path_column >= len(row) or not has_picture_suffix(row[path_column]) or "\0" in row[path_column]:
            raise CycaError(f"{file}, line {line}: {delimiter.join(row)[:80]!r} names no image. Mend or remove it.")
    return Table(file, delimiter, header, rows, path_column, _label_column(header, rows, path_column))


def _rows(file: Path, text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    """Rows that hold something, with their line numbers."""
    if delimiter == " ":
        lines = [line.strip() for line in text.split("\n")]
        cells = [(n, [line] if has_picture_suffix(line) else line.rsplit(None, 1)) for n, line in enumerate(lines, 1)]
    else:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            cells = [(reader.line_num, list(map(from_text, row))) for row in reader]
        except csv.Error as error:
            raise CycaError(f"{file}, line {reader.line_num}: {error}. Look for an unclosed quote.") from None
    rows = [(line, [cell.strip() for cell in row]) for line, row in cells]
    for _, row in rows:
        while row and not row[-1]:
            row.pop()
    return [
        (line, row)
        for line, row in rows
        if row and not (row[0].startswith("#") and not any(map(has_picture_suffix, row)))
    ]


def _fit(numbered: list[tuple[int, list[str]]], preferred: bool) -> tuple[int, int, bool]:
    widths = [len(row) for _, row in numbered if any(map(has_picture_suffix, row))]
    return len(widths), sum(width > 1 for width in widths), preferred


def _label_column(header: list[str] | None, rows: list[list[str]], path_column: int) -> int | None:
    names = [name.lower().replace(" ", "_") for name in header or []]
    named = [names.index(name) for name in _LABEL_HEADERS if name in names]
    others = [column for column in range(max(map(len, rows))) if column != path_column]
    if names[:1] == [""]:  # the index that pandas writes
        others = others[1:]
    return named[0] if named else others[0] if len(others) == 1 else None
