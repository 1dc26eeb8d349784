"""What the columns of a table mean: files, labels or the split."""

import re
from collections.abc import Sequence

from cyca.data.discovery.hints import split_named
from cyca.data.tables import Table

_LABELS = (
    *("label", "labels", "class", "class_name", "classname", "category", "target", "y", "class_id", "label_id"),
    *("label_name", "category_id", "diagnosis", "dx", "breed", "species"),
)
_SPLITS = {"split", "set", "subset", "partition", "phase", "stage", "usage", "data_set", "dataset"}
_FLAGS = {"is_valid": ("train", "val"), "is_val": ("train", "val"), "is_test": ("train", "test")}
_FLAGS |= dict.fromkeys(("is_train", "is_training"), ("test", "train"))
_NEVER_LABELS = re.compile(
    r"|unnamed.*|(.*_)?(split|fold|kfold|text|caption|prompt|url|width|height|size|date|time|rle|encodedpixels)"
    r"|(image_|img_|patient_|row_)?(id|index|idx)"
)


def splits_in(table: Table) -> tuple[int | None, list[str | None]]:
    """The column that holds the splits, if any, and each row's."""
    for column, name in enumerate(table.names):
        cells = [cell.lower() for cell in table.column(column)] if column != table.path_column else []
        if name in _FLAGS and set(cells) <= {"0", "1", "true", "false"}:
            return column, [_FLAGS[name][cell in ("1", "true")] for cell in cells]
        splits = {cell: split_named(cell) for cell in set(cells) - {""}}
        only_splits = all(splits.values()) and len(set(splits.values())) > 1 and name not in _LABELS
        if any(splits.values()) and (name in _SPLITS or (only_splits and len(splits) <= 3)):
            return column, [splits.get(cell) for cell in cells]
    return None, [None] * len(table.rows)


def labels_in(table: Table, taken: Sequence[int | None]) -> tuple[list[str | None], bool]:
    """Each row's label from the columns that are not `taken`, and whether a heading vouches for them."""
    free = [column for column in range(len(table.names)) if column not in taken]
    named = [column for name in _LABELS for column in free if table.names[column] == name]
    if table.header:
        free = [column for column in free if not _NEVER_LABELS.fullmatch(table.names[column])]
    columns = [cells for column in named[:1] or free if any(cells := table.column(column))]
    if not named and len(columns) > 1:
        columns = _one_hot(table, free) if table.header else _class_like(columns, table.delimiter == " ")
    cells = _one_spelling(columns[0]) if len(columns) == 1 else [""] * len(table.rows)
    return [cell or None for cell in cells], bool(named)


def _one_hot(table: Table, free: list[int]) -> list[list[str]]:
    """A column for each class, with a 1 in that of the row's."""
    flags = {column: [cell.removesuffix(".0") for cell in table.column(column)] for column in free}
    names = [str(table.header and table.header[column]).strip() for column in flags]
    rows = list(zip(*flags.values(), strict=True))
    if all(row.count("1") == 1 and row.count("0") == len(row) - 1 for row in rows):
        return [[names[row.index("1")] for row in rows]]
    return []


def _class_like(columns: list[list[str]], spaced: bool) -> list[list[str]]:
    """Of columns without headings, those that could hold classes. Names and their numbers count once."""
    if spaced and not any(re.fullmatch(r"[-+\d.e]*\d", cell) for cells in columns for cell in cells):
        return [[" ".join(row).strip() for row in zip(*columns, strict=True)]]  # names with spaces
    whole = [cells for cells in columns if not any(re.fullmatch(r"-?\d*\.\d*[1-9]\d*", cell) for cell in cells)]
    fit = [cells for cells in whole if 1 < len(set(cells)) < len(cells)] or whole
    alike = len({len(set(zip(*fit, strict=True))), *(len(set(cells)) for cells in fit)}) == 1
    return fit[:1] if alike else fit


def _one_spelling(cells: list[str]) -> list[str]:
    """Joined tables may spell one class 1 and 1.0."""
    whole = {cell: match[1] for cell in set(cells) if (match := re.fullmatch(r"(-?\d+)(\.0*)?", cell))}
    mixed = len({cell.removeprefix(number) for cell, number in whole.items()}) > 1
    return [whole.get(cell, cell) for cell in cells] if mixed else cells
