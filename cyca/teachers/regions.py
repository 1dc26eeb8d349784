"""Cleaning a segmenter's labels by what each class looks like in the target itself.

A model carries over what its classes looked like elsewhere. Its labels are mostly right, so Gaussians that are fitted
to them, in a foundation model's features and in colour, describe the target's own regions, and outvote its errors.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from cyca.engine.objective import confusion_matrix
from cyca.io.pixels import IGNORED, resize_labels
from cyca.models.decoder import pooled, resized
from cyca.selection.referees import discriminant, principal_axes

ROUNDS, AXES, RIDGE, TEMPERATURE = 8, 320, 0.1, 3.0
POINTS_PER_CELL, MOST_CELLS, MOST_COLOURS = 4, 15_000, 100_000  # along a side; for the axes; for their Gaussians
LEAST_SHARE, LEAST_CELL_SHARE = 3e-3, 0.15  # under these, a pixel's or a cell's probability says nothing more
COLOUR_WEIGHT, COLOUR_RIDGE, LEAST_COLOUR_LOGIT, LEAST_COLOURS = 0.3, 0.02, -5.0, 20
THIN, SOLID = 0.4, 0.6  # of its cells that a class fills. The features cannot place a thinner one.
SLIVER, PATCH = 0.35, 0.6  # of a cell's area that changes. Less is a border that moved, which the model draws better.
INSIDE, AT_HOME = 0.97, 0.22  # of a cell in one class; and of the doubt in other cells, that a model has in those
OWN_SHARE = 0.25  # of the probabilities that models are judged by. The rest are the cleaned ones.
FEW_POINTS = 20  # of a class in one frame, which then counts half
LEAST_MIX_UP = 0.3  # of a predicted class in one frame. Less lies along its borders, and says nothing of other frames.
GIVEN_WEIGHT = 8.0  # of a frame that the user labelled, against the others


class Frame(NamedTuple):
    """A batch of one image."""

    shares: Tensor  # the model's probabilities
    features: Tensor  # on a coarse grid of cells
    pixels: Tensor  # in 0..1
    given: Tensor | None = None  # the user's mask


class Regions:
    def __init__(self, frames: Sequence[Frame]) -> None:
        cells = torch.cat([_rows(frame.features) for frame in frames])
        cells = cells[:: -(-len(cells) // MOST_CELLS)].float()
        spread, self._centre = torch.std_mean(cells, 0, correction=0)
        self._axes = principal_axes((cells - self._centre) / (spread + 1e-3), AXES) / (spread[:, None] + 1e-3)
        grid, size = frames[0].features.shape[2:], frames[0].shares.shape[2:]
        size = torch.Size(min(side, POINTS_PER_CELL * count) for side, count in zip(size, grid, strict=True))
        features = torch.cat([self._projected(frame.features) for frame in frames])
        first = torch.cat([F.interpolate(frame.shares.float(), size, mode="nearest-exact") for frame in frames])
        colours = torch.cat([F.interpolate(_colours(frame), size, mode="nearest-exact") for frame in frames])
        self._colour_spread = colours.std((0, 2, 3), keepdim=True) + 1e-3
        unknown = torch.full([1, *size], IGNORED, dtype=torch.uint8)
        given = torch.cat([unknown if one.given is None else resize_labels(one.given, size) for one in frames]).long()
        self._corrections = _corrections(first, given)
        first = shares = self._corrected(first)
        weights = torch.tensor([1.0 if frame.given is None else GIVEN_WEIGHT for frame in frames]).view(-1, 1, 1, 1)
        for done in range(ROUNDS):
            labels = given.where(given != IGNORED, shares.max(1).indices)
            filled = pooled(torch.zeros_like(shares).scatter_(1, labels[:, None], 1), grid)
            if not done:
                fills = filled.square().sum((0, 2, 3)) / filled.sum((0, 2, 3)).clamp(min=1e-6)
                self.say = ((fills - THIN) / (SOLID - THIN)).clamp(0, 1)
            weight, bias = discriminant(_rows(features), _rows(filled * weights), RIDGE)
            self._lines = weight, bias + filled.mean((0, 2, 3)).clamp(min=1e-6).log()
            self._gaussians = _gaussians(_rows(colours / self._colour_spread), labels.flatten(), shares.shape[1])
            shares = self._cleaned(first, features, colours) if done < ROUNDS - 1 else shares
        self._is_inside = filled.amax(1) > INSIDE
        self.is_needed = self.finds_lost(first)

    def finds_lost(self, shares: Tensor) -> bool:
        """Whether a model that gives these probabilities for the frames has doubts inside regions too.

        One that knows its images has them at borders alone. It is then better than any Gaussian, and cleaning harms it.
        """
        doubts = 1 - pooled(shares.amax(1, keepdim=True), self._is_inside.shape[1:])[:, 0]
        doubts = doubts - doubts.quantile(0.01)  # what label smoothing leaves everywhere
        return not doubts[self._is_inside].mean() < AT_HOME * doubts[~self._is_inside].mean()

    def __call__(self, frame: Frame) -> tuple[Tensor, Tensor]:
        """Probabilities to judge models by. Then those to teach: cleaned in patches, and the model's own elsewhere."""
        shares, size = self._corrected(frame.shares.float()), frame.shares.shape[2:]
        cleaned = self._cleaned(shares, self._projected(frame.features), _colours(frame))
        judged = torch.lerp(cleaned, shares, OWN_SHARE)
        if not self.is_needed:
            return judged, shares
        changed = (cleaned.max(1, True).indices != shares.max(1, True).indices).float()
        changed = F.avg_pool2d(pooled(changed, [3 * side for side in frame.features.shape[2:]]), 3, 1, 1)
        trust = ((F.max_pool2d(changed, 3, 1, 1) - SLIVER) / (PATCH - SLIVER)).clamp(0, 1)
        return judged, torch.lerp(shares, cleaned, resized(trust, size))

    def _corrected(self, shares: Tensor) -> Tensor:
        return (self._corrections.T @ shares.flatten(2)).view(shares.shape)

    def _projected(self, features: Tensor) -> Tensor:
        return ((features.float().movedim(1, -1) - self._centre) @ self._axes).movedim(-1, 1)

    def _cleaned(self, shares: Tensor, features: Tensor, colours: Tensor) -> Tensor:
        """Each cell's classes move to what its features say. Within it, the model and the colours draw the borders."""
        wanted = (F.linear(features.movedim(1, -1), *self._lines) / TEMPERATURE).softmax(-1).movedim(-1, 1)
        moves = ((wanted + LEAST_CELL_SHARE) / (pooled(shares, wanted.shape[2:]) + LEAST_CELL_SHARE)).log()
        by_colour = torch.cat([self._gaussians @ _products(one) for one in (colours / self._colour_spread).split(1)])
        logits = (shares + LEAST_SHARE).log() + resized(moves, shares.shape[2:])
        logits += COLOUR_WEIGHT * by_colour.view(shares.shape).log_softmax(1).clamp(min=LEAST_COLOUR_LOGIT)
        say = self.say[:, None, None]
        held, cleaned = (1 - say) * shares, (logits + (say + 1e-9).log()).softmax(1)
        return held + (1 - held.sum(1, keepdim=True)) * cleaned


