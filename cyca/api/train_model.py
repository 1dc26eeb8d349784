"""`cyca train model`: a task model from labelled images."""

from typing import Any, Unpack

from cyca.api.options import Sources, TrainingOptions, make_request, source_layouts
from cyca.config.options import PathLike
from cyca.config.registry import MODEL_RECIPES
from cyca.stages.model_run import run_model_recipe
from cyca.tasks.choice import task_for


def train_model(src: Sources, out: PathLike, **options: Unpack[TrainingOptions]) -> dict[str, Any]:
    """Train a model, and return the summary that `--json` prints. `options` are the command's."""
    request, layouts = make_request(out, options, MODEL_RECIPES), source_layouts(src, options)
    return run_model_recipe(MODEL_RECIPES, request, task_for(layouts, request.model).training(layouts, request.ignore))
