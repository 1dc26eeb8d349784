"""Judging a generator: `eval` with one as its --ckpt."""

import logging
from collections import ChainMap, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cyca.config.options import Shard
from cyca.data.dataset import survey
from cyca.data.layout import Sample
from cyca.errors import CycaError
from cyca.inference.folders import Summary
from cyca.io.images import Image, read_image
from cyca.io.levels import AnyRange, ends, for_network, learnt_range, some_values, whole_range
from cyca.io.pixels import levels_of, to_signed
from cyca.runtime.distributed import Ranks
from cyca.runtime.progress import progress
from cyca.runtime.threads import in_threads
from cyca.translation.label_check import LabelCheck
from cyca.translation.opening import OpenedGenerator
from cyca.translation.scans import translated

log = logging.getLogger(__name__)
MOST_JUDGED = 500


def judge_generator(
    generator: OpenedGenerator,
    sources: Sequence[Sample],
    targets: Sequence[Sample],
    labeler: Path | None,
    weights: bool | Path,
    ranks: Ranks,
) -> dict[str, Any]:
    from cyca.translation.checks import structure_kept
    from cyca.translation.style_distance import Styles

    sources, targets = (samples[:: max(-(-len(samples) // MOST_JUDGED), 1)] for samples in (sources, targets))
    (size, levels), (target_size, target_levels) = survey(sources), survey(targets)
    intensities, failures, device = generator.intensities, Summary(None), ranks.device
    looks = {"style": Styles(min(*size, *target_size), weights, device)} | _inception(weights, device)
    translator = generator.translator(images=len(sources) + len(targets))
    check = None if labeler is None else LabelCheck(labeler, sources, device)
    levels = intensities.input_range or levels
    samples = [*targets, *sources]
    own = ranks.part_of(Shard(0, 1), [sample.relative for sample in samples]).of(range(len(samples)))

    def seen(when: str, x: Tensor) -> dict[str, Tensor]:
        return {f"{name} {when}": look(x) for name, look in looks.items()}

    def figures_of(image: Image) -> dict[str, Any]:
        given, made, result = _translation_of(image, translator, levels)
        before, after = _unit(given, levels), _unit(made, levels)
        kept = check(image, result) if check and result else None
        figures = {"structure_kept": structure_kept(2 * before - 1, 2 * after - 1).item()}
        return seen("before", before) | seen("after", after) | figures | ({} if kept is None else {"labels_kept": kept})

    def target_of(image: Image) -> dict[str, Tensor]:
        own = intensities.output_range or target_levels
        return seen("target", _unit(for_network(image, own) if image.is_measured else image.pixels, own))

    judged: dict[int, dict[str, Any]] = {}
    with progress("Judging", len(own)) as advance:
        for index, image in zip(own, in_threads(_read, [samples[index] for index in own]), strict=True):
            advance(len(judged))
            if isinstance(image, CycaError):
                failures.fail(samples[index].path, image, lambda record: None)
            else:
                judged[index] = target_of(image) if index < len(targets) else figures_of(image)
    judged, failures = dict(ChainMap(*ranks.gather(judged))), failures.merged(ranks)
    return _scores(judged) | {"failed": len(failures.failed)} if ranks.is_main else {}


def _translation_of(image: Image, translator: Any, levels: Any) -> tuple[np.ndarray, np.ndarray, Image | None]:
    """What goes in and what comes out, both in the input's range. Also that as an image, if it has the same bands."""
    if image.is_measured:
        levels = levels or learnt_range([some_values(image)])
        (given, made), (low, span) = translated(translator, image, levels), ends(levels)
        return given, made, replace(image, pixels=made * span + low) if made.shape == image.pixels.shape else None
    given = for_network(image, levels)
    ranges = [whole_range(levels)] * 2 * (given.dtype == np.uint16)
    made = translator(torch.from_numpy(given)[None], translator.choose(translator.precisions_for(given)), *ranges)
    return given, made[0].cpu().numpy(), Image(made[0].cpu().numpy())


def _inception(weights: bool | Path, device: torch.device) -> dict[str, Any]:
    """Whoever brings --weights has no connection."""
    from cyca.translation.inception import NETWORK, Inception

    try:
        return {} if isinstance(weights, Path) else {"inception": Inception(device)}
    except CycaError:
        log.warning("There is no fid or kid, since timm/%s cannot be downloaded from Hugging Face.", NETWORK)
        return {}


def _read(sample: Sample) -> Image | CycaError:
    try:
        return read_image(sample.path)
    except CycaError as error:
        return error


def _scores(judged: dict[int, dict[str, Any]]) -> dict[str, Any]:
    from cyca.translation.inception import NETWORK, distances
    from cyca.translation.style_distance import kernel_distance

    found: dict[str, list[Any]] = defaultdict(list)
    for index in sorted(judged):
        for name, value in judged[index].items():
            found[name].append(value)
    if min(len(found["style before"]), len(found["style target"])) < 2:
        raise CycaError("--src and --tgt each need two or more readable images, since a style is that of a set.")
    styles, features = (
        [torch.cat(rows) for when in ("before", "after", "target") if (rows := found[f"{name} {when}"])]
        for name in ("style", "inception")
    )
    return {
        **(distances(*features) | {"fid_network": f"timm/{NETWORK}"} if features else {}),
        "style_before": kernel_distance(styles[0], styles[2]),
        "style_after": kernel_distance(styles[1], styles[2]),
        **{name: float(np.mean(found[name])) if found[name] else None for name in ("structure_kept", "labels_kept")},
        "images": len(styles[0]),
    }


def _unit(pixels: np.ndarray, levels: AnyRange | None) -> Tensor:
    x = torch.from_numpy(pixels)[None]
    return (to_signed(x, levels_of(x.dtype, levels)).permute(0, 3, 1, 2) + 1) / 2
