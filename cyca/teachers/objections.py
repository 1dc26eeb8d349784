"""Where the user's model keeps its prediction against the teachers."""

import torch
from torch import Tensor

from cyca.selection.neighbours import mutual_neighbours

MOST_NEIGHBOURS = 10
# Of an image's neighbours: predicted as it is, left in the class that it leaves, and backed by the names.
STEADY, VERY_STEADY, BORDERING, BACKED = 0.6, 0.8, 0.05, 0.25
DISSOLVED, GONE = 0.25, 0.05  # of a predicted class, that keeps its label
CLEAR_NAMES = 0.9  # of the labels, that the names back
UNCHECKED_SHARE = 0.5  # of the new label's neighbours, from which the model's suffice where nothing was checked


def upheld(predictions: Tensor, labels: Tensor, named: Tensor, features: Tensor, classes: int, checked: bool) -> Tensor:
    """For each image, whether the model's prediction stands against its new label.

    `named` says where the classes' names back that label, and `checked` whether there were true labels to test them on.
    """
    nearest = mutual_neighbours(features, min(max(len(labels) // (2 * classes), 2), MOST_NEIGHBOURS))[0]

    def share(of_neighbours: Tensor) -> Tensor:
        return of_neighbours.float().mean(1)

    steady, alike = share(predictions[nearest] == predictions[:, None]), labels[nearest] == labels[:, None]
    backed = named | (share(named[nearest] & alike) > BACKED)
    stands = ~backed & (steady > share(alike) * (1 if checked else UNCHECKED_SHARE))
    moved, clear = labels * classes + predictions, bool(named.float().mean() > CLEAR_NAMES)
    together = _mean_by(moved, steady)
    if not clear:  # with no gap between the images that move and those that stay, one class is cut in two
        stands |= (_mean_by(moved, share(labels[nearest] == predictions[:, None])) > BORDERING) & (together > STEADY)
    if not checked:  # a wrong name takes a whole class from the model
        kept = _mean_by(predictions, (predictions == labels).float())
        stands |= (kept < GONE) & (together > VERY_STEADY) if clear else (kept < DISSOLVED) & (together > STEADY)
    return stands & (predictions != labels)


def _mean_by(groups: Tensor, values: Tensor) -> Tensor:
    """For each value, the mean of its group."""
    _, groups, sizes = torch.unique(groups, return_inverse=True, return_counts=True)
    return (groups.bincount(values) / sizes)[groups]
