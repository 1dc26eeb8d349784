"""The target images whose labels would be worth most: doubtful ones, each standing for others that are doubtful too."""

import csv
import io
import itertools
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cyca.io.files import write_whole
from cyca.io.held_files import HeldFile
from cyca.io.images import decode
from cyca.selection.estimate import Reference

QUERIES = 50
LEAST_DOUBT = 0.2  # since a whole cluster may be wrong with no witness against it


def worth_labelling(reference: Reference, labelled: Tensor) -> list[int]:
    """Positions, the best first. Each is the image that brings most doubt nearest to a labelled one."""
    dissent = torch.stack([witness != reference.labels for witness in reference.witnesses]).float().mean(0)
    doubt = LEAST_DOUBT + dissent + 1 - reference.probabilities.amax(1)
    unit = F.normalize(reference.features - reference.features.mean(0))
    likeness, taken, chosen = (unit @ unit.T).clamp(min=0), labelled.clone(), []
    covered = (likeness * labelled[:, None]).amax(0)
    for _ in range(min(QUERIES, int((~labelled).sum()))):
        best = int(((likeness - covered).clamp_(min=0) @ doubt).masked_fill(taken, -1).argmax())
        covered, taken[best] = covered.maximum(likeness[best]), True
        chosen.append(best)
    return chosen


def write_queries(folder: Path, paths: Sequence[str]) -> Path:
    """A table with an empty column for the labels. One that somebody has begun to fill in is left alone."""
    names = (folder / f"to-label{f'-{number}' * (number > 1)}.csv" for number in itertools.count(1))
    file = next(name for name in names if not name.exists() or _is_blank(name))
    paths = [_saved(path, folder / "frames" / str(row)) for row, path in enumerate(paths, 1)]
    csv.writer(text := io.StringIO()).writerows([("path", "label"), *((os.path.abspath(path), "") for path in paths)])
    write_whole(file, text.getvalue().encode("utf-8-sig", "surrogateescape"))
    return file


def _saved(path: str, start: Path) -> str:
    """A video's frame or a volume's slice becomes a file, so that it can be looked at."""
    if not isinstance(path, HeldFile):
        return path
    name, data = f"{start}-{os.path.basename(path)}", path.read()
    if not name.endswith(".png"):  # a slice, whose values must stay as they are
        np.save(buffer := io.BytesIO(), decode(data).pixels)
        name, data = f"{name}.npy", buffer.getvalue()
    write_whole(Path(name), data)
    return name


def _is_blank(file: Path) -> bool:
    return all(line.endswith(b",") for line in file.read_bytes().splitlines()[1:])
