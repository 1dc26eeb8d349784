"""Users' names in tables that a spreadsheet may open. They must not be run as formulas there."""

import csv
import io
import re
from collections.abc import Sequence

# A sign before plain words or numbers, as in -3,5 or +ve, can call nothing, and other programs need it as it is.
_FORMULA = re.compile(r"\s*(=|[-+@](?!([\w.,%°\- ]|(?<=\d[eE])\+)*$))")


def as_text(cell: str) -> str:
    return f"'{cell}" if _FORMULA.match(cell.lstrip("'")) else cell


def from_text(cell: str) -> str:
    """Undoes `as_text`."""
    return cell.removeprefix("'") if _FORMULA.match(cell.lstrip("'")) else cell


def path_as_text(path: str) -> str:
    """Any program can still open it."""
    return f"./{path}" if _FORMULA.match(path.lstrip("'")) else path


def tab_separated(cells: Sequence[str]) -> str:
    """A path and what is known of it. A cell with a tab, a line break or a quote is quoted as in CSV."""
    line = io.StringIO()
    csv.writer(line, delimiter="\t").writerow([path_as_text(cells[0]), *map(as_text, cells[1:])])
    return line.getvalue().removesuffix("\r\n")
