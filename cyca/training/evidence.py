"""What is known of a model on the target without its labels. The guard gathers it, and the report shows it."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Side:
    """One model on samples of both domains."""

    source_score: float
    source_features: Tensor
    target_features: Tensor
    probabilities: Tensor  # on the target: of images, or of points in them
    masks: Tensor | None = None  # a segmenter's, of the whole sample

    @property
    def labels(self) -> Tensor:
        return self.probabilities.argmax(1)

    @property
    def shares(self) -> list[float]:
        counts = self.labels.flatten().bincount(minlength=self.probabilities.shape[1])
        return [round(share, 4) for share in (counts / counts.sum()).tolist()]


@dataclass(frozen=True)
class Verdict:
    improved: bool
    reason: str
    figures: dict[str, float]
    sides: dict[str, Side]  # before and after
    positions: Tensor  # of the sample, in the target's feed
