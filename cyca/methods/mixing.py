"""ClassMix (Olsson et al., 2021), on pixels or on a frozen backbone's cells."""

import torch
from torch import Tensor

from cyca.io.pixels import IGNORED, resize_labels


def class_mix(xs: Tensor, ys: Tensor, xt: Tensor, yt: Tensor, fraction: float) -> tuple[Tensor, Tensor]:
    """A random fraction of the classes of each of the first images is pasted on one of the second."""
    chosen = torch.rand(len(ys), IGNORED + 1, device=ys.device) < fraction
    chosen[:, IGNORED] = False
    cells = resize_labels(ys, xs.shape[2:])
    pasted = chosen.gather(1, cells.flatten(1).long()).view_as(cells)
    labels = torch.where(resize_labels(pasted, yt.shape[1:]).bool(), resize_labels(ys, yt.shape[1:]), yt)
    return torch.where(pasted[:, None], xs, xt), labels
