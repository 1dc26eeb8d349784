"""The manifest and the contact sheet of `augment`."""

import json
import os
from pathlib import Path

import torch

from cyca.errors import CycaError
from cyca.io import scans
from cyca.io.files import write_whole
from cyca.io.images import Image, read_image
from cyca.io.journal import OutputFolder
from cyca.io.levels import for_network
from cyca.models.checkpoints.format import ModelCard
from cyca.reports.translation import as_png, sheet

SHEET_SOURCES, SHEET_COPIES = 16, 5
MOST_ROUNDS = 2  # a shard that is still writing after that will end later, and do this itself


def describe_samples(out: Path, card: ModelCard) -> None:
    """Of what all runs and shards have written so far. If one writes meanwhile, it is done again."""
    outputs = OutputFolder(out, ())
    for _ in range(MOST_ROUNDS):
        made = outputs.facts()
        manifest = "".join(json.dumps({"out": name} | facts) + "\n" for name, facts in made.items()).encode()
        file = outputs.side / "manifest.jsonl"
        if made and (not file.exists() or file.read_bytes() != manifest):
            _draw_sheet(outputs, made, card)
            write_whole(file, manifest)
        if not outputs.catch_up():
            break


def _shown(path: str) -> Image:
    """Of a scan, its middle slice or window."""
    if (kind := scans.format_of(path)) is None:
        return read_image(path)
    with scans.open_scan(path, kind) as scan:
        return scan.image_of(scan.read(scan.count // 2, scan.middle()))


def _draw_sheet(outputs: OutputFolder, made: dict[str, dict[str, object]], card: ModelCard) -> None:
    columns: dict[str, list[str]] = {}
    for name, facts in made.items():
        columns.setdefault(str(facts["src"]), [str(facts["src"])]).append(outputs.path(name))
    whole = [paths[: SHEET_COPIES + 1] for paths in columns.values() if os.path.isfile(paths[0])]
    shown = whole[:: -(-len(whole) // SHEET_SOURCES)] if whole else []
    preprocessing = card.preprocessing
    try:
        rows = [
            [
                preprocessing.to_unit(torch.from_numpy(for_network(_shown(path), preprocessing.input_range))[None])
                for path in row
            ]
            for row in zip(*shown, strict=False)
        ]
    except CycaError:  # a source that has gone bad since, and has been reported
        return
    if rows:
        write_whole(outputs.side / "sheet.png", as_png(sheet([torch.cat(row) for row in rows])))
