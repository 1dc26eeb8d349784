"""`cyca eval`: scores from one confusion matrix."""

from collections.abc import Sequence
from typing import Any, Unpack

from cyca.config.options import PathLike, Precision, Windows, parse_shard, refuse_unused
from cyca.data.labels import labelled_samples
from cyca.data.selection import FilesFrom, select
from cyca.data.unlabelled import by_content
from cyca.errors import UsageError
from cyca.inference.black_boxes import kind_of_model
from cyca.io.files import as_path
from cyca.models.checkpoints.format import kind_of
from cyca.models.checkpoints.spec import Hints, ModelSpec
from cyca.runtime.distributed import Ranks
from cyca.tasks import classification
from cyca.tasks.serving import serving_of
from cyca.teachers.estimating import estimate_accuracy, estimate_overlap
from cyca.translation.evaluation import judge_generator
from cyca.translation.opening import open_generator


def evaluate(
    ckpt: PathLike,
    src: PathLike | None = None,
    tgt: PathLike | None = None,
    *,
    labeler: PathLike | None = None,
    weights: PathLike | None = None,
    ignore: Sequence[str | int] = (),
    windows: Windows = "auto",
    masks: PathLike | None = None,
    files_from: FilesFrom | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    shard: str | None = None,
    precision: Precision = "auto",
    range: str | None = None,
    key: str | None = None,
    values: str | None = None,
    device: str = "auto",
    **hints: Unpack[Hints],
) -> dict[str, Any]:
    """Score a model or judge a generator, and return what `--json` prints. `failed` counts unreadable images.

    With `tgt`, a model's score on those images is estimated without their labels, and `src` is optional.
    """
    part, model, ignored = parse_shard(shard), ModelSpec(ckpt, key, range, **hints), list(map(str, ignore))
    ranks = Ranks.join(model.device_for(device))
    kind = "generator" if values else kind_of(model.path, model.arch)
    if (labeler or weights) and kind != "generator":
        raise UsageError(f"--labeler and --weights are for judging a generator, and {model.path} is none. Drop them.")
    if tgt is not None and kind != "generator":
        ranks.refuse_sharing("An estimate")
        refuse_unused("an estimate", shard=shard, windows=windows, ignore=ignored, masks=masks, precision=precision)
        target = by_content([select(as_path(tgt), files_from, include, exclude, option="--tgt")], "--tgt").samples
        if kind_of_model(model) != classification.TASK.name:
            refuse_unused("a segmenter's estimate", src=src)
            return estimate_overlap(model, target, ranks.device)
        source = labelled_samples(select(as_path(src), exclude=exclude, splits=("train",))) if src else []
        return estimate_accuracy(model, source, target, ranks.device)
    if src is None:
        raise UsageError("Name the images with --src. For an estimate, --tgt does without labels.")
    layout = select(as_path(src), files_from, include, exclude, masks=masks, splits=("val", "test"))
    if kind != "generator":
        return serving_of(model, ranks.device, precision, windows).evaluate(layout, ignored, part, ranks)
    refuse_unused("a generator", windows=windows, ignore=ignored, **model.hints)
    if tgt is None:
        raise UsageError(f"{model.path} is a generator. Name images in the wanted style with --tgt.")
    return judge_generator(
        open_generator(model, ranks.device, precision, values=values),
        part.of(layout.samples),
        select(as_path(tgt), exclude=exclude, option="--tgt").samples,
        None if labeler is None else as_path(labeler),
        True if weights is None else as_path(weights),
        ranks,
    )
