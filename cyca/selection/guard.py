"""Choosing between a model and its adapted form without target labels.

The burden of proof is on the adapted model: each witness must side with it where the two disagree. The weights here
were chosen on a bank of improved and harmed models, which benchmarks/guard.py builds.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from torch import Tensor

from cyca.engine.loaders import Loader
from cyca.models.base import TaskModel
from cyca.models.checkpoints.format import ModelCard
from cyca.reports.page import Section
from cyca.selection.evidence import Decision, Evidence, observe

MOST_KNOWN = 1000  # images of the source
COLLAPSE = {True: 0.6, False: 0.9}  # of the way to chance on the source, by whether the model still trains on it
ONE_CLASS, SEVERAL_CLASSES = 0.95, 0.8  # the largest class's part of the target
_WITNESSES = {
    "lead_by_neighbours": "look-alike target images",
    "lead_by_source": "{}'s labels, carried over to the target",
}
type Subset = tuple[Loader, Tensor]  # a loader, and positions in it


class Referee(ABC):
    """A task's way to settle where two models disagree."""

    def labels(self, model: TaskModel, evidence: Evidence, source: Subset, target: Subset) -> list[Tensor]:
        """Labels for the target that come from a model's backbone, if the evidence alone gives none."""
        return []

    def leads(self, old: Evidence, new: Evidence, labels: list[Tensor]) -> dict[str, tuple[float, float]]:
        """How far the new model is ahead by each witness, and the least that counts."""
        return {}

    def passes(self, model: TaskModel) -> int:
        """Through a model, for each image that it is judged on."""
        return 1

    def is_harmed(self, old: Evidence, new: Evidence) -> bool:
        """Whether a model that went on training on the source lost more there than adapting explains."""
        return False

    @abstractmethod
    def sections(self, decision: Decision, target: Loader, card: ModelCard, chosen: str) -> list[Section]:
        """For the report."""


def judge(
    referee: Referee,
    before: TaskModel,
    afters: Mapping[str, TaskModel],
    source: Loader,
    target: Loader,
    most: int,
    tied: bool,
    known: str = "the source",
) -> dict[str, Decision]:
    """Each candidate against the model that it began as. `tied` ones went on training on the source as it is.

    `known` is what the reasons call the `source`.
    """
    subsets = (source, source.sample(min(most, MOST_KNOWN))), (target, target.sample(most))
    old, decisions = observe(before, *subsets[0], *subsets[1]), {}
    first = referee.labels(before, old, *subsets)
    for name, after in afters.items():
        sides = {"before": old, "after": (new := observe(after, *subsets[0], *subsets[1]))}
        # A trained backbone leans towards its own model's predictions, so each gets a say.
        labels = first + ([] if after.frozen_macs else referee.labels(after, new, *subsets))
        improved, reason, figures = decide(referee, old, new, labels, tied, known)
        scores = {f"source_{source.objective.score}_{when}": side.source_score for when, side in sides.items()}
        figures = {name: round(value, 4) for name, value in (scores | figures).items()}
        decisions[name] = Decision(improved, reason, figures, sides, subsets[1][1])
    return decisions


def decide(
    referee: Referee, old: Evidence, new: Evidence, labels: list[Tensor], tied: bool, known: str = "the source"
) -> tuple[bool, str, dict[str, float]]:
    """Whether to hand back the new model, why, and the figures."""
    changed, found = new.changed_from(old), referee.leads(old, new, labels)
    leads, objection = {name: lead for name, (lead, _) in found.items()}, _damage(referee, old, new, tied, known)
    if objection is None and (against := [name for name, (lead, least) in found.items() if lead <= least]):
        lead = leads[weakest := min(against, key=leads.__getitem__)]
        standing = f"only {100 * lead:.1f} points ahead" if lead > 0 else f"{abs(100 * lead):.1f} points behind"
        objection = (
            f"There is no evidence that adapting helped. It changed {changed:.1%} of the predictions, and judged by "
            f"{_WITNESSES[weakest].format(known)}, it is {standing}."
        )
    ahead = [
        f"{100 * lead:.1f} points ahead by {_WITNESSES[name].format(known)}" for name, lead in leads.items() if lead > 0
    ]
    approval = f"Adapting changed {changed:.1%} of the predictions. The adapted model is {', and '.join(ahead)}."
    return objection is None, objection or approval, {"answers_changed": changed, **leads}


def _damage(referee: Referee, old: Evidence, new: Evidence, tied: bool, known: str) -> str | None:
    """What rules a model out, whatever the witnesses say."""
    lost, fell = old.source_score - new.source_score, f"from {old.source_score:.1%} to {new.source_score:.1%}"
    if lost > COLLAPSE[tied] * max(old.source_score - 1 / len(old.frequencies), 0.1):
        return f"Adaptation collapsed: the score on {known} fell {fell}."
    if max(new.frequencies) > ONE_CLASS and max(old.frequencies) < SEVERAL_CLASSES:
        return f"Adaptation collapsed: {max(new.frequencies):.0%} of the target went to one class."
    if new.changed_from(old) == 0:
        return "Adapting changed no prediction on the target."
    if tied and referee.is_harmed(old, new):
        return f"Adapting looks harmful: the score on {known} fell {fell}."
    return None
