"""`cyca predict`: a task model on a stream of images."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack, get_args

from cyca.config.options import STANDARD_STREAM, MaskValues, PathLike, Precision, Windows, parse_shard
from cyca.data.layout import Layout, Sample
from cyca.data.selection import FilesFrom, select
from cyca.errors import UsageError
from cyca.inference.folders import Batching, OnRecord, Record, Summary, check_output_folder
from cyca.io.files import as_path
from cyca.models.checkpoints.spec import Hints, ModelSpec
from cyca.runtime.distributed import Ranks
from cyca.tasks.serving import serving_of


def predict(
    ckpt: PathLike,
    src: PathLike | None = None,
    out: PathLike | None = None,
    *,
    overlay: bool = False,
    mask_values: MaskValues = "index",
    windows: Windows = "auto",
    masks: PathLike | None = None,
    files_from: FilesFrom | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    shard: str | None = None,
    precision: Precision = "auto",
    range: str | None = None,
    key: str | None = None,
    device: str = "auto",
    overwrite: bool = False,
    on_record: OnRecord | None = None,
    **hints: Unpack[Hints],
) -> Summary:
    """Classify images, or write their masks under `out`.

    Each record goes to `on_record`, or without one to the summary's `records`.
    """
    start, part, model = time.monotonic(), parse_shard(shard), ModelSpec(ckpt, key, range, **hints)
    ranks = Ranks.join(model.device_for(device))
    source, target = (None if path is None else as_path(path) for path in (src, out))
    if mask_values not in get_args(MaskValues):
        raise UsageError(f"--mask-values: there is no {mask_values!r}. Choose index or source.")
    serving = replace(serving_of(model, ranks.device, precision, windows), mask_values=mask_values)
    serving.check_destination(target, overlay, piped=STANDARD_STREAM in (src, out))
    if target is not None:
        check_output_folder(target, source)
    if src == STANDARD_STREAM:
        ranks.refuse_sharing("An image in a pipe")
        layout = Layout("images", Path(), [Sample(STANDARD_STREAM, STANDARD_STREAM)])
    else:
        layout = select(source, files_from, include, exclude, without=target, masks=masks, whole=True)
    records: list[Record] = []
    summary = serving.predict(layout, target, overlay, Batching(part, ranks, overwrite, on_record or records.append))
    summary.records, summary.seconds = records, time.monotonic() - start
    return summary
