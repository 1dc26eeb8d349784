"""Judging two classifiers by look-alike images and by the source's labels."""

import math

import torch
from torch import Tensor

from cyca.engine.loaders import Loader
from cyca.models.checkpoints.format import ModelCard
from cyca.reports.page import Section, inline_image
from cyca.selection import referees
from cyca.selection.evidence import Decision, Evidence
from cyca.selection.guard import Referee

JOINT_SAY = 0.25  # of both models' features, against the old ones' alone, on which images look alike
NARROWING_COST = 0.25  # of the entropy that the class frequencies lose, since self-training feeds the largest class
NEIGHBOURS_TIE = 0.005  # look-alikes are found in the old model's features and lean to it, so a tie is no veto
SHOWN_IMAGES = 24


class ClassificationReferee(Referee):
    def leads(self, old: Evidence, new: Evidence, labels: list[Tensor]) -> dict[str, tuple[float, float]]:
        least = {"lead_by_neighbours": -NEIGHBOURS_TIE, "lead_by_source": 0}
        return {name: (lead, least[name]) for name, lead in _image_leads(old, new).items()}

    def sections(self, decision: Decision, target: Loader, card: ModelCard, chosen: str) -> list[Section]:
        confidence, labels = decision.sides["before" if chosen == "source" else "after"].probabilities.max(1)
        rows = confidence.argsort()[:SHOWN_IMAGES].cpu()
        indices = target.members[decision.positions[rows]]
        captions = [f"{card.classes[int(labels[row])]}, {confidence[row]:.0%}" for row in rows]
        names = [target.images.sample_at(index).relative for index in indices.tolist()]
        images = list(zip(map(inline_image, target.images.take(indices)[0]), captions, names, strict=True))
        note = "With the chosen model's prediction."
        return [*decision.sections(card.classes), Section("Least certain target images", note, images=images)]


def _image_leads(old: Evidence, new: Evidence) -> dict[str, float]:
    """A model's features all but spell out its own predictions, so the new ones never judge alone."""
    classes, agreed, by_neighbours, by_source = len(old.frequencies), old.labels == new.labels, [], []
    for sides in [old], [old, new]:
        sources, targets = [side.source_features for side in sides], [side.target_features for side in sides]
        votes = referees.propagated(targets, old.labels, agreed, classes)
        by_neighbours.append(
            (votes.gather(1, new.labels[:, None]) - votes.gather(1, old.labels[:, None])).mean().item()
        )
        labels = referees.image_labels(sources, old.source_labels, targets, classes)
        by_source.append(((new.labels == labels).float() - (old.labels == labels).float()).mean().item())
    entropies = [
        torch.special.entr(torch.tensor(side.frequencies)).sum().item() / math.log(classes) for side in (old, new)
    ]
    return {
        "lead_by_neighbours": (1 - JOINT_SAY) * by_neighbours[0] + JOINT_SAY * by_neighbours[1],
        "lead_by_source": sum(by_source) / 2 - NARROWING_COST * max(entropies[0] - entropies[1], 0),
    }
