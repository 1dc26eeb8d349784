"""Judging a generator: `eval` with one as its --ckpt, and `translate --labeler`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cyca.checkpoints.format import GeneratorCheckpoint, kind_of
from cyca.data.images import check_levels, read_picture
from cyca.data.layout import Item
from cyca.data.sets import in_threads, survey
from cyca.errors import CycaError, UsageError
from cyca.inference.predictors import OnnxPredictor, predictor_for
from cyca.inference.restyler import Restyler
from cyca.nets.pixels import FULL_RANGE, Range, from_signed, to_signed
from cyca.progress import progress
from cyca.workflows.folders import Summary
from cyca.workflows.loading import load_model, load_segmenter

MOST_JUDGED = 500


class LabelCheck:
    """The share of a frozen model's answers, for an image or for its pixels, that translation leaves alone."""

    def __init__(self, path: Path, items: Sequence[Item], device: torch.device) -> None:
        if (kind := kind_of(path)) == "generator":
            raise UsageError(f"--labeler: {path} is a generator. Name a classifier or a segmenter.")
        if path.suffix.lower() == ".onnx":
            self.predictor: Any = OnnxPredictor(path)
        else:
            checkpoint = load_segmenter(path, items) if kind == "segmenter" else load_model(path, None)
            self.predictor = predictor_for(checkpoint, device, "auto")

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
    device: torch.device,
    precision: str,
) -> dict[str, Any]:
    from cyca.inference.style_distance import Styles, kernel_distance
    from cyca.methods.translation_checks import structure_kept

    sources, targets = (items[:: -(-len(items) // MOST_JUDGED)] for items in (sources, targets))
    (size, levels), (target_size, target_levels) = survey(sources), survey(targets)
    intensities, failures = checkpoint.card.preprocessing, Summary(None)
    styles, restyler = (
        Styles(min(*size, *target_size), weights, device),
        Restyler(checkpoint.network, device, precision),
    )
    check = None if labeler is None else LabelCheck(labeler, sources, device)
    levels = intensities.input_range or levels
    found: dict[str, list[Any]] = {name: [] for name in ("target", "before", "after", "structure_kept", "labels_kept")}

    def read(item: Item) -> np.ndarray | CycaError:
        try:
            return read_picture(item.path).pixels
        except CycaError as error:
            return error

    items = [*targets, *sources]
    with progress("Judging", len(items)) as advance:
        for index, pixels in enumerate(in_threads(read, items)):
            advance(index)
            if isinstance(pixels, CycaError):
                failures.fail(items[index].path, pixels, lambda record: None)
            elif index < len(targets):
                found["target"].append(styles(_unit(pixels, intensities.output_range or target_levels)))
            else:
                deep = pixels.dtype == np.uint16
                if deep:
                    check_levels(pixels, levels)
                chosen = restyler.choose(restyler.precisions_for(pixels))
                made = restyler(torch.from_numpy(pixels)[None], chosen, *[levels, levels] * deep)[0].cpu().numpy()
                before, after = _unit(pixels, levels), _unit(made, levels)
                found["before"].append(styles(before))
                found["after"].append(styles(after))
                found["structure_kept"].append(structure_kept(2 * before - 1, 2 * after - 1).item())
                found["labels_kept"] += [] if check is None else [check(pixels, made)]
    if min(len(found["before"]), len(found["target"])) < 2:
        raise CycaError("--src and --tgt each need two or more readable images, since a style is that of a set.")
    return {
        **{
            f"style_{when}": kernel_distance(torch.cat(found[when]), torch.cat(found["target"]))
            for when in ("before", "after")
        },
        **{name: float(np.mean(found[name])) if found[name] else None for name in ("structure_kept", "labels_kept")},
        "images": len(found["before"]),
        "failed": len(failures.failed),
    }


def _unit(pixels: np.ndarray, levels: Range | None) -> Tensor:
    x = torch.from_numpy(pixels)[None]
    return (to_signed(x, (x.dtype == torch.uint16 and levels) or FULL_RANGE[x.dtype]).permute(0, 3, 1, 2) + 1) / 2
