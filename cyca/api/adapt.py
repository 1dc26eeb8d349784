"""`cyca adapt`: fit a model to unlabelled images."""

from dataclasses import replace
from typing import Any, Unpack

from cyca.api.options import Sources, TrainingOptions, make_request, source_layouts, target_images
from cyca.config.options import PathLike
from cyca.config.registry import ADAPT_RECIPES
from cyca.engine.request import Request
from cyca.errors import UsageError
from cyca.models.checkpoints.spec import ModelSpec
from cyca.stages.model_run import run_model_recipe
from cyca.tasks import classification
from cyca.tasks.choice import task_for
from cyca.tasks.classification.naming import classes_of, described, names_its_network
from cyca.tasks.classification.training import ClassificationTraining
from cyca.tasks.training import Training


def adapt(
    src: Sources | None = None,
    tgt: PathLike | None = None,
    out: PathLike | None = None,
    *,
    tgt_labels: PathLike | None = None,
    **options: Unpack[TrainingOptions],
) -> dict[str, Any]:
    """Adapt a model, and return the summary that `--json` prints. `options` are the command's."""
    if tgt is None or out is None:
        raise TypeError("adapt() needs tgt and out")
    request, layouts = make_request(out, options, ADAPT_RECIPES), source_layouts(src, options)
    if not (layouts or request.model.ckpt or request.model.classes):
        raise UsageError("Say what the classes are: with labelled images (--src), a model (--ckpt) or --classes.")
    training: Training
    if (task := task_for(layouts, request.model)) is classification.TASK:
        request = _with_roles(request)
        training = ClassificationTraining(layouts, request.ignore, classes_of(request, has_source=bool(layouts)))
    elif tgt_labels or not layouts:
        raise UsageError(f"A {task.name} is adapted with --src, which needs {task.needs}, and without --tgt-labels.")
    else:
        training = task.training(layouts, request.ignore)
    return run_model_recipe(ADAPT_RECIPES, request, training, target_images(tgt, options, tgt_labels))


def _with_roles(request: Request) -> Request:
    """A model that cannot be trained, or beside which --arch asks for another, only teaches."""
    given, descriptions = described(request.model)
    if given.ckpt and (given.is_black_box or (given.arch and names_its_network(given))):
        student = ModelSpec(range=given.range, arch=given.arch)
        return replace(request, model=student, tutor=replace(given, arch=None), descriptions=descriptions)
    return replace(request, model=given, descriptions=descriptions)
