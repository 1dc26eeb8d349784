"""Loading a segmenter, and checking someone else's on a few frames with masks."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from cyca.config.profiles import PROFILES
from cyca.data.dataset import Dataset, as_unit, survey
from cyca.data.label_maps import colours_for
from cyca.data.labels import listed, read_class_names
from cyca.data.layout import Sample
from cyca.engine.objective import skill
from cyca.errors import CycaError, UsageError
from cyca.inference.black_boxes import open_black_box
from cyca.inference.dense_boxes import BoxSegmenter, DenseBox
from cyca.io.levels import as_stated, bands_of
from cyca.models.backbones import IMAGENET_MEAN, IMAGENET_STD, Architecture
from cyca.models.base import Preprocessing, make_preprocessing, repeated
from cyca.models.checkpoints.foreign_segmenters import recognise_segmenter
from cyca.models.checkpoints.format import ModelCheckpoint, SegmenterCard, restore_model
from cyca.models.checkpoints.spec import ModelSpec
from cyca.models.folders.base import Opened, form_of
from cyca.runtime.devices import mixed_precision
from cyca.tasks.loading import (
    IMPORTED,
    LEAST_STATED_SKILL,
    NORMALISATIONS,
    check_count,
    check_runs,
    check_skill,
    missing,
    open_if_folder,
    own_model,
    stated_preprocessing,
    unprepared,
)
from cyca.tasks.segmentation import TASK
from cyca.tasks.segmentation.masks import Masks

log = logging.getLogger(__name__)
LEAST_SKILL = 0.5  # of the way from chance to perfect; good segmenters miss much of their rare classes
MOST_FRAMES, LEAST_PIXELS, LEAST_GAIN = 8, 50, 0.05  # few frames make for a rough score
USUAL_FRAME = 520, 520  # torchvision's
BACKGROUND = "background"  # where a model names its one output alone


@dataclass(frozen=True)
class _Foreign:
    checkpoint: ModelCheckpoint
    stated: dict[str, Any]  # of its preprocessing, by the options and its own config
    is_described: bool = False  # whether its own config leaves nothing to find or check

    @property
    def states_normalisation(self) -> bool:
        return {"mean", "std"} <= self.stated.keys()


def load_segmenter(
    spec: ModelSpec,
    samples: Sequence[Sample],
    masks: Masks | None = None,
    ignore: Sequence[str] = (),
    search: bool = True,
) -> ModelCheckpoint:
    """For these images. Without `search`, their masks can refuse someone else's model, but choose nothing."""
    _refuse_crop(spec)
    if (own := own_model(spec)) is None:
        return _settled(spec, _foreign(spec, samples, masks, ignore), masks, ignore, search)
    if not isinstance(own.card, SegmenterCard):
        raise UsageError(f"{spec.path} is a classifier, and this needs a segmenter.")
    return _beside(own, masks, ignore)


def load_runnable(
    spec: ModelSpec,
    samples: Sequence[Sample],
    masks: Masks | None = None,
    ignore: Sequence[str] = (),
    search: bool = True,
) -> ModelCheckpoint:
    """Or a black box, other than cyca's own export."""
    if not spec.is_black_box:
        return load_segmenter(spec, samples, masks, ignore, search)
    _refuse_crop(spec)
    foreign = _foreign(spec, samples, masks, ignore)
    if masks is None and not foreign.states_normalisation:
        more = "and --size and --classes if it needs them. ImageNet's are 0.485,0.456,0.406 and 0.229,0.224,0.225"
        raise unprepared(spec, foreign.stated | {"size": None}, more)
    return _settled(spec, foreign, masks, ignore, search)


def open_described(spec: ModelSpec, classes: int | None) -> Opened | None:
    """A black box, or a library's folder. None for a file of weights alone."""
    return open_black_box(spec, classes, DenseBox) if spec.is_black_box else open_if_folder(spec)


def _refuse_crop(spec: ModelSpec) -> None:
    if spec.crop is not None:
        reason = f"{spec.path} is a segmenter, which sees the whole image"
        raise UsageError(f"--crop is for classifiers, and {reason}. Drop it.")


def _beside(checkpoint: ModelCheckpoint, masks: Masks | None, ignore: Sequence[str]) -> ModelCheckpoint:
    """Read the masks as its classes, and note how they are stored."""
    card: Any = checkpoint.card
    checkpoint = checkpoint.with_card(ignore=(ignore := sorted({*card.ignore, *ignore})))
    if masks is None:
        return checkpoint
    return checkpoint.with_card(mask_values=masks.interpret(ignore, card.classes).check().stored_values())


def _settled(
    spec: ModelSpec, foreign: _Foreign, masks: Masks | None, ignore: Sequence[str], search: bool
) -> ModelCheckpoint:
    checkpoint = _beside(foreign.checkpoint, masks, ignore)
    if masks is not None and not foreign.is_described and (search or not foreign.states_normalisation):
        return _checked(spec, replace(foreign, checkpoint=checkpoint), masks, search)
    if foreign.states_normalisation:
        log.info("Feeding %s as stated: %s.", spec.ckpt, checkpoint.card.preprocessing)
    else:
        log.info("Feeding %s with ImageNet's mean and deviation, as is usual. Else give --mean and --std.", spec.path)
    return checkpoint


