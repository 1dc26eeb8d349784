"""Fitting a classifier's head in closed form, on source labels and on pseudo-labels for the target.

Good features already gather each class. What is left is to move the boundaries, and that takes seconds.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cyca.data.dataset import turn_in_class
from cyca.engine.loaders import Loader, balancing_weights
from cyca.engine.objective import confusion_matrix, mean_recall
from cyca.models.base import TaskModel
from cyca.selection.neighbours import cohesion, mutual_neighbours, smoothed
from cyca.selection.referees import principal_axes

ROUNDS = 24  # of pseudo-labelling and fitting
AXES = 384  # principal components, which bound the cost of a wide backbone
RIDGE = 3e-4  # of the features' mean square norm
SHARPNESS = 10.0  # turns cosines into logits
MOST_SOURCE, MOST_TARGET = 20_000, 8192
MOST_VALIDATED, FOLDS = 2000, 5
MOST_NEIGHBOURS, FULL_SAY = 5, 15  # with so many images of each class, the target counts as much as the source
UNEVEN, EVEN_RAMP = 0.65, 0.2  # the perplexity of the pseudo-labels, as a fraction of the classes


def fit_head(source: Tensor, labels: Tensor, target: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """A linear layer's weight and bias. `target` may be empty."""
    features = torch.cat([source, target])
    centre = features.mean(0)
    features = features - centre
    axes = principal_axes(features, max(AXES, 2 * classes))
    axes /= (features @ axes).square().sum(1).mean().sqrt() + 1e-12
    x = features @ axes
    known = 1 / labels.bincount()[labels]
    known /= known.sum()
    weight, bias = nearest_mean(x[: len(source)], labels, known, classes)
    if len(target) > 1:
        # With few images of each class, neighbours are of other classes, and the source deserves more say.
        per_class = len(target) / classes
        graph = mutual_neighbours(x[len(source) :], min(MOST_NEIGHBOURS, int(per_class / 3)))
        say = min(per_class / FULL_SAY, 1)
        for done in range(1, ROUNDS + 1):
            votes = smoothed(F.linear(x[len(source) :], weight, bias).softmax(1), *graph, 2)
            pseudo_labels, trust = trusted(votes, *graph, min(done / (ROUNDS - 1), 1))
            weights = torch.cat([known, say * trust]) / (1 + say)
            weight, bias = nearest_mean(x, torch.cat([labels, pseudo_labels]), weights, classes)
    weight = weight @ axes.T
    return weight, bias - weight @ centre


def nearest_mean(x: Tensor, labels: Tensor, weights: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Ridge regression on the labels finds the directions that matter. In those, the nearest class mean wins."""
    centre, truth = weights @ x, F.one_hot(labels, classes).float()
    x = x - centre
    weighted = x.T * weights
    directions = torch.linalg.solve(weighted @ x + RIDGE * torch.eye(x.shape[1], device=x.device), weighted @ truth)
    z = x @ directions
    means = F.normalize((truth.T * weights) @ F.normalize(z))
    weight = means @ directions.T * (SHARPNESS / (z.norm(dim=1).mean() + 1e-12))
    return weight, -weight @ centre


def trusted(votes: Tensor, nearest: Tensor, mutual: Tensor, progress: float) -> tuple[Tensor, Tensor]:
    """Pseudo-labels, and how much each counts.

    Evening out the classes lets an overlooked one win its images back. But a class that the target lacks would grow
    in the same way, from the fringes of others. So it is done only as far as the pseudo-labels are even already, and
    only for classes whose members are each other's neighbours.
    """
    confidence, pseudo_labels = votes.max(1)
    counts = pseudo_labels.bincount()
    spread = torch.special.entr(counts / len(pseudo_labels)).sum().exp().item() / votes.shape[1]
    evenness = min(max((spread - UNEVEN) / EVEN_RAMP, 0), 1)
    trust = balancing_weights(pseudo_labels, evenness) * confidence**2
    trust *= cohesion(pseudo_labels, nearest, mutual, votes.shape[1])[pseudo_labels] ** 4
    order = confidence.argsort(descending=True, stable=True)
    rank = torch.empty_like(pseudo_labels)
    rank[order] = turn_in_class(pseudo_labels[order].cpu()).to(rank.device)
    trust *= rank < (1 - evenness * (1 - progress)) * counts[pseudo_labels]  # the surest of each class go first
    return pseudo_labels, trust / trust.sum()


@torch.no_grad()
def refit_head(model: TaskModel, source: Loader, target: Loader | None = None) -> None:
    """Replace a model's head by the one that fits its features."""
    features, logits, labels = source.read(model, source.sample(MOST_SOURCE))
    unlabelled = features[:0] if target is None else target.read(model, target.sample(MOST_TARGET))[0]
    head = model.head
    if (
        isinstance(head, nn.Linear)
        and head.bias is not None
        and features.isfinite().all()
        and unlabelled.isfinite().all()
    ):
        for parameter, fitted in zip(
            (head.weight, head.bias), fit_head(features, labels, unlabelled, logits.shape[1]), strict=True
        ):
            parameter.copy_(fitted)


@torch.no_grad()
def cross_validated_recall(model: TaskModel, source: Loader) -> float:
    """The mean over the classes, of heads that were fitted without the images that they are scored on."""
    features, logits, labels = source.read(model, positions := source.sample(MOST_VALIDATED))
    volumes = source.images.volumes_of(source.members[positions])
    firsts = turn_in_class(volumes) == 0  # a volume's slices all go where its first does
    folds = (turn_in_class(labels.cpu()[firsts])[volumes] % FOLDS).to(labels.device)
    predicted = torch.empty_like(labels)
    for fold in folds.unique():
        if (held := folds == fold).all() or not features.isfinite().all():
            return 0.0
        head = fit_head(features[~held], labels[~held], features[:0], logits.shape[1])
        predicted[held] = F.linear(features[held], *head).argmax(1)
    return mean_recall(confusion_matrix(labels, predicted, logits.shape[1]))
