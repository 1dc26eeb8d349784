"""Loading a task model. For someone else's, this finds what its file does not say, and checks it on labelled images."""

import builtins
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict, Unpack

from cyca.config.options import PathLike, Windows, parse_numbers, parse_range, parse_size
from cyca.data.dataset import survey
from cyca.data.label_maps import colours_for
from cyca.data.labels import class_names, listed, read_class_names
from cyca.data.layout import Item
from cyca.data.masks import Masks
from cyca.errors import CycaError, UsageError
from cyca.inference.predictors import OnnxPredictor
from cyca.io.files import as_path
from cyca.models.backbones import IMAGENET_MEAN, IMAGENET_STD, architecture_named, usual_input
from cyca.models.base import make_preprocessing
from cyca.models.checkpoints.foreign_classifiers import Recognised, recognise_classifier
from cyca.models.checkpoints.foreign_segmenters import recognise_segmenter
from cyca.models.checkpoints.format import (
    ModelCard,
    ModelCheckpoint,
    SegmenterCard,
    kind_of,
    load_own_model,
    restore_model,
)
from cyca.models.segmenter import window_size
from cyca.workflows.calibration import PreprocessingSearch, checked_segmenter, states_normalisation

log = logging.getLogger(__name__)


class Hints(TypedDict, total=False):
    """What someone else's classifier does not say of itself, as the command line takes it."""

    arch: str | None
    classes: str | Sequence[str] | None
    size: str | int | None
    mean: str | Sequence[float] | None
    std: str | Sequence[float] | None
    head: PathLike | None


class InferenceHints(Hints, total=False):
    """Training takes these from the search, or from a file that `export` has converted."""

    crop: float | None
    interpolation: str | None


def stated_preprocessing(hints: Hints, range: str | None) -> dict[str, Any]:
    given: dict[str, Any] = dict(hints)
    stated: dict[str, Any] = {
        name: parse_numbers(str(given[name]), f"--{name}") for name in ("mean", "std") if given.get(name) is not None
    }
    stated |= {"size": parse_size(str(given["size"]))} if given.get("size") is not None else {}
    stated |= {name: given[name] for name in ("crop", "interpolation") if given.get(name) is not None}
    return stated | ({"input_range": parse_range(str(range))} if range is not None else {})


def load_model(
    path: Path,
    known: Sequence[Item] | None,
    *,
    key: str | None = None,
    range: str | None = None,
    **hints: Unpack[InferenceHints],
) -> ModelCheckpoint:
    """`known` are labelled images on which the model should do well."""
    stated = stated_preprocessing(hints, range)
    if (own := _own_model(path, hints, stated)) is not None:
        return own
    candidates, orders, fixed_size = _foreign_classifier(path, known, key, hints, stated)
    if known is not None:
        return PreprocessingSearch(known, orders, stated).best_of(path, candidates, fixed_size)
    if candidates[0].card.architecture.library != "cyca" and not states_normalisation(stated):
        raise UsageError(
            f"{path} does not say how its images were prepared. Give --mean, --std, --size and --classes, or let cyca "
            f"find them once: cyca export --ckpt {path} --src LABELLED_FOLDER --out model.safetensors"
        )
    return candidates[0]


def load_for_scoring(
    path: Path, items: Sequence[Item], key: str | None, range: str | None, hints: InferenceHints
) -> tuple[ModelCheckpoint, list[Item]]:
    """A classifier, and the images that must not be scored, because their labels chose how it is fed or read."""
    stated = stated_preprocessing(hints, range)
    if (own := _own_model(path, hints, stated)) is not None:
        return own, []
    candidates, orders, fixed_size = _foreign_classifier(path, items, key, hints, stated)
    if states_normalisation(stated) and len(orders) == 1:  # these may be a target's images, where any score is possible
        log.info("Feeding %s as stated: %s.", path, candidates[0].card.preprocessing)
        return candidates[0], []
    search = PreprocessingSearch(items, orders, stated, scored=True)
    checkpoint = search.best_of(path, candidates, fixed_size)
    if search.used:
        log.info(
            "The labels of %d images chose that preprocessing or class order, so those are left out of the score. "
            "To score all, state them with --classes, --size, --mean, --std and --crop.",
            len(search.used),
        )
    else:
        log.info("The labels only checked that preprocessing and class order, so every image is scored.")
    return checkpoint, search.used


