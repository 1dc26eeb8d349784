"""`cyca train translator`: two generators from two unpaired folders."""

from typing import Any, Unpack

from cyca.api.options import Sources, TrainingOptions, make_request, source_layouts, target_images
from cyca.config.options import PathLike
from cyca.config.registry import TRANSLATOR_RECIPES
from cyca.errors import UsageError
from cyca.io.files import as_path
from cyca.models.checkpoints.spec import Hints
from cyca.stages.translator_run import run_translator_recipe


def train_translator(
    src: Sources, tgt: PathLike, out: PathLike, *, labeler: PathLike | None = None, **options: Unpack[TrainingOptions]
) -> dict[str, Any]:
    """Train both generators, and return the summary that `--json` prints. Its `faults` name any that went wrong."""
    if foreign := [name for name in ("ckpt", "key", *Hints.__annotations__) if name != "arch" and options.get(name)]:
        raise UsageError(f"{foreign[0]} is not an option of `train translator`. Drop it.")
    request, layouts = make_request(out, options, TRANSLATOR_RECIPES, folder=True), source_layouts(src, options)
    return run_translator_recipe(request, layouts, target_images(tgt, options), as_path(labeler) if labeler else None)
