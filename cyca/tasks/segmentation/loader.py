"""Views of images with masks. Rare classes cover few pixels, so draws and crops go looking for them."""

import math
from collections.abc import Callable, Collection

import torch
from torch import Tensor
from torch.nn import functional as F

from cyca.data.dataset import Dataset, as_unit
from cyca.data.transforms import IN_PLACE, augment
from cyca.engine.loaders import Loader, View
from cyca.io.pixels import IGNORED, WAYS, class_frequencies, resize_labels, turned
from cyca.models.segmenter import Segmenter
from cyca.tasks.segmentation.objective import SegmentationObjective

ZOOMS = {"weak": (-0.15, 0.3), "strong": (-0.15, 1.1)}  # the logarithm of how much larger things look
FINE_ZOOMS = -0.15, 0.3  # close-ups teach little about lines that are one pixel wide
FOCUS_CELLS = 96
CROPS_PER_FRAME, CROP_SIDE, CROP_RARITY = 4, 90, 0.5  # of frozen layers' output


class SegmentationLoader(Loader):
    training_view: View = "weak"
    crops = True
    model: Segmenter

    def __init__(
        self, images: Dataset, model: Segmenter, transforms: Collection[str], mixed: bool, most: float
    ) -> None:
        """A network that is trained whole gets crops of at `most` so many pixels."""
        super().__init__(images, model, SegmentationObjective(), transforms, mixed)
        height, width = self.crop = model.preprocessing.size
        if model.takes_crops and not model.frozen_macs and most < math.inf:
            scale = min((most / (height * width)) ** 0.5, 1) / model.unit
            self.crop = max(round(height * scale), 2) * model.unit, max(round(width * scale), 2) * model.unit

    def pixels(self, x: Tensor, labels: Tensor, view: View) -> tuple[Tensor, Tensor]:
        if view != "clean":
            with torch.autocast(x.device.type, enabled=False):
                grid = self._grid(x, labels, view)
                x, labels = (
                    F.grid_sample(x, grid, padding_mode="border", align_corners=False),
                    self.objective.follow(labels, grid),
                )
        return self._repainted(x) if view == "strong" else x, labels

    def parts_of(self, held: Tensor, labels: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Crops in whole cells. The backbone has seen the whole frame upright, so they can be turned any way."""
        if not self.model.sees_every_pixel:
            return super().parts_of(held, labels, rows)
        (high, wide), rows = held.shape[2:], rows.to(held.device)
        cell = self.crop[0] // high
        side = min(max(round(CROP_SIDE / cell), 2), high, wide)
        weights = torch.ones(len(rows), high * wide)
        if labels.ndim == 3:
            weights = _by_rarity(labels[rows, cell // 2 :: cell, cell // 2 :: cell].flatten(1).long(), CROP_RARITY)
        focus = torch.multinomial(weights.cpu(), CROPS_PER_FRAME, True).flatten()
        top, left = (
            (place - torch.randint_like(place, side)).clamp(0, extent - side).tolist()
            for place, extent in ((focus // wide, high), (focus % wide, wide))
        )
        rows = rows.repeat_interleave(CROPS_PER_FRAME)

        ways = torch.randint(WAYS if "flip" in self.transforms else 1, [len(rows)]).tolist()

        def cut(frames: Tensor, unit: int, turn: Callable[[Tensor, int], Tensor]) -> Tensor:
            places, span = zip(rows.tolist(), top, left, ways, strict=True), side * unit
            return torch.stack(
                [turn(frames[n].narrow(-2, y * unit, span).narrow(-1, x * unit, span), way) for n, y, x, way in places]
            )

        crops = cut(held, 1, self.model.turned_cells).contiguous(memory_format=torch.channels_last)
        return crops, cut(labels, cell, turned) if labels.ndim == 3 else labels[rows]

    def disturb(self, x: Tensor) -> Tensor:
        return x if self.model.frozen_macs else self._repainted(x)

    def _repainted(self, x: Tensor) -> Tensor:
        return augment(x, [transform for transform in self.transforms if transform in IN_PLACE])[0]

    def _grid(self, x: Tensor, labels: Tensor, view: View) -> Tensor:
        """A crop inside the frame. With masks, it holds a pixel of a class that is drawn by rarity."""
        count, fraction = len(x), [side / whole for side, whole in zip(self.crop, x.shape[2:], strict=True)]
        zooms = FINE_ZOOMS if self.model.sees_every_pixel else ZOOMS[view]
        zoom = x.new_empty(count).uniform_(*zooms).mul(float("zoom" in self.transforms)).exp()
        reach = torch.stack([(part / zoom).clamp(max=1) for part in reversed(fraction)], 1)
        centre = torch.empty_like(reach).uniform_(-1, 1)
        if labels.ndim == 3:
            cells = resize_labels(labels, (FOCUS_CELLS, FOCUS_CELLS)).flatten(1).long()
            weights = _by_rarity(cells, 1.2)
            chosen = (weights / torch.empty_like(weights).exponential_()).argmax(1)
            focus = torch.stack([chosen % FOCUS_CELLS, chosen // FOCUS_CELLS], 1).add(0.5) * (2 / FOCUS_CELLS) - 1
            centre = focus + 0.7 * reach * centre
        centre = torch.minimum(torch.maximum(centre, reach - 1), 1 - reach)
        if "flip" in self.transforms:
            reach[:, 0] *= torch.where(torch.rand_like(zoom) < 0.5, -1.0, 1.0)
        return F.affine_grid(torch.cat([reach.diag_embed(), centre[..., None]], 2), [count, 1, *self.crop], False)


def _by_rarity(cells: Tensor, power: float) -> Tensor:
    """For each of an image's labels, how often to draw it."""
    return (class_frequencies(cells) + 1e-4).gather(1, cells) ** -power * (cells != IGNORED) + 1e-6


def class_patches(images: Dataset, span: int, side: int, count: int) -> Dataset:
    """Small images around pixels of each class, on which augmentations are tried as for a classifier."""
    patches, classes, frames = [], [], images.spread(200)
    for index in frames.split(1):
        x, labels = (part[0] for part in images.take(index))
        inner = labels[span // 2 : -span // 2, span // 2 : -span // 2][::2, ::2]
        weights = (class_frequencies(inner[None])[0] + 2e-3)[inner.flatten().long()] ** -1 * (
            inner.flatten() != IGNORED
        )
        for chosen in torch.multinomial(weights, -(-count // len(frames)), True).tolist() if weights.any() else []:
            top, left = (2 * part for part in divmod(chosen, inner.shape[1]))
            patches.append(x[:, top : top + span, left : left + span])
            classes.append(int(labels[top + span // 2, left + span // 2]))
    stacked = as_unit(torch.stack(patches)) if patches else torch.empty(0, 1, side, side)
    return Dataset.holding(F.interpolate(stacked, side, mode="bilinear", antialias=True), torch.tensor(classes).long())
