"""Training on images with masks."""

import copy
import logging
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from cyca.config.load import Table
from cyca.config.options import refuse_unused
from cyca.data.dataset import Dataset, ToUnit, survey
from cyca.data.label_maps import colours_for
from cyca.data.labels import listed
from cyca.data.layout import Layout, Sample, for_segmenter
from cyca.data.transforms import IN_PLACE
from cyca.engine.loaders import Loader
from cyca.engine.loop import seed_of
from cyca.engine.request import Request
from cyca.errors import CycaError, UsageError
from cyca.inference.predictors import Predictor, predictions
from cyca.models.base import TaskModel
from cyca.models.checkpoints.format import ModelCard, ModelCheckpoint, SegmenterCard
from cyca.models.checkpoints.spec import ModelSpec
from cyca.models.providers.timm import patch_of
from cyca.tasks.base import Problems
from cyca.tasks.segmentation import TASK
from cyca.tasks.segmentation.fineness import MOST_MASKS, detailed_size, has_fine_structures
from cyca.tasks.segmentation.loader import SegmentationLoader, class_patches
from cyca.tasks.segmentation.loading import load_segmenter
from cyca.tasks.segmentation.masks import MaskedSet, Masks
from cyca.tasks.segmentation.serving import segmenter_at
from cyca.tasks.training import Defaults, Probe, Training, architecture_for, preprocessing_for, small_probe

log = logging.getLogger(__name__)
MOST_SHRINKING = 2  # of a side, without a warning
PATCH_SIDE, PATCHES, USUAL_PATCH = 16, 3000, 14
EARLIER_MACS_PER_PIXEL = 50_000  # which a stored run's state may have been frozen by
TRANSFORMER_RATE = 0.02  # of the head's; transformers forget what they know at rates that suit convolutions


