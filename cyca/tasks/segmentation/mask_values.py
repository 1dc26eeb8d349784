"""How a dataset's mask files hold its classes, and writing masks in that way."""

import csv
import io
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from PIL import Image

from cyca.data.label_maps import IGNORED, Colour, unpacked
from cyca.data.mask_files import COLOURED
from cyca.models.checkpoints.format import StoredValues
from cyca.tasks.segmentation.mask_contents import Contents, Values

type Stored = tuple[int | None, Colour | None]


def stored_values(values: Values, indices: Mapping[int, int], colours: Sequence[Colour]) -> StoredValues:
    """`indices` are the class of each value. A class that no mask shows goes by those, or else by `colours`."""
    seen = _most_used(values, indices)
    listed: dict[int, list[int]] = defaultdict(list)
    for value, index in sorted(indices.items()):
        listed[index].append(value)
    levels = {index: level for index, (level, _) in seen.items() if level is not None}
    painted = {index: colour for index, (_, colour) in seen.items() if colour is not None}
    # Ids that were saved as colours fill the same channels in every class.
    channels = [any(channel) for channel in zip(*painted.values(), strict=True)]
    for index, own in ((index, colour) for index, colour in enumerate(colours) if index not in seen):
        ids = [value for value in listed[index] if value < (256 if painted else 65_536)]
        if levels:
            levels[index] = _unused(itertools.chain(ids, [index], itertools.count()), levels)
        if painted:
            as_ids = [] if levels else [tuple(value * used for used in channels) for value in ids]
            stated = [unpacked(value) for value in listed[index] if value >= COLOURED]
            painted[index] = _unused([*stated, *as_ids, own, *((grey,) * 3 for grey in range(256))], painted)
    return StoredValues(levels=_in_order(levels), colours=_in_order(painted))


def _most_used(values: Values, indices: Mapping[int, int]) -> dict[int, Stored]:
    """By class, in the form that most pixels are stored in."""
    forms: dict[tuple[bool, ...], Counter[tuple[int, Stored]]] = defaultdict(Counter)
    for one in values.contents:
        for value, stored, count in zip(values.of(one), _stored(one, values.by_colour), one.counts, strict=True):
            if indices.get(value, IGNORED) != IGNORED:
                forms[tuple(part is None for part in stored)][indices[value], stored] += int(count)
    return dict(pair for pair, _ in reversed(max(forms.values(), key=Counter.total, default=Counter()).most_common()))


def _stored(contents: Contents, by_colour: bool) -> list[Stored]:
    if contents.colours is not None and not by_colour:
        return list(zip(contents.meant(False), map(unpacked, contents.meant(True)), strict=True))
    return [(value, None) if value < COLOURED else (None, unpacked(value)) for value in contents.meant(True)]


def _unused[Value](candidates: Iterable, taken: dict[int, Value]) -> Value:
    return next(one for one in candidates if one not in taken.values())


def _in_order[Value](by_class: dict[int, Value]) -> list[Value] | None:
    return [value for _, value in sorted(by_class.items())] or None


def encode_mask(mask: np.ndarray, values: StoredValues) -> bytes:
    """A PNG of an HW mask of class indices."""
    levels, buffer = values.levels, io.BytesIO()
    table = np.array(levels or values.colours, np.uint16 if levels and max(levels) > 255 else np.uint8)
    image = Image.fromarray(table.take(mask, 0))
    if levels and values.colours:
        palette = np.zeros((256, 3), np.uint8)
        palette[levels] = values.colours
        image.putpalette(palette.tobytes())
    image.save(buffer, "png", compress_level=1)
    return buffer.getvalue()


def class_list(classes: Sequence[str], values: StoredValues | None) -> str:
    """A classes.txt by which such masks are read again. A header keeps names like 255 apart from values."""
    if values is None:
        return "".join(f"{name}\n" for name in classes)
    columns: dict[str, Sequence] = {"id": values.levels} if values.levels else {}
    columns |= {"name": classes} | dict(zip("rgb", zip(*values.colours or (), strict=True), strict=False))
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows([columns, *zip(*columns.values(), strict=True)])
    return text.getvalue()
