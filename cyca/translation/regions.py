"""What each part of an image shows, for a discriminator that compares like with like."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from cyca.data.dataset import Dataset, as_unit
from cyca.engine.crop_loader import Annotate
from cyca.io.pixels import resize_image
from cyca.models.backbones import DEFAULT_BACKBONE
from cyca.models.decoder import resized
from cyca.models.providers import timm
from cyca.models.small import Size
from cyca.runtime.devices import mixed_precision

WINDOW_PIXELS = 2**16
FITTED_FRAMES, ROUNDS = 32, 20


@torch.no_grad()
def clusters(
    domains: Sequence[Dataset], frame: Size, count: int, weights: bool | Path, device: torch.device, frames: int
) -> list[Annotate]:
    """Without labels: k-means on a pretrained backbone's features, less what each domain adds to all of its own."""
    size = timm.window_size(DEFAULT_BACKBONE, frame, WINDOW_PIXELS)
    backbone = timm.TimmBackbone(DEFAULT_BACKBONE, 3, size, weights).eval().to(device)
    mean, std = (torch.tensor(part, device=device).view(3, 1, 1) for part in timm.usual_input(DEFAULT_BACKBONE)[1:3])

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
