"""Choosing between a model and its adapted form without target labels.

The burden of proof is on the adapted model: each referee must side with it where the two disagree. The weights here
were chosen on a bank of improved and harmed models, which benchmarks/guard.py builds.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from cyca.engine.loaders import Loader
from cyca.models.base import TaskModel
from cyca.selection import referees
from cyca.selection.evidence import Decision, Evidence, describe_points, observe
from cyca.tasks.base import confusion_matrix
from cyca.tasks.segmentation import Segmentation

MOST_JUDGED = {"classifier": 3000, "segmenter": 60}  # images of the target
MOST_KNOWN = 1000  # and of the source
JOINT_SAY = 0.25  # of both models' features, against the old ones' alone, on which images look alike
NARROWING_COST = 0.25  # of the entropy that the class frequencies lose, since self-training feeds the largest class
COLLAPSE = {True: 0.6, False: 0.9}  # of the way to chance on the source, by whether the model still trains on it
ONE_CLASS, SEVERAL_CLASSES = 0.95, 0.8  # the largest class's part of the target
SOURCE_LOSS, SOURCE_LOSS_PER_CHANGE = 0.04, 0.1  # a segmenter's, beyond which classes are spilling over
LEAD_PER_CHANGE = 0.15  # a segmenter's least, since the referee errs in step with the pixels that changed
NEIGHBOURS_TIE = 0.005  # look-alikes are found in the old model's features and lean to it, so a tie is no veto
_REFEREES = {
    "lead_by_neighbours": "look-alike target images",
    "lead_by_source": "the source's labels, carried over to the target",
}


def judge(
    before: TaskModel, afters: Mapping[str, TaskModel], source: Loader, target: Loader, most: int, tied: bool
) -> dict[str, Decision]:
    """Each candidate against the model that it began as. `tied` ones went on training on the source as it is."""
    known, positions = source.sample(min(most, MOST_KNOWN)), target.sample(most)
    old, decisions = observe(before, source, known, target, positions), {}
    first = pixel_labels(before, old, (source, known), (target, positions))
    for name, after in afters.items():
        new = observe(after, source, known, target, positions)
        # A trained backbone leans towards its own model's predictions, so each gets a say.
        labels = first + ([] if after.frozen_macs else pixel_labels(after, new, (source, known), (target, positions)))
        improved, reason, figures = decide(old, new, labels, tied)
        scores = {
            f"source_{source.task.score}_{when}": one.source_score for when, one in (("before", old), ("after", new))
        }
        figures = {name: round(value, 4) for name, value in (scores | figures).items()}
        decisions[name] = Decision(improved, reason, figures, {"before": old, "after": new}, positions)
    return decisions


def pixel_labels(model: TaskModel, side: Evidence, *samples: tuple[Loader, Tensor]) -> list[Tensor]:
    """The referees' labels for a segmenter's points, from its backbone. `samples` are the source's and the target's."""
    if side.masks is None:
        return []
    source, target = (describe_points(model, *sample) for sample in samples)
    return referees.pixel_labels(source, side.source_labels, target, len(side.shares))


def decide(old: Evidence, new: Evidence, pixel_labels: list[Tensor], tied: bool) -> tuple[bool, str, dict[str, float]]:
    """Whether to hand back the new model, why, and the figures. Only a segmenter has `pixel_labels`."""
    changed = (old.labels != new.labels).float().mean().item()
    leads = _pixel_leads(old, new, pixel_labels) if pixel_labels else _image_leads(old, new)
    objection = _damage(old, new, changed, tied, bool(pixel_labels))
    least = {"lead_by_neighbours": -NEIGHBOURS_TIE, "lead_by_source": LEAD_PER_CHANGE * changed * bool(pixel_labels)}
    if objection is None and (against := [name for name, lead in leads.items() if lead <= least[name]]):
        lead = leads[weakest := min(against, key=leads.__getitem__)]
        standing = f"only {100 * lead:.1f} points ahead" if lead > 0 else f"{abs(100 * lead):.1f} points behind"
        objection = (
            f"There is no evidence that adapting helped. It changed {changed:.1%} of the predictions, and judged by "
            f"{_REFEREES[weakest]}, it is {standing}."
        )
    ahead = [(name, lead) for name, lead in leads.items() if lead > 0]
    support = ", and ".join(f"{100 * lead:.1f} points ahead by {_REFEREES[name]}" for name, lead in ahead)
    approval = f"Adapting changed {changed:.1%} of the predictions. The adapted model is {support}."
    return objection is None, objection or approval, {"answers_changed": changed, **leads}


def _image_leads(old: Evidence, new: Evidence) -> dict[str, float]:
    """A model's features all but spell out its own predictions, so the new ones never judge alone."""
    classes, agreed, by_neighbours, by_source = len(old.shares), old.labels == new.labels, [], []
    for sides in [old], [old, new]:
        sources, targets = [side.source_features for side in sides], [side.target_features for side in sides]
        votes = referees.propagated(targets, old.labels, agreed, classes)
        by_neighbours.append(
            (votes.gather(1, new.labels[:, None]) - votes.gather(1, old.labels[:, None])).mean().item()
        )
        labels = referees.image_labels(sources, old.source_labels, targets, classes)
        by_source.append(((new.labels == labels).float() - (old.labels == labels).float()).mean().item())
    entropies = [torch.special.entr(torch.tensor(side.shares)).sum().item() / math.log(classes) for side in (old, new)]
    return {
        "lead_by_neighbours": (1 - JOINT_SAY) * by_neighbours[0] + JOINT_SAY * by_neighbours[1],
        "lead_by_source": sum(by_source) / 2 - NARROWING_COST * max(entropies[0] - entropies[1], 0),
    }


def _pixel_leads(old: Evidence, new: Evidence, pixel_labels: list[Tensor]) -> dict[str, float]:
    def miou(truth: Tensor, side: Evidence) -> float:
        confusion = confusion_matrix(truth, side.labels, len(side.shares))
        return Segmentation().scores(confusion, list(map(str, range(len(confusion)))))["miou"]

    return {"lead_by_source": sum(miou(truth, new) - miou(truth, old) for truth in pixel_labels) / len(pixel_labels)}


def _damage(old: Evidence, new: Evidence, changed: float, tied: bool, segments: bool) -> str | None:
    """What rules a model out, whatever the referees say."""
    lost, fell = old.source_score - new.source_score, f"from {old.source_score:.1%} to {new.source_score:.1%}"
    if lost > COLLAPSE[tied] * max(old.source_score - 1 / len(old.shares), 0.1):
        return f"Adaptation collapsed: the score on the source fell {fell}."
    if max(new.shares) > ONE_CLASS and max(old.shares) < SEVERAL_CLASSES:
        return f"Adaptation collapsed: {max(new.shares):.0%} of the target went to one class."
    if changed == 0:
        return "Adapting changed no prediction on the target."
    if tied and segments and lost > max(SOURCE_LOSS, SOURCE_LOSS_PER_CHANGE * changed):
        return f"Adapting looks harmful: the score on the source fell {fell}."
    return None
