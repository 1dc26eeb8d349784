"""`cyca adapt`: fit a model to unlabelled images."""

from dataclasses import replace
from typing import Any, Unpack

from cyca.api.options import Sources, TrainingOptions, make_request, source_layouts, target_images
from cyca.config.options import PathLike
from cyca.config.registry import ADAPT_RECIPES
from cyca.data.labels import given_labels
from cyca.data.layout import has_masks
from cyca.data.selection import select
from cyca.engine.request import Request
from cyca.errors import UsageError
from cyca.io.files import as_path
from cyca.models.checkpoints.spec import ModelSpec
from cyca.stages.model_run import run_model_recipe
from cyca.tasks import classification
from cyca.tasks.choice import task_for
from cyca.tasks.classification.naming import classes_of, described, names_its_network
from cyca.tasks.classification.training import ClassificationTraining
from cyca.tasks.segmentation.training import SegmentationTraining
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
    task, exclude = task_for(layouts, request.model), options.get("exclude", ())
    given = select(as_path(tgt_labels), exclude=exclude, option="--tgt-labels") if tgt_labels else None
    if task is classification.TASK:
        model, descriptions = described(request.model)
        request = _with_roles(replace(request, model=model, descriptions=descriptions))
        training = ClassificationTraining(layouts, request.ignore, classes_of(request, has_source=bool(layouts)))
        target = target_images(tgt, options, given_labels(given) if given else [])
        return run_model_recipe(ADAPT_RECIPES, request, training, target)
    request = _with_roles(request)
    if (given or request.tutor) and request.general.recipe != "default":
        raise UsageError(
            "For a segmenter, only the default recipe takes --tgt-labels or makes a student. Drop --recipe."
        )
    if given and not has_masks(given):
        raise UsageError(f"--tgt-labels: {given.src} has no masks. Name a folder that holds images/ and masks/.")
    training = SegmentationTraining(layouts, request.ignore, given)
    target = target_images(tgt, options, training.given.samples if training.given else [])
    digest = target.digest + (training.given.digest if training.given else "")
    return run_model_recipe(ADAPT_RECIPES, request, training, target._replace(digest=digest))


def _with_roles(request: Request) -> Request:
    """A model that cannot be trained, or beside which --arch asks for another, only teaches."""
    given = request.model
    if given.ckpt and (given.is_black_box or (given.arch and names_its_network(given))):
        return replace(request, model=ModelSpec(range=given.range, arch=given.arch), tutor=replace(given, arch=None))
    return request
