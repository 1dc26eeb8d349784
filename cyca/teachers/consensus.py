"""Labels for the target that the user's model, the classes' names and several networks' features agree on.

The model and the names give opinions. A head that is fitted on the surest of them, and on the source, carries them over
to look-alike images, and that is repeated. Nobody's weight is assumed: each is measured as the labels settle.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from cyca.data.dataset import turn_in_class
from cyca.methods.head_fitting import FULL_SAY, MOST_NEIGHBOURS, nearest_mean, trusted
from cyca.selection.estimate import Reference
from cyca.selection.neighbours import mutual_neighbours, smoothed
from cyca.teachers.names import centred, checked_on_labels, checked_on_model
from cyca.teachers.objections import upheld

ROUNDS, WEIGHING_ROUNDS = 16, (2, 5)
CLUSTERING_ROUNDS = 3
AXES = 128  # principal components of each network's features
LEAST_WEIGHT = 0.25  # of the best network's; a worse one would only add noise
OWN, OWN_SAY = "model", 0.2  # with no source, the labels begin as the model's, and its features flatter those
SHIFT = 0.85  # of the gap between the domains' means that is closed. The rest may be due to the classes' frequencies.
FIRST_SAY, MODEL_SAY = 1.2, 12.0  # the spread of the model's logits: at first, and once it has proved reliable
AGREEING_SAY = 0.75  # scales its least reliability, which grows as its predictions agree with the labels
NAMES_FADE = 0.3  # of their say, as the head takes over
BACKING = 0.4  # the power of the first opinions, in how much a label counts
UPHELD = 0.6  # of the vote, for a prediction that stands against the teachers
LABELLED_SHARE = 0.3  # of the target's say, at most, for the images that the user has labelled
LEAST_LABELS = 2  # of each class, to check the names on


@dataclass(frozen=True)
class Testimony:
    """Each tensor has the source's rows first, and then the target's."""

    classes: int
    source_labels: Tensor
    target_labels: Tensor  # -1 where the user gave none
    features: dict[str, Tensor]  # by network
    cosines: Tensor | None = None  # to the classes' names
    logits: Tensor | None = None  # of the user's model, on the target alone


@dataclass(frozen=True)
class Consensus(Reference):
    weights: dict[str, float]
    lead: int = 0  # by `lead_on_labels`

    @property
    def rounded_weights(self) -> dict[str, float]:
        return {name: round(weight, 2) for name, weight in self.weights.items()}

    @property
    def rests_on_model(self) -> bool:
        """Whether the teachers have added little to what the model knew."""
        return self.weights.get(OWN, 0) > 0.5 and not self.weights.get("names")


def consensus(said: Testimony) -> Consensus:
    known, given, space = len(said.source_labels), said.target_labels, _Space(said)
    names, trust = _names(said)
    scale = 1 if said.logits is None else centred(said.logits).std() + 1e-9
    model = torch.zeros_like(names) if said.logits is None else centred(said.logits) / scale
    opinions = names + FIRST_SAY * model
    votes = _settled(opinions, given)
    space.weigh(votes.argmax(1), space.clusterings(votes))
    checked = known > 0 or _covers(said)
    fitted = first = space.fit(given.clamp(min=0), (given >= 0).float()) if checked else opinions
    # Images of no class look alike, so they would take a class over if what was first said of them did not count.
    backing = smoothed(votes, *space.graph, 2) ** (0 if checked else BACKING)
    for done in range(1, ROUNDS + 1):
        votes = smoothed(_settled(fitted + opinions, given), *space.graph, 2)
        votes *= backing.gather(1, votes.argmax(1, keepdim=True))
        labels, sureness = trusted(votes, *space.graph, min(done / (ROUNDS - 1), 1))
        labels = given.where(given >= 0, labels)
        if done in WEIGHING_ROUNDS:
            space.weigh(labels)
        reliability = space.reliability(model.argmax(1), labels, 0 if checked else AGREEING_SAY)
        opinions = (1 - NAMES_FADE * done / ROUNDS) * names + MODEL_SAY / (1 + trust) * reliability * model
        fitted = space.fit(labels, _favouring(sureness, given >= 0))
    weights = dict(zip(said.features, space.weights.tolist(), strict=True))
    weights |= {"names": trust} if said.cosines is not None else {}
    weights |= {"predictions": min(reliability, 1.0)} if said.logits is not None else {}
    witnesses = [first.argmax(1), *([names.argmax(1)] if trust == 1 else [])]
    is_independent = trust == 1 or _covers(said) or (known > 0 and weights.get(OWN, 0) < 0.5)
    votes = _settled(fitted + opinions, given)
    if said.logits is not None:
        votes = _after_objections(votes, model.argmax(1), names, space.x[known:], checked, given < 0)
    return Consensus(votes, space.x[known:], witnesses, is_independent, weights, has_names=trust > 0)


def _after_objections(votes: Tensor, own: Tensor, names: Tensor, x: Tensor, checked: bool, free: Tensor) -> Tensor:
    labels, classes = votes.argmax(1), votes.shape[1]
    stands = upheld(own, labels, names.any(1) & (names.argmax(1) == labels), x, classes, checked) & free
    return torch.lerp(votes, F.one_hot(own, classes).float(), UPHELD * stands[:, None])


def lead_on_labels(said: Testimony) -> int:
    """How many more of the user's labels the consensus gets right than the model, with half at a time hidden."""
    given, lead = said.target_labels, 0
    if said.logits is None or (given < 0).all():
        return 0
    for fold in range(2):
        hidden = (given >= 0) & (turn_in_class(given) % 2 == fold)
        labels = consensus(replace(said, target_labels=given.masked_fill(hidden, -1))).labels
        lead += int((labels == given)[hidden].sum() - (said.logits.argmax(1) == given)[hidden].sum())
    return lead


