"""Loading a classifier. For someone else's, this finds what its file does not say."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cyca.data.labels import class_names, read_class_names
from cyca.data.layout import Sample
from cyca.errors import CycaError, UsageError
from cyca.inference.black_boxes import open_black_box
from cyca.models.backbones import Architecture
from cyca.models.base import Preprocessing, make_preprocessing, repeated
from cyca.models.checkpoints.foreign_classifiers import recognise_classifier
from cyca.models.checkpoints.format import ModelCard, ModelCheckpoint, restore_model
from cyca.models.checkpoints.recognition import Recognised
from cyca.models.checkpoints.spec import ModelSpec
from cyca.models.classifier import Classifier
from cyca.models.folders.base import Opened
from cyca.tasks.classification.preprocessing_search import PreprocessingSearch, states_normalisation
from cyca.tasks.loading import (
    IMPORTED,
    check_count,
    check_runs,
    missing,
    open_if_folder,
    own_model,
    stated_preprocessing,
    unprepared,
)

log = logging.getLogger(__name__)
MOST_CANDIDATES = 4  # architectures with the same shapes, that are told apart on labelled images


@dataclass(frozen=True)
class _Foreign:
    candidates: list[ModelCheckpoint]  # the networks that it may be
    orders: list[list[str]]  # that its classes may have
    fixed_size: bool
    stated: dict[str, Any]  # of its preprocessing, by the options and its own config
    is_described: bool = False  # whether nothing is left to find or check


def load_classifier(spec: ModelSpec, known: Sequence[Sample] | None) -> ModelCheckpoint:
    """One that can be trained. `known` are labelled images on which the model should do well."""
    return own_model(spec) or _settled(spec, known)


def load_runnable(spec: ModelSpec, known: Sequence[Sample] | None) -> ModelCheckpoint:
    """Or a black box, other than cyca's own export."""
    return _settled(spec, known) if spec.is_black_box else load_classifier(spec, known)


def _settled(spec: ModelSpec, known: Sequence[Sample] | None) -> ModelCheckpoint:
    foreign = _foreign(spec, known)
    first, stated = foreign.candidates[0], foreign.stated
    if foreign.is_described:
        log.info("Feeding %s as stated: %s.", spec.ckpt, first.card.preprocessing)
    elif known is not None:
        search = PreprocessingSearch(known, foreign.orders, stated)
        return search.best_of(spec.path, foreign.candidates, foreign.fixed_size)
    elif spec.is_black_box:
        raise unprepared(
            spec,
            stated,
            "and --crop, --interpolation and --classes if it needs them. `cyca eval` finds these on labelled images",
        )
    elif first.card.architecture.provider.PRETRAINED and not states_normalisation(stated):
        raise UsageError(
            f"{spec.ckpt} does not say how its images were prepared. Give --mean, --std, --size and --classes, or let "
            f"cyca find them once: cyca export --ckpt {spec.ckpt} --src LABELLED_FOLDER --out model.safetensors"
        )
    return first


def load_for_scoring(spec: ModelSpec, samples: Sequence[Sample]) -> tuple[ModelCheckpoint, list[Sample]]:
    """A classifier, and the images that must not be scored, because their labels chose how it is fed or read."""
    if not spec.is_black_box and (own := own_model(spec)) is not None:
        return own, []
    foreign = _foreign(spec, samples)
    # These may be a target's images, where any score is possible.
    if states_normalisation(foreign.stated) and len(foreign.orders) == 1:
        log.info("Feeding %s as stated: %s.", spec.ckpt, foreign.candidates[0].card.preprocessing)
        return foreign.candidates[0], []
    search = PreprocessingSearch(samples, foreign.orders, foreign.stated, scored=True)
    checkpoint = search.best_of(spec.path, foreign.candidates, foreign.fixed_size)
    if search.used:
        log.info(
            "The labels of %d images chose that preprocessing or class order, so those are left out of the score. "
            "To score all, state them with --classes, --size, --mean, --std and --crop.",
            len(search.used),
        )
    else:
        log.info("The labels only checked that preprocessing and class order, so every image is scored.")
    return checkpoint, search.used


def open_described(spec: ModelSpec, known: Sequence[Sample] | None) -> Opened | None:
    """A black box, or a library's folder. None for a file of weights alone."""
    if spec.is_black_box:
        return open_black_box(spec, len(read_class_names(spec.classes) if spec.classes else class_names(known or ())))
    return open_if_folder(spec)


def _foreign(spec: ModelSpec, known: Sequence[Sample] | None) -> _Foreign:
    if opened := open_described(spec, known):
        return _described(spec, opened, known)
    found = recognise_classifier(spec)
    orders = _orders(spec, found[0].classes, None, known)
    candidates = [_restore(spec, one, orders[0]) for one in found[: 1 if known is None else MOST_CANDIDATES]]
    return _Foreign(candidates, orders, found[0].size is not None, spec.preprocessing)


def _orders(spec: ModelSpec, outputs: int, names: list[str] | None, known: Sequence[Sample] | None) -> list[list[str]]:
    if outputs < 2:
        raise CycaError(
            f"{spec.ckpt} has {'one output' if outputs else 'no head'}. cyca needs one output for each class; "
            "train a model with `cyca train model`."
        )
    if spec.classes is not None:
        orders = [read_class_names(spec.classes)]
    elif names or known is None:
        orders = [names or list(map(str, range(outputs)))]
    else:  # a folder reader sorts names as text, a list's labels are numbers
        natural = class_names(known)
        orders = [natural] if natural == sorted(natural) else [sorted(natural), natural]
    check_count(spec.path, outputs, orders[0])
    return orders


def _described(spec: ModelSpec, opened: Opened, known: Sequence[Sample] | None) -> _Foreign:
    orders = _orders(spec, opened.outputs, opened.stated.classes, known)
    stated = stated_preprocessing(spec, opened)
    preprocessing = _preprocessing(opened.architecture, opened.channels, {"size": opened.size} | stated)
    card = ModelCard(architecture=opened.architecture, preprocessing=preprocessing, classes=orders[0], recipe=IMPORTED)
    model = Classifier(opened.network, preprocessing).eval()
    check_runs(spec, model)
    is_named = known is None or bool(spec.classes or opened.stated.classes)
    return _Foreign([ModelCheckpoint(model, card)], orders, opened.fixed_size, stated, is_named and not missing(stated))


def _restore(spec: ModelSpec, found: Recognised, classes: list[str]) -> ModelCheckpoint:
    stated = spec.preprocessing | ({"size": found.size} if found.size else {})
    card = ModelCard(
        architecture=found.architecture,
        preprocessing=_preprocessing(found.architecture, found.channels, stated),
        classes=classes,
        original_names=found.original_names,
        recipe=IMPORTED,
    )
    return restore_model(card, found.tensors, spec.path)


def _preprocessing(architecture: Architecture, channels: int, stated: dict[str, Any]) -> Preprocessing:
    size, mean, std, _ = architecture.usual_input
    usual = {"size": size or (32, 32), "mean": repeated(mean, channels), "std": repeated(std, channels)}
    return make_preprocessing(channels, **(usual | stated))
