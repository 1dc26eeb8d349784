"""A model's accuracy on the target, without its labels: by agreement with labels that come from elsewhere.

Those labels have errors of their own. These are judged by how far other witnesses differ from them. Where witnesses
often differ, they also share more errors, so the estimate falls faster than their agreement does.
"""

import functools
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from cyca.selection.neighbours import mutual_neighbours

LINEAR, QUADRATIC, MOST_ERROR = 0.3, 2.0, 0.6  # from a rate of disagreement to a rate of errors
SELF_JUDGED = 2.5  # in place of LINEAR where the model gave the only opinion, whose errors the labels then share
OF_STRAYS = 0.2  # of the neighbours that have another label, as the least error
BEST_CASE, WORST_CASE = 0.1, 2.0  # of the likely errors, and of the mean disagreement
UNCHECKED = 0.4  # of the labels may be wrong unseen, where no witness is independent of the model
NEIGHBOURS, DEVIATIONS = 5, 2.0


class Estimate(NamedTuple):
    score: float
    low: float
    high: float

    def named(self, suffix: str = "", score: str = "accuracy") -> dict[str, float]:
        names = f"estimated_{score}", "estimate_low", "estimate_high"
        return {name + suffix: round(value, 4) for name, value in zip(names, self, strict=True)}

    def __str__(self) -> str:
        return f"{self.score:.0%} ({self.low:.0%} to {self.high:.0%})"


@dataclass(frozen=True)
class Reference:
    """The best labels that are to be had for some images."""

    probabilities: Tensor
    features: Tensor
    witnesses: list[Tensor]  # other labellings, which did not learn from this one
    is_independent: bool  # of the model that is judged, in some witness at least
    has_names: bool = field(default=True, kw_only=True)  # whether the classes' names had any say

    @property
    def labels(self) -> Tensor:
        return self.probabilities.argmax(1)

    def part(self, rows: Tensor) -> Reference:
        witnesses = [witness[rows] for witness in self.witnesses]
        parts = self.probabilities[rows], self.features[rows], witnesses
        return Reference(*parts, self.is_independent, has_names=self.has_names)

    @functools.cached_property
    def _least_error(self) -> float:
        labels, classes = self.labels, self.probabilities.shape[1]
        nearest = mutual_neighbours(self.features, max(min(NEIGHBOURS, len(labels) // (3 * classes)), 1))[0]
        return OF_STRAYS * _differing(labels[nearest], labels[:, None])

    def estimate(self, predictions: Tensor) -> Estimate:
        labels, slope = self.labels, LINEAR if self.is_independent or self.has_names else SELF_JUDGED
        rates = [_differing(witness, labels) for witness in self.witnesses]
        error = max(min(slope * min(rates) + QUADRATIC * min(rates) ** 2, MOST_ERROR), self._least_error)
        agreement = 1 - _differing(predictions, labels)

        def accuracy(error: float) -> float:  # the labels' errors lie mostly where the model differs from them anyway
            return agreement * (1 - min(error, 1) * agreement)

        likely = accuracy(error)
        chance = DEVIATIONS * math.sqrt((likely * (1 - likely) + 1 / len(labels)) / len(labels))
        low = (
            accuracy(max(WORST_CASE * sum(rates) / len(rates), error, 0 if self.is_independent else UNCHECKED)) - chance
        )
        high = accuracy(BEST_CASE * error) + (1 - agreement) * error + chance
        return Estimate(likely, max(low, 0.0), min(high, 1.0))


def _differing(one: Tensor, other: Tensor) -> float:
    return (one != other).float().mean().item()
