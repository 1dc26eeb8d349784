"""Choosing the task from the shape of --src, and from --ckpt."""

from collections.abc import Sequence

from cyca.config.registry import TASKS
from cyca.data.layout import Layout
from cyca.errors import CycaError, UsageError
from cyca.inference.black_boxes import kind_of_model
from cyca.inference.programs import check_trusted
from cyca.models.checkpoints.foreign_classifiers import recognise_classifier
from cyca.models.checkpoints.foreign_segmenters import KNOWN_SEGMENTERS
from cyca.models.checkpoints.format import load_own_model
from cyca.models.checkpoints.spec import ModelSpec
from cyca.tasks import classification
from cyca.tasks.base import Task, task_of


def task_for(layouts: Sequence[Layout], model: ModelSpec) -> Task:
    tasks, kind = [task_of(layout) for layout in layouts], kind_of_model(model) if model.ckpt else None
    if not layouts:
        return TASKS.load(kind) if kind and kind in TASKS else classification.TASK
    special = [layout for layout, task in zip(layouts, tasks, strict=True) if task is not classification.TASK]
    if special and kind == classification.TASK.name:  # class folders may hold masks too
        _check_is_classifier(model)
        return classification.TASK
    if len(set(tasks)) > 1:
        has = task_of(special[0]).needs
        raise UsageError(f"--src: {special[0].src} has {has}, and the others do not. Give folders of one kind.")
    if kind and kind in TASKS and kind != tasks[0].name:
        needs = TASKS.load(kind).needs
        raise UsageError(f"--src suits a {tasks[0].name}, but {model.path} is none. A {kind} needs {needs}.")
    return tasks[0]


def _check_is_classifier(model: ModelSpec) -> None:
    """Weights of no known kind pass for a classifier's. Beside masks, they are more likely an unknown segmenter's."""
    check_trusted(model)
    try:
        if model.path.is_file() and not model.is_black_box and load_own_model(model.path) is None:
            recognise_classifier(model)
    except UsageError:
        raise
    except CycaError as error:
        raise CycaError(
            f"--ckpt: {model.path} is no segmenter that cyca knows. {KNOWN_SEGMENTERS} "
            f"Drop --ckpt to train one. Read as a classifier: {error}"
        ) from None
