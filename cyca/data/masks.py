"""Images with masks: checking every pair, and reading masks as a model's class indices."""

import io
import logging
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from cyca.data import legends
from cyca.data.images import Picture, checked_size, decode, read_file
from cyca.data.labels import class_positions, folded, listed
from cyca.data.layout import Item, Layout
from cyca.data.legends import COLOURED, IGNORED, Colour, Legend
from cyca.data.sets import ImageSet, ToUnit, refuse
from cyca.errors import CycaError
from cyca.files import digest_of_bytes, digest_of_file
from cyca.progress import progress
from cyca.threads import in_threads

log = logging.getLogger(__name__)
SHAPE_TOLERANCE = 0.05


def has_masks(layout: Layout) -> bool:
    return any(item.mask for item in layout.items)


@dataclass(frozen=True, slots=True)
class _Contents:
    """What one mask holds."""

    values: np.ndarray
    shares: np.ndarray
    colours: np.ndarray | None  # of `values`, in the file's palette
    digest: str
    misfit: str | None  # how its size differs from its image's


class Masks:
    """The masks of some folders. Making this reads them all, and `interpret` then says what their values mean."""

    def __init__(self, layouts: Sequence[Layout]) -> None:
        self.layouts, self.items = layouts, [item for layout in layouts for item in layout.items]
        self.problems: list[tuple[str, object]] = [problem for layout in layouts for problem in layout.unreadable]
        self._contents: dict[str, _Contents] = {}
        with progress("Checking masks", len(self.items)) as advance:
            for done, (item, found) in enumerate(zip(self.items, in_threads(_look, self.items, 4), strict=True), 1):
                if isinstance(found, _Contents):
                    self._contents[item.path] = found
                else:
                    self.problems.append(found)
                advance(done)
        self._unusable = len(self.problems)

    @property
    def digest(self) -> str:
        lists = [self._class_list(layout) for layout in self.layouts]
        digests = [one.digest for one in self._contents.values()] + [digest_of_file(file) for file in lists if file]
        return digest_of_bytes("".join(digests).encode())

    def interpret(self, ignore: Collection[str] = (), expected: Sequence[str] | None = None) -> Masks:
        """`expected` are the classes of a model. Without one, they are the data's."""
        del self.problems[self._unusable :]
        self.colours: dict[str, Colour] = {}
        self._legends: dict[str, tuple[Legend, bool]] = {}
        decided = [legend for layout in self.layouts for legend in self._decide(layout, ignore, expected)]
        self.classes = list(expected or {folded(name): name for one in decided for name in one.classes}.values())
        if len(self.classes) > IGNORED:
            raise CycaError(f"--src has {len(self.classes)} classes, and a segmenter can have {IGNORED}. Merge some.")
        self._indices = {id(legend): self._indices_of(legend) for legend in decided}
        self.shares = np.zeros((len(self.items), len(self.classes)), np.float32)  # of each image's pixels
        for row, item in enumerate(self.items):
            if item.path in self._contents:
                self._count(item, self.shares[row])
        return self

    def check_files(self) -> None:
        refuse(self.problems)
        if misfits := [f"{item.mask} ({sizes})" for item in self.items if (sizes := self._contents[item.path].misfit)]:
            log.warning("Masks of their image's shape are stretched onto it, unblended: %s.", listed(misfits, 5))

    def check(self) -> Masks:
        refuse(self.problems)
        if not self.shares.any():
            raise CycaError("--src: every pixel of the masks is ignored. Choose a split that has labels.")
        return self

    @staticmethod
    def _class_list(layout: Layout) -> Path | None:
        return legends.find_class_list(layout.root, next(item.mask for item in layout.items if item.mask))

    def read(self, item: Item) -> np.ndarray:
        """HW uint8 class indices at the mask's own size, with 255 where pixels are ignored."""
        legend, by_colour = self._legends[item.path]
        picture = decode(read_file(str(item.mask)), palette_indices=True)
        values, lengths = _runs(picture)
        distinct, positions = np.unique(values, return_inverse=True)
        meant = _palette_colours(picture, distinct) if by_colour and picture.palette is not None else distinct
        indices = self._indices[id(legend)]
        table = np.array([indices.get(value, IGNORED) for value in _plain(meant, legend)], np.uint8)
        return np.repeat(table[positions], lengths).reshape(picture.pixels.shape[:2])

    def _decide(self, layout: Layout, ignore: Collection[str], expected: Sequence[str] | None) -> list[Legend]:
        groups: dict[str, list[Item]] = {}
        for item in layout.items:
            if item.path in self._contents:
                match = re.search(r"(labeltrainids|_gt(fine|coarse)_labelids)\.\w+$", str(item.mask).lower())
                groups.setdefault(match[1] if match else "", []).append(item)
        decided = []
        for tag, items in groups.items():
            contents = [self._contents[item.path] for item in items]
            pairs = {
                pair
                for one in contents
                if one.colours is not None
                for pair in zip(one.values.tolist(), one.colours.tolist(), strict=True)
            }
            # An optimiser gives each file a palette of its own, and then only the colours mean anything.
            by_colour = len(pairs) > len(dict(pairs)) or (
                bool(pairs) and any(one.values[-1] >= COLOURED for one in contents)
            )
            file = self._class_list(layout)
            given = legends.read_class_list(file) if file else None
            if tag:
                legend = legends.TRAIN_IDS if tag == "labeltrainids" else legends.LABEL_IDS
            else:
                values = np.unique(np.concatenate([_meant(one, by_colour) for one in contents]))
                plain = set(_plain(values, given))
                legend = legends.decide_legend(plain, {} if by_colour else dict(pairs), given, expected)
            decided.append(legend := legend.without(ignore))
            self.colours = legend.colours | self.colours
            self._legends |= {item.path: (legend, by_colour) for item in items}
        return decided

    def _indices_of(self, legend: Legend) -> dict[int, int]:
        """The class index of each value. Classes go by name, or by position where one side has no names."""
        positions = class_positions(legend.classes, self.classes)
        if not positions and legend.named and len(legend.classes) == len(self.classes):
            nameless = all(name.isdecimal() for name in self.classes)
            positions = {name: index for index, name in enumerate(legend.classes)} if nameless else {}
        elif not positions and not legend.named:
            positions = {
                name: int(name) for name in legend.classes if name.isdecimal() and int(name) < len(self.classes)
            }
        return {
            value: IGNORED if name is None else positions[name]
            for value, name in legend.names.items()
            if name is None or name in positions
        }

    def _count(self, item: Item, shares: np.ndarray) -> None:
        (legend, by_colour), contents = self._legends[item.path], self._contents[item.path]
        indices, unknown = self._indices[id(legend)], []
        for value, share in zip(_plain(_meant(contents, by_colour), legend), contents.shares, strict=True):
            if value not in indices:
                unknown.append(value)
            elif indices[value] != IGNORED:
                shares[indices[value]] += share
        if strangers := [str(legend.names[value]) for value in unknown if value in legend.names]:
            reason = f"it has the class {listed(strangers, 4)}, which the model ({listed(self.classes, 6)}) lacks."
            self.problems.append((str(item.mask), f"{reason} Rename it in classes.txt, or add --ignore."))
        elif unknown:
            values, line = (
                listed(list(map(legends.shown, unknown)), 4),
                "NAME R G B" if unknown[0] >= COLOURED else "ID NAME",
            )
            reason = (
                f"it holds {values}, which no class has. List the classes in classes.txt as {line}, or add --ignore."
            )
            self.problems.append((str(item.mask), reason))


