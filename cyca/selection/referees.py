"""Labels for the target that come from neither model's head, so that they can settle where two models disagree.

Confidence cannot, because training raises it whether or not the predictions are right. Nor can an even spread of
classes, which a skewed target does not have.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from cyca.selection.neighbours import mutual_neighbours

AXES = 64  # principal components of the features, which a few hundred images can estimate
IMAGE_RIDGE, PIXEL_RIDGE = 1.0, 0.1  # of the mean variance; there are far fewer images than pixels
MOST_NEIGHBOURS = 10
ONE_WAY = 0.15  # the weight of a neighbour that is not mutual, so that no image is left without any
SMOOTHING_ROUNDS, PROPAGATION_ROUNDS, REFITTING_ROUNDS = 6, 12, 3
COLOUR_WEIGHT = 2.0  # of each colour channel, against a principal component of average size


def propagated(features: list[Tensor], labels: Tensor, known: Tensor, classes: int) -> Tensor:
    """Class probabilities, spread from the `known` images to their look-alikes (Zhu and Ghahramani, 2002)."""
    nearest, weights = _graph(_joint(features), classes)
    votes = seeds = F.one_hot(labels, classes) * known[:, None].float()
    for _ in range(PROPAGATION_ROUNDS):
        votes = torch.where(known[:, None], seeds, (votes[nearest] * weights).sum(1) / weights.sum(1))
    return votes / (votes.sum(1, keepdim=True) + 1e-6)


def image_labels(sources: list[Tensor], labels: Tensor, targets: list[Tensor], classes: int) -> Tensor:
    """From the source's labels, in the features of one or more models. Each domain is centred on its own mean."""
    source, target = _joint(sources), _joint(targets)
    nearest, weights = _graph(target, classes)
    source, target = _principal(source, target)
    votes = _discriminant(source, labels, target, classes, IMAGE_RIDGE).softmax(1)
    for _ in range(SMOOTHING_ROUNDS):
        votes = (votes + (votes[nearest] * weights).sum(1)) / (1 + weights.sum(1))
    return votes.argmax(1)


def pixel_labels(source: list[Tensor], labels: Tensor, target: list[Tensor], classes: int) -> list[Tensor]:
    """From the source's labels, in backbone features and colours. Then again, once refitted to the target's clusters.

    The decoder reads little colour, so that it carries over. Within one domain, colour often settles a doubt.
    """
    spread = source[0].std(0) + 1e-3
    deep = _principal(*((features - features.mean(0)) / spread for features, _ in (source, target)))
    colours = [COLOUR_WEIGHT * (one - one.mean(0)) / (one.std(0) + 1e-3) for _, one in (source, target)]
    known, points = (torch.cat(parts, 1) for parts in zip(deep, colours, strict=True))
    first = refitted = _discriminant(known, labels, points, classes, PIXEL_RIDGE).argmax(1)
    for _ in range(REFITTING_ROUNDS):
        refitted = _discriminant(points, refitted, points, classes, PIXEL_RIDGE).argmax(1)
    return [first, refitted]


def _joint(features: list[Tensor]) -> Tensor:
    """Each model's features centred and of unit length, side by side."""
    return torch.cat([F.normalize(one - one.mean(0), dim=1) for one in features], 1)


def _graph(features: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """With few images of each class, further neighbours are of other classes."""
    nearest, mutual = mutual_neighbours(features, max(min(MOST_NEIGHBOURS, len(features) // classes // 2), 2))
    return nearest, (mutual + ONE_WAY)[..., None]


def principal_axes(centred: Tensor, count: int) -> Tensor:
    scatter = (centred.T @ centred).cpu().double()  # Apple's GPUs have no float64
    return torch.linalg.eigh(scatter)[1][:, -count:].to(centred)


def _principal(source: Tensor, target: Tensor) -> tuple[Tensor, ...]:
    both = torch.cat([source, target])
    both = both @ principal_axes(both, AXES)
    return (both / (both.std() + 1e-12)).split([len(source), len(target)])


def discriminant(x: Tensor, shares: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    """Linear discriminant analysis with even priors, as a weight and a bias. A row may be shared among classes."""
    counts = shares.sum(0)
    means = shares.T @ x / counts.clamp(min=1e-6)[:, None]
    x, weighted = x.double(), means.T.double() * counts
    scatter = (((x.T * shares.sum(1)) @ x - weighted @ means.double()) / counts.sum().clamp(min=1)).float()
    weight = torch.linalg.solve(scatter + (ridge * scatter.diag().mean() + 1e-6) * torch.eye(len(scatter)), means.T).T
    return weight, -(means * weight).sum(1) / 2 - 1e4 * (counts == 0)


def _discriminant(x: Tensor, labels: Tensor, points: Tensor, classes: int, ridge: float) -> Tensor:
    """The logits of `points`. Labels outside the classes are ignored."""
    shares = (labels[:, None] == torch.arange(classes)).float()
    return F.linear(points, *discriminant(x, shares, ridge)) + shares.sum(0).clamp(min=1).log()
