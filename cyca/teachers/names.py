"""What the classes' names say of each image, as far as they can be believed."""

import torch
from torch import Tensor
from torch.nn import functional as F

SHARPNESS = 70.0  # turns cosines between images and texts into logits
# Some words lie nearer to all images than others do. With no labels, a low quantile stands in for it.
BACKGROUND, BACKGROUND_SHARE = 0.25, 0.6
MEANINGLESS, MEANINGFUL = 0.25, 0.4  # how much better a name correlates with its own class than with the others
TINY = 1e-4
MISPLACED = 0.3  # the same, for another class than its own


def centred(logits: Tensor) -> Tensor:
    return logits - logits.mean(1, keepdim=True)


def checked_on_labels(cosines: Tensor, known: Tensor, labels: Tensor) -> tuple[Tensor, float]:
    """Logits for images with these `cosines` to the names, and the trust that `known` images with `labels` give."""
    logits, known = SHARPNESS * centred(cosines), SHARPNESS * centred(known)
    members = F.one_hot(labels, cosines.shape[1]).float()
    balanced = members / members.sum(0).clamp(min=1)
    bias = (balanced.T @ known).sum(0) / len(labels.unique())
    logits, trust = _believed(logits - bias, known - bias, members)
    # A name also speaks for the classes that it is mistaken for, so one that CLIP does not know is not voted down.
    stands_for = (known - bias).softmax(1).T @ balanced + TINY * torch.eye(len(bias))
    return trust * centred((logits.softmax(1) @ F.normalize(stands_for, 1) + TINY).log()) * logits.any(1, True), trust


def checked_on_model(cosines: Tensor, model: Tensor | None) -> tuple[Tensor, float]:
    """The same, by how the names agree with a model's logits. With no model, they are all that there is."""
    logits = SHARPNESS * centred(cosines)
    logits = logits - BACKGROUND_SHARE * logits.quantile(BACKGROUND, 0)
    logits, trust = (logits, 1.0) if model is None else _believed(logits, logits, centred(model))
    return trust * logits, trust


def _believed(logits: Tensor, tried: Tensor, reference: Tensor) -> tuple[Tensor, float]:
    """A name that fits another class says nothing, and nor do the other names of the images that it claims."""
    classes = torch.arange(logits.shape[1])
    counts = F.one_hot(tried.argmax(1), len(classes)).float().T @ F.one_hot(reference.argmax(1), len(classes)).float()
    fits = F.normalize(tried - tried.mean(0), dim=0).T @ F.normalize(reference - reference.mean(0), dim=0)
    own, shares = fits.diag(), (counts.sum(0) + counts.sum(1)) / (2 * len(tried))
    lead = shares @ (own - (fits.sum(1) - own) / (len(classes) - 1))
    trust = float(((lead - MEANINGLESS) / (MEANINGFUL - MEANINGLESS)).clamp(0, 1))
    other = counts.argmax(1)
    misplaced = (counts.argmax(0)[other] == classes) & (fits[classes, other] > own.maximum(own[other]) + MISPLACED)
    return logits * ~misplaced * ~misplaced[logits.argmax(1), None], trust