class MaskedSet(ImageSet):
    """Labels are HW uint8 masks at the images' stored size. An image counts as being of its rarest class."""

    def __init__(self, masks: Masks, to_unit: ToUnit, levels: tuple[int, int] | None) -> None:
        self.masks, self._shares = masks, torch.from_numpy(masks.shares)
        rarity = (self._shares > 0) / (self._shares.mean(0) + 1e-9)
        super().__init__(masks.items, rarity.argmax(1), to_unit, levels)

    def _load(self, checked: bool = False) -> None:
        super()._load(checked=self.levels is None)  # 16-bit values have yet to be compared with their range

    def _labels_at(self, rows: Sequence[int], x: Tensor) -> Tensor:
        masks = (torch.from_numpy(self.masks.read(self.items[row]))[None, None] for row in rows)
        return torch.cat([F.interpolate(mask, x.shape[2:], mode="nearest-exact")[0] for mask in masks])

    def shares_of(self, indices: Tensor) -> Tensor:
        return self._shares[self._rows[indices]]


def _look(item: Item) -> _Contents | tuple[str, object]:
    if item.mask is None:
        return item.path, "it has no mask. Add one with the same stem."
    try:
        height, width = checked_size(read_file(item.path))
    except CycaError as error:
        return item.path, str(error)
    try:
        picture = decode(data := read_file(item.mask), palette_indices=True)
    except CycaError as error:
        return item.mask, str(error)
    if not picture.lossless:
        return item.mask, "it is saved with loss, which blends its classes. Save masks as PNG."
    rows, columns = picture.pixels.shape[:2]
    misfit = None if (rows, columns) == (height, width) else f"{columns}x{rows} for {width}x{height}"
    if abs(np.log(rows * width / (columns * height))) > SHAPE_TOLERANCE:
        return item.mask, f"the mask is {columns}x{rows}, but its image is {width}x{height}. Give them one size."
    runs, lengths = _runs(picture)
    values, positions = np.unique(runs, return_inverse=True)
    shares = (np.bincount(positions, lengths) / lengths.sum()).astype(np.float32)
    colours = None if picture.palette is None else _palette_colours(picture, values)
    return _Contents(values[:1024].copy(), shares[:1024].copy(), colours, digest_of_bytes(data), misfit)


