"""FID (Heusel et al., 2017) and KID (Binkowski et al., 2018). Only `eval` uses them, so no run is tuned to them."""

import torch
from torch import Tensor

from cyca.io.pixels import resize_image
from cyca.models.providers import timm

NETWORK, SIZE = "inception_v3.tv_in1k", (299, 299)


class Inception:
    def __init__(self, device: torch.device) -> None:
        self.device, self.network = device, timm.build(NETWORK, 0, 3, SIZE, True).eval()
        self.network.to(device, memory_format=torch.channels_last)

    @torch.no_grad()
    def __call__(self, x: Tensor) -> Tensor:
        """The pooled features of NCHW images in 0..1."""
        x = resize_image(x.to(self.device), 3, SIZE) * 2 - 1
        return self.network(x.contiguous(memory_format=torch.channels_last)).cpu()


def fid(one: Tensor, other: Tensor) -> float:
    """The trace of the root of both covariances' product is a sum of singular values, which needs no large matrix."""
    gap = (one.double().mean(0) - other.double().mean(0)).square().sum()
    a, b = ((x.double() - x.double().mean(0)) / (len(x) - 1) ** 0.5 for x in (one, other))
    return max(float(gap + a.square().sum() + b.square().sum() - 2 * torch.linalg.svdvals(a @ b.T).sum()), 0.0)


def kid(one: Tensor, other: Tensor) -> float:
    """The unbiased squared MMD under the cubic kernel. It may fall a little below 0."""

    def kernel(a: Tensor, b: Tensor) -> Tensor:
        return (a.double() @ b.double().T / a.shape[1] + 1) ** 3

    within = ((kernel(x, x).sum() - kernel(x, x).trace()) / (len(x) * (len(x) - 1)) for x in (one, other))
    return float(sum(within) - 2 * kernel(one, other).mean())


def distances(before: Tensor, after: Tensor, target: Tensor) -> dict[str, float | None]:
    """From the target: of the translations, of the untouched source, and of one of its own halves from the other."""
    pairs = {"": (after, target), "_before": (before, target), "_floor": (target[::2], target[1::2])}
    return {
        name + suffix: measure(*pair) if len(pair[1]) > 1 else None
        for name, measure in (("fid", fid), ("kid", kid))
        for suffix, pair in pairs.items()
    }
