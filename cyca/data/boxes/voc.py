"""Pascal VOC: an XML file for each image."""

import copy
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from cyca.data.boxes.base import Annotation, BoxSet, Files, Output, Thing, renamed
from cyca.data.boxes.warps import Warp
from cyca.data.labels import copy_name
from cyca.data.layout import stem_of
from cyca.data.tables import MAX_TABLE_BYTES, read_text
from cyca.errors import explain

_SIDES = "xmin", "ymin", "xmax", "ymax"


class Voc(BoxSet):
    name = "Pascal VOC"

    def read(self) -> None:
        for file in self.sidecars(".xml"):
            try:
                with open(file.path, "rb") as stream:
                    data = stream.read(MAX_TABLE_BYTES)
                if b"<annotation" not in data or (root := ElementTree.fromstring(data)).tag != "annotation":
                    continue
                things = [Thing((one.findtext("name") or "").strip(), _box(one)) for one in _boxed(root, "object")]
                height, width = (int(float(root.findtext(f"size/{side}") or 0)) for side in ("height", "width"))
            except (OSError, ElementTree.ParseError, ValueError) as error:
                self.problems.append((file.path, f"it is no VOC file that cyca can read ({explain(error)}). Mend it."))
                continue
            if sample := self.image_named(os.path.basename(file.relative), file):
                self.images[sample.path] = Annotation(file, things, (height, width) if height else None, raw=root)
            else:
                self.absent.append((file.path, "no image has its name. Add the image, or remove this file."))

    def files_for(self, outputs: Sequence[Output]) -> Files:
        made = []
        for output in outputs:
            if (one := self.images.get(output.source.path)) and output.relative != output.source.relative:
                root = copy.deepcopy(one.raw)
                for element in (element for element in root if element.tag in ("filename", "path")):
                    element.text = os.path.basename(output.relative) if element.tag == "filename" else output.relative
                if output.warp:
                    _follow(root, "object", output.warp())
                name = one.file.relative if output.copy is None else copy_name(one.file.relative, output.copy)
                made.append((replace(one.file, relative=name), ElementTree.tostring(root, "utf-8") + b"\n"))
        return made + self._image_sets(outputs) if any(one.copy is not None for one in outputs) else made

    def _image_sets(self, outputs: Sequence[Output]) -> Files:
        """Loaders go by these lists of stems."""
        stems, made = defaultdict(list), []
        for output in outputs:
            stems[stem_of(output.source.relative)].append(os.path.splitext(output.relative)[0])
        for file in (one for one in self.sidecars(".txt") if "imagesets/" in one.relative.lower()):
            rows = filter(None, map(str.split, read_text(Path(file.path)).splitlines()))
            lines = [[renamed(name, new), *rest] for name, *rest in rows for new in stems.get(stem_of(f"{name}.x"), ())]
            made.append((file, "".join(" ".join(line) + "\n" for line in lines).encode()))
        return made


def _boxed(parent: Element, tag: str) -> list[Element]:
    return [one for one in parent.findall(tag) if one.find("bndbox") is not None]


def _box(element: Element) -> list[float]:
    return [float((element.findtext(f"bndbox/{side}") or "").replace(",", ".")) for side in _SIDES]


def _follow(parent: Element, tag: str, warp: Warp) -> None:
    scale = np.tile(warp.size[::-1], 2)
    for element in _boxed(parent, tag):
        box = warp.box(np.array(_box(element)) / scale)
        if box is None or ((box := np.rint(box * scale).clip(1).astype(int))[:2] >= box[2:]).any():
            parent.remove(element)
            continue
        for side, value in zip(_SIDES, box, strict=True):
            element.findall(f"bndbox/{side}")[0].text = str(value)
        for flag in element.findall("truncated") if (box[:2] == 1).any() or (box[2:] == scale[2:]).any() else ():
            flag.text = "1"
        _follow(element, "part", warp)