def _covers(said: Testimony) -> bool:
    """Whether the user's labels are enough to stand in for a source."""
    given = said.target_labels
    return bool(given[given >= 0].bincount(minlength=said.classes).min() >= LEAST_LABELS)


def _names(said: Testimony) -> tuple[Tensor, float]:
    known, given = len(said.source_labels), said.target_labels
    if said.cosines is None:
        return torch.zeros(len(given), said.classes), 0.0
    source, target = said.cosines[:known], said.cosines[known:]
    if _covers(said) and not known:
        return checked_on_labels(target, target[given >= 0], given[given >= 0])
    return checked_on_labels(target, source, said.source_labels) if known else checked_on_model(target, said.logits)


def _settled(logits: Tensor, given: Tensor) -> Tensor:
    return F.one_hot(given.clamp(min=0), logits.shape[1]).float().where(given[:, None] >= 0, logits.softmax(1))


def _favouring(weights: Tensor, labelled: Tensor) -> Tensor:
    """A label from the user counts as much as the surest pseudo-label, and a few of them count several times that."""
    most = weights.max()
    return torch.where(labelled, (LABELLED_SHARE / labelled.sum().clamp(min=1)).clamp(most, 4 * most), weights)


def principal_components(x: Tensor, count: int) -> Tensor:
    """Of centred rows, through whichever of the two scatter matrices is the smaller."""
    if len(x) > x.shape[1]:
        return x @ torch.linalg.eigh(x.T @ x)[1][:, -count:]
    variances, axes = torch.linalg.eigh(x @ x.T)
    return (axes * variances.clamp(min=0).sqrt())[:, -count:]


