"""What each part of an image shows, for a discriminator that compares like with like."""

import copy
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from cyca.data.dataset import Dataset, as_unit
from cyca.engine.crop_loader import Annotate
from cyca.io.pixels import resize_image
from cyca.models.backbones import DEFAULT_BACKBONE, Architecture, usual_input
from cyca.models.base import TaskModel
from cyca.models.decoder import resized
from cyca.models.segmenter import Segmenter, TimmBackbone, window_size
from cyca.models.small import Size
from cyca.runtime.devices import mixed_precision

WINDOW_PIXELS = 2**16
FITTED_FRAMES, ROUNDS = 32, 20


class Labeler:
    """A frozen task model on a translator's images, which are in -1..1. A segmenter takes them at their own scale."""

    def __init__(self, model: TaskModel, crop: Size | None = None) -> None:
        self.whole = model.eval().requires_grad_(False)
        self.on_crops = copy.deepcopy(model).for_crops(crop) if crop and isinstance(model, Segmenter) else model

    def __call__(self, x: Tensor) -> Tensor:
        return _logits(self.on_crops, (x + 1) / 2)

    @torch.no_grad()
    def answers(self, x: Tensor) -> Tensor:
        """NHW classes of whole images in 0..1."""
        with mixed_precision(self.whole.mean.device):
            best = _logits(self.whole, x.to(self.whole.mean.device)).max(1).indices
        return best if best.ndim == 3 else best[:, None, None]


def _logits(model: TaskModel, x: Tensor) -> Tensor:
    return model(resize_image(x, model.preprocessing.channels, model.preprocessing.size)).float()


@torch.no_grad()
def clusters(
    domains: Sequence[Dataset], frame: Size, count: int, weights: bool | Path, device: torch.device, frames: int
) -> list[Annotate]:
    """Without labels: k-means on a pretrained backbone's features, less what each domain adds to all of its own."""
    architecture = Architecture(library="timm", name=DEFAULT_BACKBONE)
    size = window_size(architecture, frame, WINDOW_PIXELS)
    backbone = TimmBackbone(architecture, 3, size, weights).eval().to(device)
    mean, std = (torch.tensor(part, device=device).view(3, 1, 1) for part in usual_input(architecture)[2:])

    @torch.no_grad()
    def features(x: Tensor) -> Tensor:
        with mixed_precision(device):
            parts = resize_image(x.to(device), 3, size).split(8)
            return torch.cat([backbone((part - mean) / std)[-1].float() for part in parts])

    samples = [features(as_unit(images.take(images.spread(frames))[0])) for images in domains]
    offsets = [sample.mean((0, 2, 3), keepdim=True) for sample in samples]
    centred = torch.cat([sample - offset for sample, offset in zip(samples, offsets, strict=True)])
    points = F.normalize(centred.movedim(1, -1).flatten(0, 2))
    centres = points[torch.randperm(len(points))[:count]]
    for _ in range(ROUNDS):
        members = F.one_hot((points @ centres.T).argmax(1), len(centres)).float()
        centres = F.normalize(members.T @ points + 1e-3 * centres)

    def annotator(offset: Tensor) -> Annotate:
        def annotate(x: Tensor) -> Tensor:
            scores = F.conv2d(features(x) - offset, centres[..., None, None])
            return resized(scores, [3 * side for side in scores.shape[2:]]).max(1).indices

        return annotate

    return [annotator(offset) for offset in offsets]
