"""`cyca adapt`: fit a model to unlabelled images."""

from typing import Any, Unpack

from cyca.api.options import Sources, TrainingOptions, make_request, source_layouts, target_images
from cyca.config.options import PathLike
from cyca.config.registry import ADAPT_RECIPES
from cyca.stages.model_run import run_model_recipe
from cyca.tasks.choice import task_for


def adapt(src: Sources, tgt: PathLike, out: PathLike, **options: Unpack[TrainingOptions]) -> dict[str, Any]:
    """Adapt a model, and return the summary that `--json` prints. `options` are the command's."""
    request, layouts = make_request(out, options, ADAPT_RECIPES), source_layouts(src, options)
    training = task_for(layouts, request.model).training(layouts, request.ignore)
    return run_model_recipe(ADAPT_RECIPES, request, training, target_images(tgt, options))
