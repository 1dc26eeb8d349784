"""Loading a segmenter, and checking someone else's on a few frames with masks."""

import logging
from collections.abc import Sequence

import numpy as np
import torch

from cyca.config.profiles import PROFILES
from cyca.data.dataset import Dataset, as_unit, survey
from cyca.data.label_maps import colours_for
from cyca.data.labels import read_class_names
from cyca.data.layout import Sample
from cyca.engine.objective import skill
from cyca.errors import CycaError, UsageError
from cyca.models.backbones import Architecture
from cyca.models.base import Preprocessing, make_preprocessing
from cyca.models.checkpoints.format import ModelCheckpoint, SegmenterCard, restore_model, segmenters_in
from cyca.models.checkpoints.spec import ModelSpec
from cyca.models.checkpoints.tensors import Tensors, chosen_prefix, describe, read_tensors
from cyca.runtime.devices import mixed_precision
from cyca.tasks.loading import LEAST_STATED_SKILL, NORMALISATIONS, check_count, check_skill, own_model
from cyca.tasks.segmentation import TASK
from cyca.tasks.segmentation.masks import Masks

log = logging.getLogger(__name__)
LEAST_SKILL = 0.5  # of the way from chance to perfect; good segmenters miss much of their rare classes
MOST_FRAMES, LEAST_PIXELS, LEAST_GAIN = 8, 50, 0.05  # few frames make for a rough score
USUAL_FRAME = 520, 520  # torchvision's


def load_segmenter(
    spec: ModelSpec,
    samples: Sequence[Sample],
    masks: Masks | None = None,
    ignore: Sequence[str] = (),
    search: bool = True,
) -> ModelCheckpoint:
    """For these images. Without `search`, their masks can refuse someone else's model, but choose nothing."""
    path = spec.path
    if spec.crop is not None:
        raise UsageError(f"--crop is for classifiers, and {path} is a segmenter, which sees the whole image. Drop it.")
    checkpoint = (own := own_model(spec)) or _foreign(spec, samples, masks, ignore)
    if not isinstance(checkpoint.card, SegmenterCard):
        raise UsageError(f"{path} is a classifier, and this needs a segmenter.")
    checkpoint = checkpoint.with_card(ignore=(ignore := sorted({*checkpoint.card.ignore, *ignore})))
    if masks is not None:
        masks.interpret(ignore, checkpoint.card.classes).check()
    if own is None and masks is not None and (search or not spec.states_normalisation):
        return _checked(spec, checkpoint, masks, search)
    if own is None and not spec.states_normalisation:
        log.info("Feeding %s with ImageNet's mean and deviation, as is usual. Else give --mean and --std.", path)
    return checkpoint


def recognise_segmenter(spec: ModelSpec) -> tuple[Architecture, int, Tensors]:
    if not (found := segmenters_in(tensors := read_tensors(spec.path).tensors)):
        raise CycaError(f"{spec.path} is no segmenter that cyca knows. It has {describe(tensors)}.")
    return found[chosen_prefix(found, spec.key, spec.path, "segmenter")]


def _foreign(spec: ModelSpec, samples: Sequence[Sample], masks: Masks | None, ignore: Sequence[str]) -> ModelCheckpoint:
    architecture, outputs, tensors = recognise_segmenter(spec)
    classes, stated = list(map(str, range(outputs))), spec.preprocessing
    if spec.classes is not None:
        classes = read_class_names(spec.classes)
    elif masks is not None and not all(map(str.isdecimal, masks.interpret(ignore).classes)):
        classes = masks.classes
    if not 2 <= outputs <= 255:
        raise CycaError(f"{spec.path} has {outputs} output(s). cyca needs one for each of 2 to 255 classes.")
    check_count(spec.path, outputs, classes)
    frame, levels = survey(samples) if samples else (stated.get("size", USUAL_FRAME), None)
    size = architecture.provider.window_size(architecture.name, frame, PROFILES["cuda"].window_pixels)
    _, mean, std, _ = architecture.usual_input
    card = SegmenterCard(
        architecture=architecture,
        preprocessing=make_preprocessing(
            3, **({"size": size, "mean": mean, "std": std, "input_range": levels} | stated)
        ),
        classes=classes,
        colours=colours_for(classes, getattr(masks, "colours", {})),
        frame=frame,
        recipe={"name": "imported"},
    )
    return restore_model(card, tensors, spec.path)


def _checked(spec: ModelSpec, checkpoint: ModelCheckpoint, masks: Masks, search: bool) -> ModelCheckpoint:
    """With another usual mean and deviation, if `search` finds one clearly better."""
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

    choices = [{}, *({"mean": mean, "std": std} for mean, std in NORMALISATIONS[:4] * search)]
    wanted = dict.fromkeys(make_preprocessing(3, **(first.model_dump() | one | spec.preprocessing)) for one in choices)
    confusions = {one: confusion_with(one) for one in wanted}
    best = max(confusions, key=lambda one: skill(confusions[one]) + LEAST_GAIN * (one == first))
    checkpoint, needed = (
        checkpoint.with_card(preprocessing=best),
        LEAST_STATED_SKILL if spec.states_normalisation else LEAST_SKILL,
    )
    check_skill(spec.path, checkpoint.card, confusions[best], needed, "pixels")
    return checkpoint
