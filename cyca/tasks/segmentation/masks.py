"""Images with masks: checking every pair, and reading masks as a model's class indices."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cyca.data import label_maps
from cyca.data.class_lists import find_class_list, read_class_list
from cyca.data.dataset import Dataset, ToUnit, refuse
from cyca.data.label_maps import IGNORED, Colour, LabelMap
from cyca.data.labels import class_positions, folded, listed
from cyca.data.layout import Layout, Sample, folder_of, for_segmenter
from cyca.data.mask_files import COLOURED, LOSSY, decode_mask, palette_colours, runs_of
from cyca.errors import CycaError
from cyca.io.files import digest_of_bytes, digest_of_file
from cyca.io.images import read_file, read_image
from cyca.io.levels import AnyRange
from cyca.io.pixels import class_frequencies, resize_labels
from cyca.models.checkpoints.format import StoredValues
from cyca.runtime.progress import progress
from cyca.runtime.threads import in_threads
from cyca.tasks.segmentation.mask_contents import Contents, Values, contents_of
from cyca.tasks.segmentation.mask_values import stored_values

log = logging.getLogger(__name__)
_STREET_TAG = re.compile(r"(labeltrainids|_gt(fine|coarse)_labelids)\.\w+$")


@dataclass
class _Reading:
    """Of the masks that go by one class list."""

    values: Values
    label_map: LabelMap
    negligible: set[int]  # values that are passed over if no class has them
    indices: dict[int, int] = field(default_factory=dict)


class Masks:
    """The masks of some folders. Making this reads them all, and `interpret` then says what their values mean."""

    def __init__(self, layouts: Sequence[Layout]) -> None:
        chosen = list(map(for_segmenter, layouts))
        self.layouts, self.samples = layouts, [sample for samples in chosen for sample in samples]
        self.problems: list[tuple[str, object]] = [problem for layout in layouts for problem in layout.unreadable]
        self._contents: dict[str, Contents] = {}
        with progress("Checking masks", len(self.samples)) as advance:
            for done, (sample, found) in enumerate(
                zip(self.samples, in_threads(contents_of, self.samples, 4), strict=True), 1
            ):
                if isinstance(found, Contents):
                    self._contents[sample.path] = found
                else:
                    self.problems.append(found)
                advance(done)
        self.problems += self._ruined()
        self._unusable, self._said = len(self.problems), ""
        self._groups = [
            group for layout, samples in zip(layouts, chosen, strict=True) for group in self._grouped(layout, samples)
        ]

    def _ruined(self) -> list[tuple[str, object]]:
        """Masks that are saved with loss, where the others show that ids were lost in it."""
        if not any(one.lossless and one.holds_ids for one in self._contents.values()):
            return []
        lossy = [
            sample
            for sample in self.samples
            if sample.path in self._contents and not self._contents[sample.path].lossless
        ]
        for sample in lossy:
            self._contents.pop(sample.path, None)
        return [(str(sample.mask), LOSSY) for sample in lossy]

    def _grouped(self, layout: Layout, samples: list[Sample]) -> list[tuple[Any, str, list[Sample]]]:
        """By their class list, and by what Cityscapes' names say of them."""
        if layout.drawn_classes:
            given = LabelMap(list(layout.drawn_classes), dict(enumerate(layout.drawn_classes)))
            return [(given, "", [sample for sample in samples if sample.path in self._contents])]
        known: dict[str, Path | None] = {}
        lists: dict[str, Path | None] = {}
        groups: dict[tuple[Path | None, str], list[Sample]] = {}
        for sample in samples:
            if sample.mask and sample.path in self._contents:
                if (folder := folder_of(sample.mask)) not in lists:
                    lists[folder] = find_class_list(layout.root, sample.mask, known)
                match = _STREET_TAG.search(sample.mask.lower())
                groups.setdefault((lists[folder], match[1] if match else ""), []).append(sample)
        return [(file, tag, members) for (file, tag), members in groups.items()]

    @property
    def class_lists(self) -> list[Path]:
        return list(dict.fromkeys(file for file, _, _ in self._groups if isinstance(file, Path)))

    @property
    def digest(self) -> str:
        firsts = (
            (layout.root, next(sample.mask for sample in layout.samples if sample.mask)) for layout in self.layouts
        )
        lists = [file for root, mask in firsts if (file := find_class_list(root, mask))]
        digests = list(map(digest_of_file, lists))
        digests += [more for more in map(digest_of_file, self.class_lists) if more not in digests]
        return digest_of_bytes("".join([*(one.digest for one in self._contents.values()), *digests]).encode())

    def interpret(self, ignore: Collection[str] = (), expected: Sequence[str] | None = None) -> Masks:
        """`expected` are the classes of a model. Without one, they are the data's."""
        del self.problems[self._unusable :]
        self.colours: dict[str, Colour] = {}
        self._readings: dict[str, _Reading] = {}
        decided = [self._decide(*group, ignore, expected) for group in self._groups]
        self.classes = list(
            expected or {folded(name): name for one in decided for name in one.label_map.classes}.values()
        )
        if len(self.classes) > IGNORED:
            raise CycaError(f"--src has {len(self.classes)} classes, and a segmenter can have {IGNORED}. Merge some.")
        for reading in decided:
            reading.indices = self._indices_of(reading.label_map)
        self.frequencies = np.zeros((len(self.samples), len(self.classes)), np.float32)  # of each image's pixels
        self.ignored: Counter[str] = Counter()  # how many masks hold each value that is ignored
        self.strays: list[str] = []  # masks with a few pixels that no class has
        for row, sample in enumerate(self.samples):
            if sample.path in self._contents:
                self._count(sample, self.frequencies[row])
        return self

    def stored_values(self) -> StoredValues:
        """How the files hold each class. Where they go by several class lists, the one that most go by counts."""
        reading = max(self._readings.values(), key=lambda one: len(one.values.contents))
        return stored_values(reading.values, reading.indices, label_maps.colours_for(self.classes, self.colours))

    def misfits(self) -> list[tuple[str, str]]:
        """The masks of another size than their images, with both sizes."""
        found = ((sample.mask, self._contents.get(sample.path)) for sample in self.samples)
        return [(str(mask), contents.misfit) for mask, contents in found if contents and contents.misfit]

    def check_files(self) -> None:
        refuse(self.problems)
        if misfits := [f"{mask} ({sizes})" for mask, sizes in self.misfits()]:
            log.warning("Masks of their image's shape are stretched onto it, unblended: %s.", listed(misfits, 5))

    def check(self, option: str = "--src") -> Masks:
        refuse(self.problems)
        if not self.frequencies.any():
            raise CycaError(f"{option}: every pixel of the masks is ignored. Choose a split that has labels.")
        line = f"The masks have {len(self.classes)} classes ({listed(self.classes, 6)})."
        if self.ignored:
            fraction = 1 - self.frequencies.sum(1).mean()
            line += f" Ignored: {listed(list(self.ignored), 6)} ({fraction:.1%} of the pixels)."
        if line != self._said:
            log.info("%s", line)
            if self.strays:
                log.warning(
                    "Stray pixels and blended edges belong to no class, and are ignored: %s.", listed(self.strays, 3)
                )
        self._said = line
        return self

    def read(self, sample: Sample) -> np.ndarray:
        """HW uint8 class indices at the mask's own size, with 255 where pixels are ignored."""
        reading, image = self._readings[sample.path], decode_mask(read_file(sample.mask or ""))
        values, lengths = runs_of(image)
        distinct, positions = np.unique(values, return_inverse=True)
        by_colour = reading.values.by_colour and image.palette is not None
        meant = (palette_colours(image, distinct) if by_colour else distinct).tolist()
        table = np.array([reading.indices.get(reading.values.plain.get(one, one), IGNORED) for one in meant], np.uint8)
        labels = np.repeat(table[positions], lengths).reshape(image.pixels.shape[:2])
        if sample.volume and (gaps := read_image(sample.path).gaps) is not None and gaps.shape[:2] == labels.shape:
            labels[gaps.all(2)] = IGNORED
        return labels

    def read_at(self, sample: Sample, size: tuple[int, ...]) -> Tensor:
        return resize_labels(torch.from_numpy(self.read(sample))[None], size)

    def _decide(
        self,
        file: Path | LabelMap | None,
        tag: str,
        samples: list[Sample],
        ignore: Collection[str],
        expected: Sequence[str] | None,
    ) -> _Reading:
        given = read_class_list(file) if isinstance(file, Path) else file
        values = Values([self._contents[sample.path] for sample in samples], None if tag else given)
        census = values.census(ignore)
        street = label_maps.TRAIN_IDS if tag == "labeltrainids" else label_maps.LABEL_IDS
        label_map = (street if tag else label_maps.decide_label_map(census, given, expected)).without(ignore)
        reading = _Reading(values, label_map, census.noise() | census.scarce)
        self.colours = label_map.colours | self.colours
        self._readings |= {sample.path: reading for sample in samples}
        return reading

    def _indices_of(self, label_map: LabelMap) -> dict[int, int]:
        """The class index of each value. Classes go by name, or by position where one side has no names."""
        positions = class_positions(label_map.classes, self.classes)
        if not positions and label_map.named and len(label_map.classes) == len(self.classes):
            nameless = all(name.isdecimal() for name in self.classes)
            positions = {name: index for index, name in enumerate(label_map.classes)} if nameless else {}
        elif not positions and not label_map.named:
            positions = {
                name: int(name) for name in label_map.classes if name.isdecimal() and int(name) < len(self.classes)
            }
        return {
            value: IGNORED if name is None else positions[name]
            for value, name in label_map.names.items()
            if name is None or name in positions
        }

    def _count(self, sample: Sample, frequencies: np.ndarray) -> None:
        reading, contents, mask = self._readings[sample.path], self._contents[sample.path], str(sample.mask)
        values, unknown = reading.values.of(contents), []
        for value, count in zip(values, contents.counts, strict=True):
            if value not in reading.indices:
                unknown.append(value)
            elif reading.indices[value] == IGNORED:
                self.ignored[label_maps.shown(value)] += 1
            else:
                frequencies[reading.indices[value]] += count / contents.pixels
        label_map = reading.label_map
        faulty = [
            value
            for value in unknown
            if value not in reading.negligible or (label_map.named and value in label_map.names)
        ]
        if not contents.lossless and IGNORED in values and label_map.names.get(IGNORED) is None:
            self.problems.append((mask, LOSSY))
        elif faulty:
            self.problems.append((mask, self._why_unknown(faulty, label_map)))
        elif unknown:
            self.strays.append(mask)

    def _why_unknown(self, values: list[int], label_map: LabelMap) -> str:
        if strangers := [str(label_map.names[value]) for value in values if value in label_map.names]:
            reason = f"it has the class {listed(strangers, 4)}, which the model ({listed(self.classes, 6)}) lacks."
            return f"{reason} Rename it in classes.txt, or add --ignore."
        shown, line = (
            listed(list(map(label_maps.shown, values)), 4),
            "NAME R G B" if values[0] >= COLOURED else "ID NAME",
        )
        return f"it holds {shown}, which no class has. List the classes in classes.txt as {line}, or add --ignore."