def _foreign(spec: ModelSpec, samples: Sequence[Sample], masks: Masks | None, ignore: Sequence[str]) -> _Foreign:
    names = None if spec.classes is None else read_class_names(spec.classes)
    seen: list[str] = []
    with contextlib.suppress(UsageError):  # many values make sense only as a model's classes
        seen = [] if masks is None or names else masks.interpret(ignore).classes
    if (opened := open_described(spec, len(names or seen))) is None:
        found, *others = recognise_segmenter(spec)
        if others:
            choices = " or ".join(f"smp:{one.architecture.name}" for one in (found, *others))
            raise UsageError(f"{spec.path} fits networks that differ only in padding. Give --arch {choices}.")
        classes = _classes(spec, found.classes, names, seen)
        card = _card(found.architecture, found.channels, found.classes, classes, spec.preprocessing, samples, masks)
        card = card.model_copy(update={"original_names": found.original_names})
        return _Foreign(restore_model(card, found.tensors, spec.path), spec.preprocessing)
    stated = {name: value for name, value in stated_preprocessing(spec, opened).items() if not name.startswith("crop")}
    classes = _classes(spec, opened.outputs, names or opened.stated.classes, seen)
    card = _card(opened.architecture, opened.channels, opened.outputs, classes, stated, samples, masks)
    wrapped = BoxSegmenter if spec.is_black_box else form_of(opened.architecture.library).segmenter
    check_runs(spec, model := wrapped(opened.network, card.preprocessing).eval())
    is_described = bool(opened.stated.classes) and not missing(opened.stated.preprocessing)
    return _Foreign(ModelCheckpoint(model, card), stated, is_described)


def _classes(spec: ModelSpec, outputs: int, names: list[str] | None, seen: list[str]) -> list[str]:
    """By the options or its config, or else as the masks name them. One output makes two classes."""
    if not outputs:
        raise UsageError(f"{spec.path} gives class indices, and does not say how many. Name them with --classes.")
    if outputs > 255:
        raise CycaError(f"{spec.path} has {outputs} outputs, and a segmenter can have 255 classes. Merge some.")
    count = max(outputs, 2)
    classes = names or (list(map(str, range(count))) if all(map(str.isdecimal, seen)) else seen)
    if count == 2 and len(classes) == 1 and (outputs == 1 or spec.is_black_box):
        classes = [BACKGROUND, *classes]
    if outputs == 1 and not len(set(classes)) == len(classes) == 2:
        raise CycaError(
            f"{spec.path} has one output, which tells two classes apart, but the classes are {listed(classes)}. "
            "Name the background and its class with --classes."
        )
    check_count(spec.path, count, classes)
    return classes


def _card(
    architecture: Architecture,
    channels: int,
    outputs: int,
    classes: list[str],
    stated: dict[str, Any],
    samples: Sequence[Sample],
    masks: Masks | None,
) -> SegmenterCard:
    wanted = stated.get("size")
    frame, levels = survey(samples) if samples else (wanted or USUAL_FRAME, None)
    size = architecture.provider.window_size(architecture.name, frame, PROFILES["cuda"].window_pixels, wanted)
    if wanted not in (None, size):
        log.info("%s needs sides that are multiples of 32, so it gets %dx%d.", architecture, *size[::-1])
    usual = {"mean": repeated(IMAGENET_MEAN, channels), "std": repeated(IMAGENET_STD, channels)}
    levels = as_stated(stated.get("input_range"), levels if bands_of(levels) in (None, channels) else None)
    return SegmenterCard(
        architecture=architecture,
        preprocessing=make_preprocessing(channels, **(usual | stated | {"size": size, "input_range": levels})),
        classes=classes,
        colours=colours_for(classes, getattr(masks, "colours", {})),
        frame=frame,
        sigmoid=outputs == 1,
        recipe=IMPORTED,
    )


def _checked(spec: ModelSpec, foreign: _Foreign, masks: Masks, search: bool) -> ModelCheckpoint:
    """With another usual mean and deviation, if `search` finds one clearly better."""
    checkpoint = foreign.checkpoint
    first, model = checkpoint.card.preprocessing, checkpoint.network
    spread = range(0, len(masks.samples), -(-len(masks.samples) // 4))
    # Each class's best frame too, or a rare class would go unchecked.
    showing = [int(column.argmax()) for column in sorted(masks.frequencies.T, key=np.sum) if column.any()]
    samples = [masks.samples[index] for index in dict.fromkeys([*spread, *showing])][:MOST_FRAMES]
    x = as_unit(Dataset(samples, None, first.to_unit, first.input_range).take(torch.arange(len(samples)))[0])
    frames = list(zip(x.split(1), (masks.read_at(sample, first.size) for sample in samples), strict=True))

    def confusion_with(preprocessing: Preprocessing) -> np.ndarray:
        model.preprocess_as(preprocessing)
        with torch.no_grad(), mixed_precision(torch.device("cpu")):
            confusion = np.sum([TASK.objective.confusion(model(image), truth) for image, truth in frames], 0)
        return confusion * (confusion.sum(1, keepdims=True) >= LEAST_PIXELS)

    channels, kept = first.channels, foreign.stated | {"size": first.size}
    choices = [{}, *({"mean": mean[:channels], "std": std[:channels]} for mean, std in NORMALISATIONS[:4] * search)]
    wanted = dict.fromkeys(make_preprocessing(channels, **(first.model_dump() | one | kept)) for one in choices)
    confusions = {one: confusion_with(one) for one in wanted}
    best = max(confusions, key=lambda one: skill(confusions[one]) + LEAST_GAIN * (one == first))
    checkpoint, needed = (
        checkpoint.with_card(preprocessing=best),
        LEAST_STATED_SKILL if foreign.states_normalisation else LEAST_SKILL,
    )
    check_skill(spec.path, checkpoint.card, confusions[best], needed, "pixels")
    return checkpoint
