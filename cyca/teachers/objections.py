"""Where the user's model keeps its prediction against the teachers."""

import torch
from torch import Tensor

from cyca.selection.neighbours import mutual_neighbours

MOST_NEIGHBOURS = 10
STEADY, BORDERING = 0.6, 0.05  # of an image's neighbours: predicted as it is, and left in the class that it leaves
DISSOLVED = 0.25  # of a predicted class, that keeps its label
UNCHECKED_SHARE = 0.5  # of the new label's neighbours, from which the model's suffice where nothing was checked


def upheld(predictions: Tensor, labels: Tensor, named: Tensor, features: Tensor, classes: int, checked: bool) -> Tensor:
    """For each image, whether the model's prediction stands against its new label.

    `named` says where the classes' names back that label, and `checked` whether there were true labels to test them on.
    """
    nearest = mutual_neighbours(features, min(max(len(labels) // (2 * classes), 2), MOST_NEIGHBOURS))[0]
    steady, gathered = ((one[nearest] == one[:, None]).float().mean(1) for one in (predictions, labels))
    stands = ~named & (steady > gathered * (1 if checked else UNCHECKED_SHARE))
    # Of images that change class together: with no gap between them and those that stay, one class is cut in two.
    moved = labels * classes + predictions
    doubtful = _mean_by(moved, (labels[nearest] == predictions[:, None]).float().mean(1)) > BORDERING
    if not checked:  # a wrong name takes a whole class from the model
        doubtful |= _mean_by(predictions, (predictions == labels).float()) < DISSOLVED
    return (stands | doubtful & (_mean_by(moved, steady) > STEADY)) & (predictions != labels)


def _mean_by(groups: Tensor, values: Tensor) -> Tensor:
    """For each value, the mean of its group."""
    _, groups, sizes = torch.unique(groups, return_inverse=True, return_counts=True)
    return (groups.bincount(values) / sizes)[groups]
