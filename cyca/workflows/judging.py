"""Judging a generator: `eval` with one as its --ckpt, and `translate --labeler`."""

from collections import ChainMap, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cyca.config.options import Shard
from cyca.data.dataset import survey
from cyca.data.layout import Item
from cyca.errors import CycaError
from cyca.inference.folders import Summary
from cyca.inference.predictors import OnnxPredictor, Predictor, predictor_for
from cyca.io.images import check_levels, read_picture
from cyca.io.pixels import FULL_RANGE, Range, from_signed, to_signed
from cyca.models.checkpoints.format import GeneratorCheckpoint
from cyca.runtime.distributed import Ranks
from cyca.runtime.progress import progress
from cyca.runtime.threads import in_threads
from cyca.translation.runtime.translator import Translator
from cyca.workflows.loading import load_labeler

MOST_JUDGED = 500


class LabelCheck:
    """The share of a frozen model's answers, for an image or for its pixels, that translation leaves alone."""

    def __init__(self, path: Path, items: Sequence[Item], device: torch.device) -> None:
        self.predictor: Predictor = (
            OnnxPredictor(path)
            if path.suffix.lower() == ".onnx"
            else predictor_for(load_labeler(path, items), device, "auto")
        )

    def __call__(self, before: np.ndarray, after: np.ndarray) -> float:
        results = [self.predictor.run(torch.from_numpy(self.predictor.prepare(one))[None]) for one in (before, after)]
        old, new = (one if one.ndim == 3 else one.argmax(1) for one in results)
        return round((old == new).float().mean().item(), 6)


def relevelled(pixels: np.ndarray, levels: Range | None, wanted: Range | None) -> np.ndarray:
    """A generator's 16-bit output in its input's range, which is the one that the labeler knows."""
    if pixels.dtype != np.uint16 or levels is None or wanted is None:
        return pixels
    return from_signed(to_signed(torch.from_numpy(pixels), levels), wanted, torch.uint16).numpy()


def judge_generator(
    checkpoint: GeneratorCheckpoint,
    sources: Sequence[Item],
    targets: Sequence[Item],
    labeler: Path | None,
    weights: bool | Path,
    ranks: Ranks,
    precision: str,
) -> dict[str, Any]:
    from cyca.translation.checks import structure_kept
    from cyca.translation.style_distance import Styles

    sources, targets = (items[:: max(-(-len(items) // MOST_JUDGED), 1)] for items in (sources, targets))
    (size, levels), (target_size, target_levels) = survey(sources), survey(targets)
    intensities, failures, device = checkpoint.card.preprocessing, Summary(None), ranks.device
    styles, translator = (
        Styles(min(*size, *target_size), weights, device),
        Translator(checkpoint.network, device, precision),
    )
    check = None if labeler is None else LabelCheck(labeler, sources, device)
    levels = intensities.input_range or levels
    items = [*targets, *sources]
    own = ranks.part_of(Shard(0, 1), [item.relative for item in items]).of(range(len(items)))

    def figures_of(pixels: np.ndarray) -> dict[str, Any]:
        if deep := pixels.dtype == np.uint16:
            check_levels(pixels, levels)
        chosen = translator.choose(translator.precisions_for(pixels))
        made = translator(torch.from_numpy(pixels)[None], chosen, *[levels, levels] * deep)[0].cpu().numpy()
        before, after = _unit(pixels, levels), _unit(made, levels)
        kept = {} if check is None else {"labels_kept": check(pixels, made)}
        structure = structure_kept(2 * before - 1, 2 * after - 1).item()
        return kept | {"before": styles(before), "after": styles(after), "structure_kept": structure}

    judged: dict[int, dict[str, Any]] = {}
    with progress("Judging", len(own)) as advance:
        for index, pixels in zip(own, in_threads(_read, [items[index] for index in own]), strict=True):
            advance(len(judged))
            if isinstance(pixels, CycaError):
                failures.fail(items[index].path, pixels, lambda record: None)
            elif index < len(targets):
                judged[index] = {"target": styles(_unit(pixels, intensities.output_range or target_levels))}
            else:
                judged[index] = figures_of(pixels)
    judged, failures = dict(ChainMap(*ranks.gather(judged))), failures.merged(ranks)
    return _scores(judged) | {"failed": len(failures.failed)} if ranks.is_main else {}


def _read(item: Item) -> np.ndarray | CycaError:
    try:
        return read_picture(item.path).pixels
    except CycaError as error:
        return error


def _scores(judged: dict[int, dict[str, Any]]) -> dict[str, Any]:
    from cyca.translation.style_distance import kernel_distance

    found: dict[str, list[Any]] = defaultdict(list)
    for index in sorted(judged):
        for name, value in judged[index].items():
            found[name].append(value)
    if min(len(found["before"]), len(found["target"])) < 2:
        raise CycaError("--src and --tgt each need two or more readable images, since a style is that of a set.")
    return {
        **{
            f"style_{when}": kernel_distance(torch.cat(found[when]), torch.cat(found["target"]))
            for when in ("before", "after")
        },
        **{name: float(np.mean(found[name])) if found[name] else None for name in ("structure_kept", "labels_kept")},
        "images": len(found["before"]),
    }


def _unit(pixels: np.ndarray, levels: Range | None) -> Tensor:
    x = torch.from_numpy(pixels)[None]
    return (to_signed(x, (x.dtype == torch.uint16 and levels) or FULL_RANGE[x.dtype]).permute(0, 3, 1, 2) + 1) / 2
