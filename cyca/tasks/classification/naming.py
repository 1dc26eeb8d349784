"""What the classes are called, and what they mean. --classes may say either."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from cyca.data.labels import class_positions, folded, listed, read_classes
from cyca.engine.request import Request
from cyca.errors import UsageError
from cyca.models.checkpoints.format import METADATA_KEY, is_whole_export
from cyca.models.checkpoints.spec import ModelSpec
from cyca.models.checkpoints.tensors import read_metadata
from cyca.tasks.classification.loading import open_described
from cyca.tasks.classification.serving import predictor_at


def is_own(spec: ModelSpec) -> bool:
    return (
        is_whole_export(spec.path)
        if spec.is_black_box
        else spec.path.is_file() and METADATA_KEY in read_metadata(spec.path)
    )


def names_its_network(spec: ModelSpec) -> bool:
    """So that --arch cannot be about it."""
    return spec.is_black_box or spec.path.is_dir() or is_own(spec)


def described(spec: ModelSpec) -> tuple[ModelSpec, dict[str, str]]:
    """The descriptions in --classes, and the model without that option unless it needs it to name its outputs."""
    pairs = read_classes(spec.classes) if spec.classes else []
    descriptions = {name: text for name, text in pairs if text}
    if not (spec.ckpt and pairs) or is_own(spec):
        return replace(spec, classes=None), dict(pairs)
    opened = open_described(replace(spec, arch=None), None) if descriptions else None
    if opened and len(class_positions(dict(pairs), opened.stated.classes or [])) == len(pairs):
        return replace(spec, classes=None), descriptions
    return spec, descriptions


def classes_of(request: Request, has_source: bool) -> list[str]:
    """Those of a new model, where they come from a tutor or from --classes alone."""
    if request.tutor:
        return predictor_at(request.tutor, torch.device("cpu")).card.classes
    if has_source or request.model.ckpt:
        return []
    if len(set(map(folded, names := list(request.descriptions)))) < 2:
        raise UsageError(f"--classes names {listed(names) or 'nothing'}. A classifier needs two classes or more.")
    return names


def texts_for(classes: Sequence[str], descriptions: dict[str, str]) -> list[str]:
    """What a teacher reads for each class: its description, or else its name as words."""
    places = class_positions(descriptions, classes)
    if unknown := [name for name in descriptions if name not in places]:
        raise UsageError(f"--classes: there is no class {unknown[0]!r}. The classes are {listed(classes)}.")
    given = {places[name]: text for name, text in descriptions.items()}
    return [given.get(index) or name.replace("_", " ") for index, name in enumerate(classes)]