class SegmentationTraining(Training):
    task, augment_steps, keep_labels = TASK, 400, IN_PLACE
    most_held_out, most_judged, most_checked = 100, 60, 16

    def __init__(self, layouts: Sequence[Layout], ignore: Sequence[str | int], given: Layout | None = None) -> None:
        """`given` holds some of the target's images, with masks."""
        super().__init__(layouts, ignore)
        self.masks, self.given = Masks(layouts), Masks([given]) if given else None
        self.tutor: Predictor | None = None  # a --ckpt that only teaches
        self.samples = self.masks.samples
        for masks in filter(None, [self.masks, self.given]):
            masks.check_files()

    def labels_identity(self) -> list[object]:
        return [self.masks.digest]

    def twin(self) -> Self:
        twin = super().twin()
        twin.masks = copy.copy(self.masks)  # another model reads them as its own classes
        return twin

    def load(self, spec: ModelSpec, targets: Sequence[Sample] = ()) -> ModelCheckpoint:
        return load_segmenter(spec, self.samples or targets, self.masks if self.samples else None, self.ignore)

    def given_label(self, sample: Sample, card: ModelCard) -> Tensor:
        assert self.given is not None
        return self.given.read_at(sample, card.preprocessing.size)

    def _some_masks(self, samples: Sequence[Sample]) -> Iterator[np.ndarray]:
        """Of the source, or else as the tutor draws them."""
        samples = samples[:: -(-len(samples) // MOST_MASKS)]
        if self.samples or self.tutor is None:
            return map(self.masks.read, samples)
        masks = predictions(samples, self.tutor, lambda sample, mask: mask)
        return (mask for _, mask in masks if isinstance(mask, np.ndarray))

    def new_card(self, request: Request, samples: Sequence[Sample]) -> ModelCard:
        known: Any = None
        if request.tutor:
            self.tutor = segmenter_at(
                request.tutor, request.ranks.device, samples, self.masks if self.samples else None
            )
            known = self.tutor.card
        if self.samples:
            self.masks.interpret([*self.ignore, *getattr(known, "ignore", ())], known and known.classes).check()
        if len(classes := known.classes if known else self.masks.classes) < 2:
            raise CycaError(f"--src: the masks have the one class {classes[0]!r}. A segmenter needs two or more.")
        refuse_unused("a segmenter, which sees the whole image", crop=request.model.crop)
        frame, levels = survey(samples)
        architecture, wanted = architecture_for(request, frame), request.model.preprocessing.get("size")
        size = architecture.provider.window_size(architecture.name, frame, request.profile.window_pixels, wanted)
        sizes = {"size": size}
        patch = architecture.library == "timm" and patch_of(architecture.name)
        if patch and request.detailed and has_fine_structures(self._some_masks(samples), len(classes), size, patch):
            most = math.prod(wanted) if wanted else min(math.prod(frame), request.profile.detail_pixels)
            sizes = {"size": detailed_size(size, patch, most), "backbone_size": size}
        return SegmenterCard(
            architecture=architecture,
            preprocessing=preprocessing_for(request, architecture, size, levels).model_copy(update=sizes),
            classes=classes,
            colours=known.colours if known else colours_for(classes, self.masks.colours),
            frame=frame,
            ignore=sorted({*known.ignore, *self.ignore}) if known else self.ignore,
            mask_values=self.masks.stored_values() if self.samples else known.mask_values,
        )

    def check_suits(self, card: Any) -> None:
        if self.given:
            self.given.interpret(card.ignore, card.classes).check("--tgt-labels")
        if not self.samples:
            return
        if missing := [
            name for name, seen in zip(card.classes, self.masks.frequencies.any(0), strict=True) if not seen
        ]:
            log.warning("The masks of --src never show %s, so the model does not learn that.", listed(missing))
        frame, size = survey(self.samples)[0], card.preprocessing.size
        if math.prod(frame) > MOST_SHRINKING**2 * math.prod(size):
            log.warning(
                "Images of %dx%d are shrunk to %dx%d for training, which loses fine structures. To keep those, cut "
                "the images into tiles, or raise --size.",
                *(*frame[::-1], *size[::-1]),
            )

    def trained_macs(self, model: TaskModel, request: Request, head_may_do: bool) -> float | None:
        if not model.pretrained or (per_pixel := request.profile.trained_macs_per_pixel) == math.inf:
            return None
        per_pixel = per_pixel if request.teaches_masks else EARLIER_MACS_PER_PIXEL
        return per_pixel * math.prod(model.preprocessing.size) * model.takes_crops

    def defaults(self, model: Any, defaults: Defaults) -> Table:
        if model.frozen_macs:
            return defaults.large | defaults.frozen | (defaults.detailed if model.sees_every_pixel else {})
        gentle = {} if model.takes_crops else {"encoder_share": TRANSFORMER_RATE}
        return defaults.large | gentle if model.pretrained else defaults.small

    def dataset(self, card: ModelCard, to_unit: ToUnit | None = None) -> Dataset:
        if not self.samples:
            return Dataset([], None, card.preprocessing.to_unit, None)
        return MaskedSet(self.masks, to_unit or card.preprocessing.to_unit, card.preprocessing.input_range)

    def loader(self, images: Dataset, model: Any, transforms: Collection[str], request: Request) -> Loader:
        mixed = request.general.mixed_precision
        return SegmentationLoader(images, model, transforms, mixed, request.profile.crop_pixels)

    def probe(self, checkpoint: ModelCheckpoint, images: Dataset, seed: int) -> Probe:
        torch.manual_seed(seed_of(seed, "patches"))
        size, classes = checkpoint.card.preprocessing.size, len(checkpoint.card.classes)
        masks = images.take(images.spread(MOST_MASKS, torch.Generator().manual_seed(0)))[1].numpy()
        is_fine = has_fine_structures(masks, classes, size, USUAL_PATCH)  # shrinking a patch would blur those away
        patches = class_patches(
            images, max(min(min(size) // 8, PATCH_SIDE if is_fine else min(size)), 8), PATCH_SIDE, PATCHES
        )
        useful = "flip", "colour", "tone", "blur", *["texture"] * (not checkpoint.network.frozen_macs)
        return Probe(patches, small_probe(checkpoint, (PATCH_SIDE, PATCH_SIDE), seed), useful, ["zoom"])

    def aimed_at(self, checkpoint: ModelCheckpoint, targets: Sequence[Sample]) -> ModelCheckpoint:
        return checkpoint.with_card(frame=survey(targets)[0])

    @staticmethod
    def labelled(layout: Layout) -> Layout:
        if not {sample.path for sample in layout.sidecars} & {sample.mask for sample in layout.samples}:
            raise UsageError(f"--src: the masks lie outside {layout.src}. Name their folder with --masks.")
        return replace(layout, samples=for_segmenter(layout))

    @staticmethod
    def problems(layout: Layout, ignore: Sequence[str]) -> Problems:
        return Masks([layout]).interpret(ignore).problems

    @staticmethod
    def labels(layout: Layout, card: Any, ignore: Sequence[str]) -> tuple[Callable[[Sample], Tensor], Problems]:
        masks = Masks([layout]).interpret([*card.ignore, *ignore], card.classes)
        return lambda sample: masks.read_at(sample, card.preprocessing.size)[0], masks.problems
