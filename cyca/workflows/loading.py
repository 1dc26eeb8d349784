"""Loading a task model. For someone else's, this finds what its file does not say, and checks it on labelled images."""

import builtins
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict, Unpack

from cyca.checkpoints.foreign_classifiers import Recognised, recognise_classifier
from cyca.checkpoints.foreign_segmenters import recognise_segmenter
from cyca.checkpoints.format import ModelCard, ModelCheckpoint, SegmenterCard, kind_of, load_own_model, restore_model
from cyca.data.labels import class_names, listed, read_class_names
from cyca.data.layout import Item
from cyca.data.legends import colours_for
from cyca.data.masks import Masks
from cyca.data.sets import survey
from cyca.errors import CycaError, UsageError
from cyca.files import as_path
from cyca.nets.backbones import IMAGENET_MEAN, IMAGENET_STD, architecture_named, usual_input
from cyca.nets.models import make_preprocessing
from cyca.nets.segmenter import window_size
from cyca.settings import PathLike, parse_numbers, parse_range, parse_size
from cyca.workflows.calibration import Calibration, best_normalisation

log = logging.getLogger(__name__)


class Hints(TypedDict, total=False):
    """What someone else's classifier does not say of itself, as the command line takes it."""

    arch: str | None
    classes: str | Sequence[str] | None
    size: str | int | None
    mean: str | Sequence[float] | None
    std: str | Sequence[float] | None
    head: PathLike | None


def stated_preprocessing(hints: Hints, range: str | None) -> dict[str, Any]:
    given: dict[str, Any] = dict(hints)
    stated: dict[str, Any] = {
        name: parse_numbers(str(given[name]), f"--{name}") for name in ("mean", "std") if given.get(name) is not None
    }
    stated |= {"size": parse_size(str(given["size"]))} if given.get("size") is not None else {}
    return stated | ({"input_range": parse_range(str(range))} if range is not None else {})


def load_model(
    path: Path,
    known: Sequence[Item] | None,
    *,
    key: str | None = None,
    range: str | None = None,
    **hints: Unpack[Hints],
) -> ModelCheckpoint:
    """`known` are labelled images on which the model should do well."""
    stated = stated_preprocessing(hints, range)
    if (own := _own_model(path, hints, stated)) is not None:
        return own
    arch, head, names = hints.get("arch"), hints.get("head"), hints.get("classes")
    found = recognise_classifier(path, architecture_named(arch) if arch else None, key, as_path(head) if head else None)
    outputs, digit_network = found[0].classes, found[0].architecture.library == "cyca"
    if outputs < 2:
        raise CycaError(f"{path} has one output. cyca needs one for each class; train a model with `cyca train model`.")
    if names is not None:
        orders = [read_class_names(names)]
    elif known is not None:  # a folder reader sorts names as text, a list's labels are numbers
        orders = [sorted(class_names(known)), class_names(known)]
    else:
        orders = [[str(index) for index in builtins.range(outputs)]]
    if len(set(orders[0])) != outputs or len(orders[0]) != outputs:
        raise CycaError(
            f"{path} has {outputs} outputs, but the classes are these {len(set(orders[0]))}: {listed(orders[0])}. "
            "Name them all, in its order, with --classes."
        )
    if known is not None:
        candidates = [_restore(path, one, orders[0], stated) for one in found[:4]]
        return Calibration(known, orders, stated).best_of(path, candidates, found[0].size is not None)
    if not digit_network and not {"mean", "std"} <= stated.keys():
        raise UsageError(
            f"{path} does not say how its images were prepared. Give --mean, --std, --size and --classes, or let cyca "
            f"find them once: cyca export --ckpt {path} --src LABELLED_FOLDER --out model.safetensors"
        )
    return _restore(path, found[0], orders[0], stated)


def _own_model(path: Path, hints: Hints, stated: dict[str, Any]) -> ModelCheckpoint | None:
    if (own := load_own_model(path)) is None:
        return None
    if given := [name for name, value in hints.items() if value is not None]:
        raise UsageError(f"--{given[0]}: {path} says this of itself. Drop the option.")
    return own.with_card(preprocessing=own.card.preprocessing.model_copy(update=stated))


def load_segmenter(
    path: Path,
    data: Masks | Sequence[Item],
    ignore: Sequence[str] = (),
    *,
    calibrate: bool = True,
    key: str | None = None,
    range: str | None = None,
    **hints: Unpack[Hints],
) -> ModelCheckpoint:
    """`data` are the images that it is for. If they have masks, those are matched to its classes and checked."""
    stated, masks = stated_preprocessing(hints, range), data if isinstance(data, Masks) else None
    checkpoint = own = _own_model(path, hints, stated)
    if checkpoint is None:
        architecture, outputs, tensors = recognise_segmenter(path, key)
        classes, names = [str(index) for index in builtins.range(outputs)], hints.get("classes")
        if names is not None:
            classes = read_class_names(names)
        elif masks is not None and not all(map(str.isdecimal, masks.interpret(ignore).classes)):
            classes = masks.classes
        if len(set(classes)) != outputs or len(classes) != outputs or not 2 <= outputs <= 255:
            raise CycaError(
                f"{path} has {outputs} outputs, but the classes are these {len(set(classes))}: {listed(classes)}. "
                "Name them all, in its order, with --classes. A segmenter has 2 to 255."
            )
        items = data.items if isinstance(data, Masks) else data
        frame, levels = survey(items) if items else (stated.get("size", (520, 520)), None)
        usual = {"size": window_size(architecture, frame, 2**19), "mean": IMAGENET_MEAN, "std": IMAGENET_STD}
        card = SegmenterCard(
            architecture=architecture,
            preprocessing=make_preprocessing(3, **(usual | {"input_range": levels} | stated)),
            classes=classes,
            colours=colours_for(classes, getattr(masks, "colours", {})),
            frame=frame,
            recipe={"name": "imported"},
        )
        checkpoint = restore_model(card, tensors, path)
    if not isinstance(checkpoint.card, SegmenterCard):
        raise UsageError(f"{path} is a classifier, and this needs a segmenter.")
    checkpoint = checkpoint.with_card(ignore=(ignore := sorted({*checkpoint.card.ignore, *ignore})))
    if masks is not None:
        masks.interpret(ignore, checkpoint.card.classes).check()
    if own is None and masks is not None and calibrate:
        return best_normalisation(path, checkpoint, masks, stated)
    if own is None and not {"mean", "std"} <= stated.keys():
        log.info(
            "Feeding %s as torchvision does, with ImageNet's mean and deviation. Else give --mean and --std.", path
        )
    return checkpoint


def load_labeler(path: Path, items: Sequence[Item]) -> ModelCheckpoint:
    """`items` are the images that it is for."""
    if (kind := kind_of(path)) == "generator":
        raise UsageError(f"--labeler: {path} is a generator. Name a classifier or a segmenter.")
    return load_segmenter(path, items) if kind == "segmenter" else load_model(path, None)


def _restore(path: Path, found: Recognised, classes: list[str], stated: dict[str, Any]) -> ModelCheckpoint:
    _, size, mean, std = usual_input(found.architecture)
    usual = {"size": size or (32, 32), "mean": mean[: found.channels], "std": std[: found.channels]}
    preprocessing = make_preprocessing(
        found.channels, **(usual | stated | ({"size": found.size} if found.size else {}))
    )
    card = ModelCard(
        architecture=found.architecture,
        preprocessing=preprocessing,
        classes=classes,
        original_names=found.original_names,
        recipe={"name": "imported"},
    )
    return restore_model(card, found.tensors, path)
