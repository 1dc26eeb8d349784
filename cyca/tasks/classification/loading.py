"""Loading a classifier. For someone else's, this finds what its file does not say."""

import logging
from collections.abc import Sequence

from cyca.data.labels import class_names, read_class_names
from cyca.data.layout import Sample
from cyca.errors import CycaError, UsageError
from cyca.models.base import make_preprocessing
from cyca.models.checkpoints.foreign_classifiers import Recognised, recognise_classifier
from cyca.models.checkpoints.format import ModelCard, ModelCheckpoint, restore_model
from cyca.models.checkpoints.spec import ModelSpec
from cyca.tasks.classification.preprocessing_search import PreprocessingSearch
from cyca.tasks.loading import check_count, own_model

log = logging.getLogger(__name__)
MOST_CANDIDATES = 4  # architectures with the same shapes, that are told apart on labelled images


def load_classifier(spec: ModelSpec, known: Sequence[Sample] | None) -> ModelCheckpoint:
    """`known` are labelled images on which the model should do well."""
    if (own := own_model(spec)) is not None:
        return own
    candidates, orders, fixed_size = _candidates(spec, known)
    if known is not None:
        return PreprocessingSearch(known, orders, spec).best_of(spec.path, candidates, fixed_size)
    if candidates[0].card.architecture.provider.PRETRAINED and not spec.states_normalisation:
        raise UsageError(
            f"{spec.path} does not say how its images were prepared. Give --mean, --std, --size and --classes, or let "
            f"cyca find them once: cyca export --ckpt {spec.path} --src LABELLED_FOLDER --out model.safetensors"
        )
    return candidates[0]


def load_for_scoring(spec: ModelSpec, samples: Sequence[Sample]) -> tuple[ModelCheckpoint, list[Sample]]:
    """A classifier, and the images that must not be scored, because their labels chose how it is fed or read."""
    if (own := own_model(spec)) is not None:
        return own, []
    candidates, orders, fixed_size = _candidates(spec, samples)
    if spec.states_normalisation and len(orders) == 1:  # these may be a target's images, where any score is possible
        log.info("Feeding %s as stated: %s.", spec.path, candidates[0].card.preprocessing)
        return candidates[0], []
    search = PreprocessingSearch(samples, orders, spec, scored=True)
    checkpoint = search.best_of(spec.path, candidates, fixed_size)
    if search.used:
        log.info(
            "The labels of %d images chose that preprocessing or class order, so those are left out of the score. "
            "To score all, state them with --classes, --size, --mean, --std and --crop.",
            len(search.used),
        )
    else:
        log.info("The labels only checked that preprocessing and class order, so every image is scored.")
    return checkpoint, search.used


def _candidates(spec: ModelSpec, known: Sequence[Sample] | None) -> tuple[list[ModelCheckpoint], list[list[str]], bool]:
    """The networks that it may be, the orders that its classes may have, and whether its weights fix its size."""
    found, path = recognise_classifier(spec), spec.path
    if (outputs := found[0].classes) < 2:
        raise CycaError(f"{path} has one output. cyca needs one for each class; train a model with `cyca train model`.")
    if spec.classes is not None:
        orders = [read_class_names(spec.classes)]
    elif known is not None:  # a folder reader sorts names as text, a list's labels are numbers
        natural = class_names(known)
        orders = [natural] if natural == sorted(natural) else [sorted(natural), natural]
    else:
        orders = [list(map(str, range(outputs)))]
    check_count(path, outputs, orders[0])
    candidates = [_restore(spec, one, orders[0]) for one in found[: 1 if known is None else MOST_CANDIDATES]]
    return candidates, orders, found[0].size is not None


def _restore(spec: ModelSpec, found: Recognised, classes: list[str]) -> ModelCheckpoint:
    size, mean, std, _ = found.architecture.usual_input
    fields = {"size": size or (32, 32), "mean": mean[: found.channels], "std": std[: found.channels]}
    fields |= spec.preprocessing | ({"size": found.size} if found.size else {})
    card = ModelCard(
        architecture=found.architecture,
        preprocessing=make_preprocessing(found.channels, **fields),
        classes=classes,
        original_names=found.original_names,
        recipe={"name": "imported"},
    )
    return restore_model(card, found.tensors, spec.path)
