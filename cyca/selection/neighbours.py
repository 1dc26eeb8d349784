"""Which images look alike to a network, and what that says about their classes."""

import torch
from torch import Tensor
from torch.nn import functional as F


def mutual_neighbours(features: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """[N, count] each: the nearest images by cosine, and whether they return the compliment.

    One-way neighbours would let large classes outvote rare ones.
    """
    unit = F.normalize(features - features.mean(0), dim=1)
    similarity = (unit @ unit.T).fill_diagonal_(-2)
    nearest = similarity.topk(min(count, len(unit) - 1), dim=1).indices
    return nearest, (nearest[nearest] == torch.arange(len(unit), device=unit.device)[:, None, None]).any(2)


def smoothed(probabilities: Tensor, nearest: Tensor, mutual: Tensor, rounds: int) -> Tensor:
    """Each image's probabilities, averaged with its neighbours' again and again."""
    weights = mutual[..., None].to(probabilities.dtype)
    for _ in range(rounds):
        probabilities = (probabilities + (probabilities[nearest] * weights).sum(1)) / (1 + weights.sum(1))
    return probabilities


def cohesion(labels: Tensor, nearest: Tensor, mutual: Tensor, classes: int) -> Tensor:
    """For each class, how many of its members' neighbours are members too. The best class has 1."""
    agreeing = ((labels[nearest] == labels[:, None]) & mutual).sum(1)
    fractions = (
        labels.bincount(agreeing.float(), classes) / (labels.bincount(mutual.sum(1).float(), classes) + 1) + 1e-3
    )
    return (fractions / fractions.max()).float()
