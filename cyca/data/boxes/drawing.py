"""Boxes and polygons as masks, so that a segmenter can learn where the objects are."""

import functools
import logging
import os
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from PIL import Image as Canvas
from PIL import ImageDraw

from cyca.data.boxes import boxes_in
from cyca.data.boxes.base import Annotation
from cyca.data.labels import folded, natural_order
from cyca.data.layout import Layout, Sample, has_masks
from cyca.io.formats import held
from cyca.io.formats.image import check_size
from cyca.io.held_files import HeldFile
from cyca.io.images import Image, checked_size, read_file

log = logging.getLogger(__name__)
BACKGROUND, OBJECT, MOST_CLASSES = "background", "object", 254


def with_boxes_as_masks(layout: Layout) -> Layout:
    """Unless it has labels of another kind."""
    if has_masks(layout) or any(sample.label is not None for sample in layout.samples):
        return layout
    if not (found := next((one for one in boxes_in(layout) if one.classes or one.problems), None)):
        return layout
    log.info("Its %d objects in %s's format are taken as masks.", found.classes.total(), found.name)
    # An image that has no file or entry shows no objects.
    annotations = {sample.path: found.images.get(sample.path) or Annotation(sample, []) for sample in layout.samples}
    return with_drawn_masks(replace(layout, unreadable=[*layout.unreadable, *found.problems]), annotations)


def with_drawn_masks(layout: Layout, annotations: Mapping[str, Annotation]) -> Layout:
    names = natural_order(
        {folded(thing.name): thing.name for one in annotations.values() for thing in one.things}.values()
    )
    names = [name for name in names if folded(name) != BACKGROUND]
    is_few = len(names) <= MOST_CLASSES
    numbers = {folded(name): number if is_few else 1 for number, name in enumerate(names, 1)}

    def masked(sample: Sample) -> Sample:
        if (one := annotations.get(sample.path)) is None:
            return sample
        name = f"{one.file.path}@{os.path.basename(sample.path)}"
        return replace(sample, mask=HeldFile(name, functools.partial(_drawn, sample.path, one, numbers)))

    classes = (BACKGROUND, *(names if is_few else [OBJECT]))
    return replace(layout, samples=list(map(masked, layout.samples)), drawn_classes=classes)


def _drawn(path: str, annotation: Annotation, numbers: dict[str, int]) -> bytes:
    """Small objects lie on top of large ones."""
    size = annotation.size or checked_size(read_file(path))
    check_size(*size[::-1])
    canvas, scale = Canvas.new("L", size[::-1]), annotation.scale(size)
    pen = ImageDraw.Draw(canvas)
    for thing in sorted(annotation.things, key=lambda one: (one.box[0] - one.box[2]) * (one.box[3] - one.box[1])):
        corners = np.array(thing.box)[[0, 1, 2, 1, 2, 3, 0, 3]].reshape(4, 2)
        for polygon in thing.polygons or [corners]:
            points = np.nan_to_num(polygon * scale - 0.5).clip(0, size[::-1])
            pen.polygon(points.ravel().tolist(), numbers.get(folded(thing.name), 0))
    return held.write(Image(np.array(canvas)[..., None]))
