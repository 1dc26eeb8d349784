"""How far apart two sets of images are in style."""

from pathlib import Path

import torch
from torch import Tensor

from cyca.io.pixels import resize_image
from cyca.models.textures import EarlyFeatures

SHORT_SIDES = 64, 360


class Styles:
    """An image's style is the mean and deviation of each channel after ResNet-18's first stage."""

    def __init__(self, short_side: int, weights: bool | Path, device: torch.device) -> None:
        self.side, self.device = min(max(short_side, SHORT_SIDES[0]), SHORT_SIDES[1]), device
        self.network = EarlyFeatures(weights).to(device)

    @torch.no_grad()
    def __call__(self, x: Tensor) -> Tensor:
        """Of NCHW images in 0..1."""
        size = [min(round(side * self.side / min(x.shape[2:])), 4 * self.side) for side in x.shape[2:]]
        features = self.network(resize_image(x.to(self.device), 3, size))
        return torch.cat(torch.std_mean(features, (2, 3)), 1).cpu()


def kernel_distance(styles: Tensor, target: Tensor) -> float:
    """The unbiased squared MMD under the kernel -|a - b|, in units of the target's own spread. 0 means alike.

    Each statistic is scaled by how much it varies within the target, so that no few channels decide.
    """
    spread = target.std(0)
    one, other = (part.double() / (spread + 0.1 * spread.mean() + 1e-6) for part in (styles, target))
    within = [torch.pdist(part).mean() for part in (one, other)]
    return max(float((2 * torch.cdist(one, other).mean() - sum(within)) / (within[1] + 1e-6)), 0.0)
