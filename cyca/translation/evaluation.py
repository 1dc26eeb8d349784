"""Judging a generator: `eval` with one as its --ckpt, and `translate --labeler`."""

import logging
from collections import ChainMap, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cyca.config.options import Shard
from cyca.data.dataset import survey
from cyca.data.layout import Layout, Sample
from cyca.errors import CycaError, is_out_of_memory
from cyca.inference.folders import OnRecord, Record, Summary
from cyca.io.images import check_levels, read_image
from cyca.io.pixels import FULL_RANGE, Range, from_signed, to_signed
from cyca.io.videos import is_video
from cyca.models.checkpoints.format import Intensities
from cyca.runtime.distributed import Ranks
from cyca.runtime.progress import progress
from cyca.runtime.threads import in_threads
from cyca.tasks.serving import labeler_at
from cyca.translation.opening import OpenedGenerator

log = logging.getLogger(__name__)
MOST_JUDGED = 500


class LabelCheck:
    """The fraction of a frozen model's predictions, for an image or for its pixels, that translation leaves alone."""

    def __init__(self, path: Path, samples: Sequence[Sample], device: torch.device) -> None:
        self.serving = labeler_at(path, device)
        self.predictor = self.serving.predictor(samples)

    def __call__(self, before: np.ndarray, after: np.ndarray) -> float:
        results = [self.predictor.run(torch.from_numpy(self.predictor.prepare(one))[None]) for one in (before, after)]
        old, new = map(self.serving.classes_in, results)
        return round((old == new).float().mean().item(), 6)


def with_labels_kept(
    on_record: OnRecord, labeler: Path, layout: Layout, ranges: Intensities, device: torch.device
) -> OnRecord:
    """Judged on the files themselves, so that outputs of an earlier run get their figure too."""
    check = LabelCheck(labeler, layout.samples, device)

    def extended(record: Record) -> None:
        if "out" in record and not is_video(str(record["out"])):
            try:
                before, after = (read_image(str(record[name])).pixels for name in ("src", "out"))
                record["labels_kept"] = check(before, relevelled(after, ranges.output_range, ranges.input_range))
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                log.warning("%s: out of memory in --labeler, so it is not judged.", record["src"])
                record["labels_kept"] = None
        on_record(record)

    return extended


def relevelled(pixels: np.ndarray, levels: Range | None, wanted: Range | None) -> np.ndarray:
    """A generator's 16-bit output in its input's range, which is the one that the labeler knows."""
    if pixels.dtype != np.uint16 or levels is None or wanted is None:
        return pixels
    return from_signed(to_signed(torch.from_numpy(pixels), levels), wanted, torch.uint16).numpy()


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

    def figures_of(pixels: np.ndarray) -> dict[str, Any]:
        if deep := pixels.dtype == np.uint16:
            check_levels(pixels, levels)
        chosen = translator.choose(translator.precisions_for(pixels))
        made = translator(torch.from_numpy(pixels)[None], chosen, *[levels, levels] * deep)[0].cpu().numpy()
        before, after = _unit(pixels, levels), _unit(made, levels)
        kept = {} if check is None else {"labels_kept": check(pixels, made)}
        structure = structure_kept(2 * before - 1, 2 * after - 1).item()
        return kept | seen("before", before) | seen("after", after) | {"structure_kept": structure}

    judged: dict[int, dict[str, Any]] = {}
    with progress("Judging", len(own)) as advance:
        for index, pixels in zip(own, in_threads(_read, [samples[index] for index in own]), strict=True):
            advance(len(judged))
            if isinstance(pixels, CycaError):
                failures.fail(samples[index].path, pixels, lambda record: None)
            elif index < len(targets):
                judged[index] = seen("target", _unit(pixels, intensities.output_range or target_levels))
            else:
                judged[index] = figures_of(pixels)
    judged, failures = dict(ChainMap(*ranks.gather(judged))), failures.merged(ranks)
    return _scores(judged) | {"failed": len(failures.failed)} if ranks.is_main else {}


def _inception(weights: bool | Path, device: torch.device) -> dict[str, Any]:
    """Whoever brings --weights has no connection."""
    from cyca.translation.inception import NETWORK, Inception

    try:
        return {} if isinstance(weights, Path) else {"inception": Inception(device)}
    except CycaError:
        log.warning("There is no fid or kid, since timm/%s cannot be downloaded from Hugging Face.", NETWORK)
        return {}


def _read(sample: Sample) -> np.ndarray | CycaError:
    try:
        return read_image(sample.path).pixels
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


def _unit(pixels: np.ndarray, levels: Range | None) -> Tensor:
    x = torch.from_numpy(pixels)[None]
    return (to_signed(x, (x.dtype == torch.uint16 and levels) or FULL_RANGE[x.dtype]).permute(0, 3, 1, 2) + 1) / 2