class MaskedSet(Dataset):
    """Labels are HW uint8 masks at the images' stored size. An image counts as being of its rarest class."""

    def __init__(self, masks: Masks, to_unit: ToUnit, levels: AnyRange | None) -> None:
        self.masks, self._frequencies = masks, torch.from_numpy(masks.frequencies)
        rarity = (self._frequencies > 0) / (self._frequencies.mean(0) + 1e-9)
        super().__init__(masks.samples, rarity.argmax(1), to_unit, levels)

    def _load(self, checked: bool = False) -> None:
        super()._load(checked=self.levels is None)  # 16-bit values have yet to be compared with their range

    def _labels_at(self, rows: Sequence[int], x: Tensor) -> Tensor:
        return torch.cat([self.masks.read_at(self.samples[row], x.shape[2:]) for row in rows])

    def frequencies_of(self, indices: Tensor) -> Tensor:
        return self._frequencies[self._rows[indices]]


class LabelledFrames(Dataset):
    """Images under masks that are in no file."""

    def __init__(self, images: Dataset, masks: Tensor, classes: int) -> None:
        super().__init__([], torch.zeros(len(masks)).long(), images.to_unit, images.levels)
        self._rows, self.samples = torch.arange(len(masks)), list(map(images.sample_at, range(len(masks))))
        self._kept = [images.take(self._rows)[0], masks]
        self._frequencies = torch.cat([class_frequencies(mask)[:, :classes] for mask in masks.split(1)])

    def frequencies_of(self, indices: Tensor) -> Tensor:
        return self._frequencies[self._rows[indices]]


def overlaid(pixels: np.ndarray, mask: np.ndarray, colours: Sequence[Colour]) -> np.ndarray:
    """8-bit pixels, half covered by their classes' colours."""
    return pixels // 2 + (np.array(colours, np.uint8) // 2).take(mask, 0)
