"""Labelled images, and matching their classes to a model's by name."""

import csv
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace

from cyca.data.layout import Layout, Sample, marked
from cyca.data.tables import read_text
from cyca.errors import CycaError, UsageError
from cyca.io.files import as_path

type ClassList = str | os.PathLike[str] | Sequence[str]


def labelled_samples(layout: Layout) -> list[Sample]:
    """The images with their classes, for a classifier."""
    for path, reason in layout.unreadable:
        raise CycaError(f"{path}: {reason}")
    samples, src = layout.samples, layout.src
    folders = {sample.class_folder for sample in samples} - {None}
    if layout.kind != "table" and len(folders) > (layout.kind == "annotated"):
        for sample in samples:
            if sample.class_folder is None:
                remedy = "Move it, or leave it out with --exclude."
                raise CycaError(f"--src: {sample.path} lies outside the class folders. {remedy}")
        return [replace(sample, label=sample.class_folder, mask=None) for sample in samples]
    if (unlabelled := next((sample for sample in samples if sample.label is None), None)) is None:
        return samples
    if any(sample.mask for sample in samples):
        raise CycaError(
            f"--src: {src} has masks, which are for a segmenter. A classifier needs class folders or a list."
        )
    if layout.kind == "table":
        table = layout.inner_tables[0][0].path if layout.inner_tables else src
        raise CycaError(
            f"{table} has no label for {unlabelled.relative}. Give each image one; in a CSV, head its column 'label'."
        )
    where = f"the {unlabelled.split} split of {src}" if unlabelled.split else src
    raise CycaError(
        f"--src: {where} has no labels. Use class folders, a list or a CSV, or name its masks with --masks."
    )


def given_labels(layout: Layout) -> list[Sample]:
    """Of --tgt-labels, where rows that nobody has filled in yet do not count."""
    for path, reason in layout.unreadable:
        raise CycaError(f"{path}: {reason}")
    named = (sample.label if layout.kind == "table" else sample.class_folder for sample in layout.samples)
    samples = [replace(sample, label=name) for sample, name in zip(layout.samples, named, strict=True) if name]
    if not samples:
        raise CycaError(f"--tgt-labels: {layout.src} has no labels. Fill in its label column, or use class folders.")
    return samples


def copy_name(relative: str, copy: int) -> str:
    """Of a sample from `augment`."""
    return marked(relative, f"aug{copy + 1}_")


def original_of(sample: Sample) -> str:
    """What an image, its copies from `augment` and their copies all share, under whichever --src they lie."""
    folder, slash, name = sample.relative.rpartition("/")
    return folder + slash + re.sub(r"^(aug\d+_)+", "", name)


def natural_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=natural_key)


def natural_key(name: str) -> list[str]:
    """With 2 before 10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def folded(name: str) -> str:
    """Also evens out how accents are stored, which differs between macOS and the rest."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def class_names(samples: Iterable[Sample]) -> list[str]:
    """Spellings in a table that differ by letter case alone are one class. Two folders are always two."""
    names: dict[str, str] = {}
    for sample in samples:
        name = str(sample.label)
        names.setdefault(name if sample.row is None or len(name) == 1 else folded(name), name)
    return natural_order(set(names.values()))


def class_positions(names: Iterable[str], classes: Sequence[str]) -> dict[str, int]:
    """Where each name that is among a model's classes stands."""
    # Letter case only counts where it tells classes apart, as with the letters A and a.
    spelling = folded if len(set(map(folded, classes))) == len(classes) else str
    known = {spelling(name): index for index, name in enumerate(classes)}
    return {name: known[spelling(name)] for name in names if spelling(name) in known}


def class_indices(samples: Sequence[Sample], classes: Sequence[str]) -> list[int]:
    known = class_positions({str(sample.label) for sample in samples}, classes)
    for sample in samples:
        if sample.label not in known:
            raise CycaError(
                f"{sample.path} is of class {sample.label!r}, which the model does not know. Rename the class, or "
                f"leave it out with --exclude. The model's classes are {listed(classes)}."
            )
    return [known[str(sample.label)] for sample in samples]


def listed(names: Sequence[str], most: int = 12) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def read_class_names(given: ClassList) -> list[str]:
    return [name for name, _ in read_classes(given)]


def read_classes(given: ClassList) -> list[tuple[str, str]]:
    """--classes: names with commas between, or a file with one on each line. Each may have a description."""
    if not isinstance(given, str | os.PathLike):
        rows = list(map(_described, given))
    elif (file := as_path(given)).suffix.lower() not in (".txt", ".csv", ".tsv") and not os.path.isfile(file):
        rows = list(map(_described, str(given).split(",")))
    elif not os.path.isfile(file):
        raise UsageError(f"--classes: {file} is missing. Name a file, or give the names with commas between.")
    else:
        lines = read_text(file).splitlines(keepends=True)
        rows = _under_header(_cells(lines)) if file.suffix.lower() == ".csv" else list(map(_described, lines))
    pairs = [(row[0].strip(), " ".join(" ".join(row[1:]).split())) for row in rows if row and row[0].strip()]
    headers = [index for index, (_, text) in enumerate(pairs) if folded(text) == "description"]
    return pairs[headers[0] + 1 :] if headers else pairs


def _under_header(rows: list[list[str]]) -> list[list[str]]:
    """The columns of names and of descriptions, wherever a header puts them."""
    for index, row in enumerate(rows):
        titles = [folded(cell.strip()) for cell in row]
        name = next((title for title in ("name", "class", "label") if title in titles), None)
        if name and ("description" in titles or (index, len(row)) == (0, 1)):
            records = (dict(zip(titles, cells, strict=False)) for cells in rows[index + 1 :])
            return [[record.get(name, ""), record.get("description", "")] for record in records]
    return rows


def _described(line: str) -> list[str]:
    return re.split(r"\t|:(?:\s|$)", line, maxsplit=1)


def _cells(lines: list[str]) -> list[list[str]]:
    """Of separators on as many lines, the comma comes last, since descriptions have commas of their own."""
    delimiter = max("\t;,", key=lambda one: sum(one in line for line in lines))
    return list(csv.reader(lines, delimiter=delimiter))