def _foreign_classifier(
    path: Path, known: Sequence[Item] | None, key: str | None, hints: Hints, stated: dict[str, Any]
) -> tuple[list[ModelCheckpoint], list[list[str]], bool]:
    """The networks that it may be, the orders that its classes may have, and whether its weights fix its size."""
    arch, head, names = hints.get("arch"), hints.get("head"), hints.get("classes")
    found = recognise_classifier(path, architecture_named(arch) if arch else None, key, as_path(head) if head else None)
    if (outputs := found[0].classes) < 2:
        raise CycaError(f"{path} has one output. cyca needs one for each class; train a model with `cyca train model`.")
    if names is not None:
        orders = [read_class_names(names)]
    elif known is not None:  # a folder reader sorts names as text, a list's labels are numbers
        natural = class_names(known)
        orders = [natural] if natural == sorted(natural) else [sorted(natural), natural]
    else:
        orders = [[str(index) for index in builtins.range(outputs)]]
    _check_count(path, outputs, orders[0])
    candidates = [_restore(path, one, orders[0], stated) for one in found[: 1 if known is None else 4]]
    return candidates, orders, found[0].size is not None


def _check_count(path: Path, outputs: int, classes: list[str]) -> None:
    if len(set(classes)) != outputs or len(classes) != outputs:
        raise CycaError(
            f"{path} has {outputs} outputs, but the classes are these {len(set(classes))}: {listed(classes)}. "
            "Name them all, in its order, with --classes."
        )


def refuse_unused(what: str, **options: object) -> None:
    """Options that would have no effect on `what` are never dropped in silence."""
    for name, value in options.items():
        if value not in (None, "auto", (), []):
            raise UsageError(f"--{name.replace('_', '-')} has no effect on {what}. Drop it.")


def device_for(ckpt: PathLike, device: str) -> str:
    """ONNX Runtime is installed for the CPU alone."""
    return "cpu" if as_path(ckpt).suffix.lower() == ".onnx" else device


def exported_model(path: Path, windows: Windows, precision: str, **options: object) -> OnnxPredictor:
    """An ONNX file's preprocessing, windows and precision were fixed when it was written."""
    predictor = OnnxPredictor(path)
    refuse_unused(
        f"{path}, since `cyca export` fixed that",
        windows=None if windows == predictor.windows else windows,
        precision=None if precision == "float32" else precision,
        **options,
    )
    return predictor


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
    **hints: Unpack[InferenceHints],
) -> ModelCheckpoint:
    """`data` are the images that it is for. If they have masks, those are matched to its classes and checked.

    Without `calibrate`, the masks can refuse someone else's model, but choose nothing.
    """
    if hints.get("crop") is not None:
        raise UsageError(f"--crop is for classifiers, and {path} is a segmenter, which sees the whole image. Drop it.")
    stated, masks = stated_preprocessing(hints, range), data if isinstance(data, Masks) else None
    own = _own_model(path, hints, stated)
    checkpoint = own or _foreign_segmenter(path, data, ignore, key, hints, stated)
    if not isinstance(checkpoint.card, SegmenterCard):
        raise UsageError(f"{path} is a classifier, and this needs a segmenter.")
    checkpoint = checkpoint.with_card(ignore=(ignore := sorted({*checkpoint.card.ignore, *ignore})))
    if masks is not None:
        masks.interpret(ignore, checkpoint.card.classes).check()
    if own is None and masks is not None and (calibrate or not states_normalisation(stated)):
        return checked_segmenter(path, checkpoint, masks, stated, search=calibrate)
    if own is None and not states_normalisation(stated):
        log.info(
            "Feeding %s as torchvision does, with ImageNet's mean and deviation. Else give --mean and --std.", path
        )
    return checkpoint


def _foreign_segmenter(
    path: Path,
    data: Masks | Sequence[Item],
    ignore: Sequence[str],
    key: str | None,
    hints: Hints,
    stated: dict[str, Any],
) -> ModelCheckpoint:
    masks = data if isinstance(data, Masks) else None
    architecture, outputs, tensors = recognise_segmenter(path, key)
    classes, names = [str(index) for index in builtins.range(outputs)], hints.get("classes")
    if names is not None:
        classes = read_class_names(names)
    elif masks is not None and not all(map(str.isdecimal, masks.interpret(ignore).classes)):
        classes = masks.classes
    if not 2 <= outputs <= 255:
        raise CycaError(f"{path} has {outputs} output(s). cyca needs one for each of 2 to 255 classes.")
    _check_count(path, outputs, classes)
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
    return restore_model(card, tensors, path)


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
