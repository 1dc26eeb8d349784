"""Choosing how far fine-tuning may move a model, on labelled images that it was not trained on.

Weights between the first and the fine-tuned ones usually beat both when the images are few (Wortsman et al., 2022).
"""

import torch
from torch import Tensor

from cyca.engine.loaders import Loader
from cyca.models.base import TaskModel

FRACTIONS = 0.0, 0.25, 0.5, 0.75, 1.0
WITHOUT_EVIDENCE = 0.5
LEAST_GAIN = 0.05  # in loss, where the score is no better: a few easy images are no evidence
LARGEST_LOSS = 3.0  # of one image, so that a few confident mistakes do not decide


def keep_best_blend(model: TaskModel, start: TaskModel, held_out: Loader) -> tuple[float, float | None]:
    """Leave `model` with the best blend. Returns the fraction of the change that is kept, and the start's score.

    Of the start and the blends that beat it, the one with the least loss is the best.
    """
    tuned = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    first = start.state_dict()

    def blend(fraction: float) -> None:
        model.load_state_dict({name: _between(first[name], tensor, fraction) for name, tensor in tuned.items()})

    trials = {}
    for fraction in FRACTIONS if len(held_out) else ():
        blend(fraction)
        trials[fraction] = _score_and_loss(model, held_out)
    better = [fraction for fraction, trial in trials.items() if not fraction or _beats(trial, trials[0.0])]
    blend(best := min(better, key=lambda fraction: trials[fraction][1], default=WITHOUT_EVIDENCE))
    return best, trials[0.0][0] if trials else None


def _beats(trial: tuple[float, float], start: tuple[float, float]) -> bool:
    return trial[0] > start[0] or (trial[0] == start[0] and trial[1] < start[1] - LEAST_GAIN)


def _between(first: Tensor, last: Tensor, fraction: float) -> Tensor:
    return torch.lerp(first, last, fraction) if fraction and first.is_floating_point() else last if fraction else first


def _score_and_loss(model: TaskModel, loader: Loader) -> tuple[float, float]:
    matrices, losses = [], []
    for _, logits, labels in loader.passes(model, torch.arange(len(loader))):
        matrices.append(loader.objective.confusion(logits, labels))
        losses.append(loader.objective.each_loss(logits, labels).nan_to_num(LARGEST_LOSS).clamp(max=LARGEST_LOSS))
    return loader.objective.score_of(sum(matrices[1:], matrices[0])), torch.cat(losses).mean().item()