def _runs(picture: Picture) -> tuple[np.ndarray, np.ndarray]:
    """A mask's values, run by run. There are far fewer runs than pixels."""
    flat = picture.pixels.reshape(-1, picture.pixels.shape[2])
    changes = flat[1:] != flat[:-1]
    starts = np.append(
        0, np.flatnonzero(changes if flat.shape[1] == 1 else changes[:, 0] | changes[:, 1] | changes[:, 2]) + 1
    )
    values = flat[starts].astype(np.int32)
    return values[:, 0] if flat.shape[1] == 1 else _packed(values), np.diff(starts, append=len(flat))


def _packed(colours: np.ndarray) -> np.ndarray:
    return np.asarray(legends.packed(list(colours.astype(np.int32).T)))


def _palette_colours(picture: Picture, indices: np.ndarray) -> np.ndarray:
    assert picture.palette is not None
    return _packed(picture.palette.take(indices, 0, mode="clip"))


def _meant(contents: _Contents, by_colour: bool) -> np.ndarray:
    return contents.colours if by_colour and contents.colours is not None else contents.values


def _plain(values: np.ndarray, legend: Legend | None) -> list[int]:
    """Ids are often saved as colours: grey ones, or in the red channel alone, as CARLA does."""
    found = values.tolist()
    if legend is not None and any(value >= COLOURED for value in legend.names):
        return found
    colours = [legends.unpacked(value) for value in found if value >= COLOURED]
    if all(r == g == b for r, g, b in colours) or all(g == b == 0 and r < 64 for r, g, b in colours):
        return [value if value < COLOURED else legends.unpacked(value)[0] for value in found]
    return found


def encode_mask(mask: np.ndarray, colours: Sequence[Colour]) -> bytes:
    """A palette PNG: its indices are the classes, and it shows in their colours."""
    image, buffer = Image.fromarray(mask), io.BytesIO()
    image.putpalette(np.array(colours, np.uint8).tobytes().ljust(768, b"\0"))
    image.save(buffer, "png", compress_level=1)
    return buffer.getvalue()


def overlay(pixels: np.ndarray, mask: np.ndarray, colours: Sequence[Colour]) -> np.ndarray:
    """8-bit pixels, half covered by their classes' colours."""
    return pixels // 2 + (np.array(colours, np.uint8) // 2).take(mask, 0)