def _corrections(shares: Tensor, given: Tensor) -> Tensor:
    """What each predicted class turns out to be in the user's masks. The model counts as one more, which agrees."""
    classes, total = shares.shape[1], torch.eye(shares.shape[1])
    for own, mask in zip(shares, given, strict=True):
        counts = torch.from_numpy(confusion_matrix(mask, own.max(0).indices, classes)).T
        counts = counts / (counts.sum(1, keepdim=True) + FEW_POINTS)
        slips = counts * (counts < LEAST_MIX_UP)
        total += counts - slips + slips.sum(1).diag()
    return total / total.sum(1, keepdim=True)


def _rows(maps: Tensor) -> Tensor:
    return maps.movedim(1, -1).flatten(0, 2)


def _colours(frame: Frame) -> Tensor:
    """Each pixel's own, those around it at two reaches, and how grainy they are."""
    size, (high, wide) = frame.shares.shape[2:], frame.features.shape[2:]
    x = F.interpolate(frame.pixels, size, mode="bilinear", antialias=True)
    near, far = pooled(x, (3 * high // 2, 3 * wide // 2)), pooled(x, (-(-high // 2), -(-wide // 2)))
    near, far = resized(near, size), resized(far, size)
    grain = resized(pooled((x - near).abs().mean(1, keepdim=True), (2 * high, 2 * wide)), size).sqrt()
    return torch.cat([x, near, far, grain], 1)


def _products(colours: Tensor) -> Tensor:
    """Of each two of an image's channels and a constant. A Gaussian's logarithm is linear in them."""
    x = F.pad(colours[0].flatten(1), (0, 0, 0, 1), value=1)
    return torch.cat([x[index] * x[index:] for index in range(len(x))])


def _gaussians(colours: Tensor, labels: Tensor, classes: int) -> Tensor:
    """For each class, the weights of `_products`. One that is hardly seen gets the Gaussian of all pixels."""
    step, identity, found = -(-len(labels) // MOST_COLOURS) | 1, torch.eye(colours.shape[1]), []
    colours, labels = colours[::step], labels[::step]
    for index in range(classes):
        own = own if len(own := colours[labels == index]) >= LEAST_COLOURS else colours
        scatter, centring = own.T.cov() + COLOUR_RIDGE * identity, torch.cat([identity, -own.mean(0)[:, None]], 1)
        form = centring.T @ torch.linalg.solve(scatter, centring)
        form[-1, -1] += scatter.logdet()
        found.append((form.diag().diag() / 2 - form)[*torch.triu_indices(*form.shape)])
    return torch.stack(found)
