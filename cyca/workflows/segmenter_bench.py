"""The workbench for images with masks."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path

import torch

from cyca.augmentation.transform_check import safe_families
from cyca.data.dataset import Dataset, ToUnit, survey
from cyca.data.label_maps import colours_for
from cyca.data.labels import listed
from cyca.data.layout import Item, Layout
from cyca.data.masks import MaskedSet, Masks
from cyca.engine.loop import seed_of
from cyca.engine.segmentation_loader import SegmentationLoader, class_patches
from cyca.errors import CycaError
from cyca.methods.recipes import Recipe
from cyca.models.checkpoints.format import ModelCheckpoint, SegmenterCard, build_model
from cyca.models.segmenter import window_size
from cyca.tasks.segmentation import Segmentation
from cyca.workflows.loading import load_segmenter, stated_preprocessing
from cyca.workflows.workbench import Workbench

log = logging.getLogger(__name__)
WINDOW_PIXELS = {"cpu": 180_000, "mps": 2**18, "cuda": 2**19}
TRAINED_MACS_PER_PIXEL = 50_000  # off a GPU; ResNet-18 just fits
MOST_SHRINKING = 2  # of a side, without a warning
PATCH_SIDE, PATCHES = 16, 3000


class SegmenterBench(Workbench):
    kind, task, least_epochs, loader_kind = "segmenter", Segmentation(), 1, SegmentationLoader

    def take_in(self, layouts: Sequence[tuple[Path, Layout]]) -> list[object]:
        self.masks = Masks([layout for _, layout in layouts])
        self.items, self.ignore = self.masks.items, [str(value) for value in self.options.get("ignore") or ()]
        self.masks.check_files()
        return [self.masks.digest]

    def checkpoint_at(self, path: Path) -> ModelCheckpoint:
        options = self.options
        return load_segmenter(
            path, self.masks, self.ignore, key=options.get("key"), range=options.get("range"), **self.hints
        )

    def new_checkpoint(self) -> ModelCheckpoint:
        classes = self.masks.interpret(self.ignore).check().classes
        if len(classes) < 2:
            raise CycaError(f"--src: the masks have the one class {classes[0]!r}. A segmenter needs two or more.")
        frame, levels = survey(self.items)
        architecture, wanted = self.architecture_for(frame), stated_preprocessing(self.hints, None).get("size")
        size = window_size(architecture, frame, WINDOW_PIXELS[self.ranks.device.type], wanted)
        card = SegmenterCard(
            architecture=architecture,
            preprocessing=self.preprocessing_for(architecture, size, levels).model_copy(update={"size": size}),
            classes=classes,
            colours=colours_for(classes, self.masks.colours),
            frame=frame,
            ignore=self.ignore,
        )
        return ModelCheckpoint(build_model(card, self.files.get("weights", self.general.pretrained)), card)

    def settle(self, head_may_do: bool) -> None:
        model, card = self.checkpoint.network, self.checkpoint.card
        if missing := [name for name, share in zip(card.classes, self.masks.shares.sum(0), strict=True) if not share]:
            log.warning("The masks of --src never show %s, so the model does not learn that.", listed(missing))
        frame, size = survey(self.items)[0], card.preprocessing.size
        if math.prod(frame) > MOST_SHRINKING**2 * math.prod(size):
            log.warning(
                "Images of %dx%d are shrunk to %dx%d for training, which loses fine structures. To keep those, cut "
                "the images into tiles, or raise --size.",
                *frame[::-1],
                *size[::-1],
            )
        if self.general.trained_gmacs is not None:
            model.freeze(1e9 * self.general.trained_gmacs)
        elif self.is_pretrained and self.ranks.device.type != "cuda":
            model.freeze(TRAINED_MACS_PER_PIXEL * math.prod(card.preprocessing.size) * bool(model.takes_crops))

    def defaults(self, recipe: Recipe) -> dict[str, object]:
        if self.model.frozen_macs:
            return recipe.large | recipe.frozen
        # Transformers forget what they know at rates that suit convolutions.
        gentle = {} if self.model.takes_crops else {"encoder_share": 0.02}
        return recipe.large | gentle if self.is_pretrained else recipe.small

    def source_images(self, to_unit: ToUnit | None = None) -> Dataset:
        preprocessing = self.checkpoint.card.preprocessing
        return MaskedSet(self.masks, to_unit or preprocessing.to_unit, preprocessing.input_range)

    def aim_at(self, targets: Sequence[Item]) -> None:
        self.checkpoint = self.checkpoint.with_card(frame=survey(targets)[0])

    def check_families(self, source: Dataset, without: Sequence[str] = (), seconds: float | None = None) -> list[str]:
        torch.manual_seed(seed_of(self.general.seed, "patches"))
        patches, probe = class_patches(source, PATCH_SIDE, PATCHES), self.small_probe((PATCH_SIDE, PATCH_SIDE))
        useful = ("flip", "colour", "tone", "blur", *["texture"] * (not self.model.frozen_macs))
        tried = [family for family in useful if family not in without]
        return ["zoom", *safe_families(patches, probe, False, self.general.seed, tried, seconds)]