class _Space:
    """The networks' features side by side, each scaled by how well it gathers the classes."""

    x: Tensor
    weights: Tensor
    graph: tuple[Tensor, Tensor]

    def __init__(self, said: Testimony) -> None:
        self.labels, self.classes, self.known = said.source_labels, said.classes, len(said.source_labels)
        self.parts = [self._reduced(features) for features in said.features.values()]
        self.per_class = len(said.target_labels) / said.classes
        self.neighbours = min(MOST_NEIGHBOURS, int(self.per_class / 3))
        self.nearest = [mutual_neighbours(part[self.known :], max(self.neighbours, 1))[0] for part in self.parts]
        self.handicaps = torch.tensor([OWN_SAY if name == OWN and not self.known else 1.0 for name in said.features])
        self.balanced = 1 / (self.labels.bincount()[self.labels] * len(self.labels.unique()))

    def _reduced(self, features: Tensor) -> Tensor:
        domains = [domain for domain in features.tensor_split([self.known]) if len(domain)]
        x = F.normalize(features - sum(domain.mean(0) for domain in domains) / len(domains))
        x = x - x.mean(0)
        x = principal_components(x, max(AXES, 2 * self.classes))
        return x / (x.square().sum(1).mean().sqrt() + 1e-12)

    def clusterings(self, probabilities: Tensor) -> list[Tensor]:
        """Each network's own, by k-means from these labels, so that it is not judged by their errors alone."""
        found = []
        for part in self.parts:
            x, members = part[self.known :], probabilities
            for _ in range(CLUSTERING_ROUNDS):
                members = F.one_hot((x @ F.normalize(members.T @ x).T).argmax(1), self.classes).float()
            found.append(members.argmax(1))
        return found

    def _disorder(self, labellings: list[Tensor]) -> Tensor:
        """For each network, how many of an image's neighbours have another label, against the same labels shuffled."""
        pairs = list(zip(labellings, self.nearest, strict=True))
        strays = torch.stack([(labels[nearest] != labels[:, None]).float().mean() for labels, nearest in pairs])
        by_chance = torch.stack([1 - (labels.bincount() / len(labels)).square().sum() for labels in labellings])
        return (strays + 0.02) / (by_chance + 0.02)

    def weigh(self, labels: Tensor, clusterings: list[Tensor] | None = None) -> None:
        shared = [labels] * len(self.parts)
        alone = self._disorder(clusterings or shared)
        if clusterings and (flattered := self.handicaps < 1).any() and (alone[~flattered] <= alone[flattered]).any():
            self.handicaps[flattered] = 0  # a teacher's features do as well unaided
        weights = self.handicaps * (self._disorder(shared) * alone) ** -1.5
        weights = weights * (weights > LEAST_WEIGHT * weights.max())
        self.weights = weights / weights.sum()
        x = torch.cat(
            [part * weight.sqrt() for part, weight in zip(self.parts, self.weights, strict=True) if weight], 1
        )
        x[: self.known] += SHIFT * (x[self.known :].mean(0) - self.balanced @ x[: self.known])
        self.x, self.graph = x, mutual_neighbours(x[self.known :], self.neighbours)

    def reliability(self, own: Tensor, labels: Tensor, least: float) -> float:
        """About 1 for a model whose predictions agree with the labels, and keep look-alikes together as well."""
        ours, theirs = (self._disorder([one] * len(self.parts)) @ self.weights for one in (labels, own))
        agreement = float((own == labels).float().mean())
        floor = least * max(agreement**4, 2 * agreement**16)  # with next to nothing to gain, caution is cheap
        return max(float((ours / theirs).clamp(max=1.3)) ** 3 * agreement**2, floor)

    def fit(self, labels: Tensor, weights: Tensor) -> Tensor:
        """The target's logits, from a head that is fitted on the source and on the target under these labels."""
        say = min(self.per_class / FULL_SAY, 1) / weights.sum().clamp(min=1e-9)
        weights = torch.cat([self.balanced, say * weights])
        head = nearest_mean(self.x, torch.cat([self.labels, labels]), weights / weights.sum(), self.classes)
        return F.linear(self.x[self.known :], *head)
