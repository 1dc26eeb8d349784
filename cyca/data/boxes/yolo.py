"""YOLO: a text file for each image, with a line for each object, in widths and heights of the image."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import yaml

from cyca.data.boxes.base import Annotation, BoxSet, Files, Output, Thing, renamed
from cyca.data.boxes.warps import Warp, bounds
from cyca.data.labels import copy_name
from cyca.data.layout import Sample
from cyca.data.tables import read_text
from cyca.errors import CycaError
from cyca.io.images import has_image_suffix


class Yolo(BoxSet):
    name = "YOLO"

    def read(self) -> None:
        self._read_settings()
        self._lists, bad = [], []
        for file in self.sidecars(".txt"):
            if (sample := self.image_named(os.path.basename(file.relative), file)) is None:
                self._lists.append(file)
                continue
            try:
                rows = _rows(read_text(Path(file.path)))
                self.images[sample.path] = Annotation(file, list(map(self._thing, rows)), is_relative=True, raw=rows)
            except (CycaError, OSError, ValueError) as error:
                bad.append((file.path, f"it is no YOLO file that cyca can read ({str(error).rstrip('.')}). Mend it."))
        if sum(bool(one.things) for one in self.images.values()) > len(bad):
            self.problems = bad
        else:  # captions, or another tool's notes
            self.images = {}

    def _read_settings(self) -> None:
        self._settings: tuple[Sample, dict] | None = None
        self._names: dict[int, str] = {}
        self._point_width = 0
        for file in (*self.sidecars(".names"), *self.sidecars("classes.txt")):
            with contextlib.suppress(CycaError, OSError):
                self._names = dict(enumerate(filter(None, map(str.strip, read_text(Path(file.path)).splitlines()))))
        for file in (*self.sidecars(".yaml"), *self.sidecars(".yml")):
            with contextlib.suppress(
                CycaError, OSError, yaml.YAMLError, TypeError, KeyError, ValueError, RecursionError
            ):
                names = (stated := yaml.safe_load(read_text(Path(file.path))))["names"]
                pairs = names.items() if isinstance(names, dict) else enumerate(names)
                self._names = {int(index): str(name) for index, name in pairs if isinstance(name, str | int | float)}
                self._settings, self._point_width = (file, stated), int(stated.get("kpt_shape", (0, 0))[1])

    def _parts(self, row: np.ndarray) -> tuple[np.ndarray, np.ndarray | None, np.ndarray | None]:
        """The box, and a polygon or keypoints. A sixth number is a confidence."""
        values = row[1:]
        has_points = len(values) > 5 and (self._point_width or len(values) % 2 or values.max() == 2)
        if len(values) > 5 and not has_points:
            return bounds([polygon := values.reshape(-1, 2)]), polygon, None
        self.has_keypoints |= bool(has_points)
        box = np.r_[values[:2] - values[2:4] / 2, values[:2] + values[2:4] / 2]
        return box, None, values[4:].reshape(-1, self._point_width or 3) if has_points else None

    def _thing(self, row: np.ndarray) -> Thing:
        box, polygon, _ = self._parts(row)
        return Thing(self._names.get(int(row[0]), str(int(row[0]))), box.tolist(), [] if polygon is None else [polygon])

    def _followed(self, row: np.ndarray, warp: Warp | None) -> str:
        if warp is not None:
            given, polygon, points = self._parts(row)
            if polygon is not None:
                outlines = warp.outlines([polygon])
                if outlines and len(polygon) == 4:  # an oriented box must keep four corners
                    outlines = [warp.points(polygon).clip(0, 1)]
                row = np.r_[row[0], outlines[0].ravel()] if outlines else row[:0]
            elif (box := warp.box(given)) is None:
                return ""
            else:
                rest = row[5:] if points is None else warp.keypoints(points).ravel()
                row = np.r_[row[0], (box[:2] + box[2:]) / 2, box[2:] - box[:2], rest]
        return " ".join(np.format_float_positional(value, 6, trim="-") for value in row) + "\n" * bool(len(row))

    def files_for(self, outputs: Sequence[Output]) -> Files:
        made = []
        for output in outputs:
            if (one := self.images.get(output.source.path)) and output.copy is not None:
                warp = output.warp() if output.warp and one.raw else None
                text = "".join(self._followed(row, warp) for row in one.raw)
                made.append((replace(one.file, relative=copy_name(one.file.relative, output.copy)), text.encode()))
        if self._settings and "path" in self._settings[1]:  # it would lead back to the source
            file, stated = self._settings
            here = {name: value for name, value in stated.items() if name not in ("path", "download")}
            made.append((file, yaml.safe_dump(here, sort_keys=False, allow_unicode=True).encode()))
        return made + self._image_lists(outputs)

    def _image_lists(self, outputs: Sequence[Output]) -> Files:
        """Such as train.txt."""
        names, made = defaultdict(list), []
        for output in outputs:
            names[output.source.path].append(output.relative)
        for file in self._lists:
            with contextlib.suppress(CycaError):
                old = [line.strip() for line in read_text(Path(file.path)).splitlines() if line.strip()]
                if not old or not all(map(has_image_suffix, old)):
                    continue
                images = [self.image_named(line, file) for line in old]
                new = [
                    f"./{os.path.relpath(name, os.path.dirname(file.relative) or '.')}"
                    if os.path.isabs(line)
                    else renamed(line, name)
                    for line, image in zip(old, images, strict=True)
                    for name in (names.get(image.path, ()) if image else ())
                ]
                made += [(file, "".join(f"{line}\n" for line in new).encode())] * (new != old)
        return made


def _rows(text: str) -> list[np.ndarray]:
    rows = []
    for number, line in enumerate(text.splitlines(), 1):
        if not (words := re.findall(r"[^\s,;]+", line.partition("#")[0])):
            continue
        with contextlib.suppress(ValueError):
            row = np.array(words, float)
            if (
                len(row) >= 5
                and np.isfinite(row).all()
                and row[0] == abs(int(row[0]))
                and np.abs(row[1:5]).max() <= 1.5
            ):
                rows.append(row)
                continue
        raise ValueError(f"line {number} is not a class number and then coordinates from 0 to 1")
    return rows
