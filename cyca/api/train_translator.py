"""`cyca train translator`: generators from two unpaired folders, or a fast copy of a slow one."""

from typing import Any, Unpack

from cyca.api.options import Sources, TrainingOptions, make_request, source_layouts, target_images
from cyca.config.options import BatchNormStatistics, PathLike, refuse_unused
from cyca.config.registry import TRANSLATOR_RECIPES
from cyca.data.unlabelled import by_content
from cyca.errors import UsageError
from cyca.io.files import as_path, named_files
from cyca.models.checkpoints.spec import Hints, ModelSpec
from cyca.models.detectors import detector_at
from cyca.recipes.default import COPY
from cyca.stages.copy_teacher import run_copy_recipe
from cyca.stages.translator_run import run_translator_recipe
from cyca.translation.label_check import with_detections
from cyca.translation.opening import open_generator


def train_translator(
    src: Sources,
    tgt: PathLike | None = None,
    out: PathLike | None = None,
    *,
    labeler: PathLike | None = None,
    teacher: PathLike | None = None,
    values: str | None = None,
    batch_norm: BatchNormStatistics | None = None,
    **options: Unpack[TrainingOptions],
) -> dict[str, Any]:
    """Train the generators, and return the summary that `--json` prints. Its `faults` name any that went wrong."""
    if out is None:
        raise TypeError("train_translator() needs out")
    if foreign := [
        name for name in ("ckpt", *Hints.__annotations__) if name not in ("arch", "trust") and options.get(name)
    ]:
        raise UsageError(f"{foreign[0]} is not an option of `train translator`. Drop it.")
    if (tgt is None) == (teacher is None):
        raise UsageError("Name either images in the wanted style with --tgt, or a generator to copy with --teacher.")
    request, layouts = make_request(out, options, TRANSLATOR_RECIPES, folder=True), source_layouts(src, options)
    key, trust = options.get("key"), options.get("trust")
    if tgt is not None:
        refuse_unused("a run without --teacher", key=key, trust=trust, values=values, batch_norm=batch_norm)
        target = target_images(tgt, options)
        model = as_path(labeler) if labeler else None
        if model and (detector := detector_at(model, request.ranks.device)):
            layouts, model = [with_detections(layout, detector) for layout in layouts], None
        return run_translator_recipe(request, layouts, target, model)
    refuse_unused("a copy", labeler=labeler)
    spec = ModelSpec(named_files(teacher=teacher)["teacher"], key, options.get("range"), trust=trust)
    generator = open_generator(spec, request.ranks.device, batch_norm=batch_norm, values=values)
    return run_copy_recipe(request, by_content(layouts, "--src"), spec, generator, COPY)
