"""A narrow ResNet generator that starts out close to a wide one, with no training.

Each layer keeps the channels that best predict all the others, and least squares stands in for the rest (He et al.,
2017). The narrow network is fitted on its own maps, so each layer also makes up for the errors of those before.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cyca.models.generators import Generator, GeneratorShape, ResnetGenerator
from cyca.models.ops import Layer, TrainingOps

LEAST_WIDTH = 8
MOST_PLACES, RIDGE = 30_000, 1e-4
SPREAD = 0.02  # of the weights before a norm. Their scale changes nothing but how fast they learn.


def pruned_shape(teacher: Generator | None) -> GeneratorShape | None:
    """A quarter as wide and one block shorter, which runs six to eight times as fast."""
    if not isinstance(teacher, ResnetGenerator) or (shape := teacher.shape).norm != "instance":
        return None
    width = min(max(shape.width // 4, LEAST_WIDTH), shape.width)
    return shape.model_copy(update={"width": width, "depth": max(shape.depth - 1, 0)})


@torch.no_grad()
def prune(teacher: Any, student: Any, x: Tensor) -> None:
    """The student has the `pruned_shape`. `x` are some images in -1..1."""
    ops, shape = TrainingOps(), teacher.shape
    stream = list(teacher.encoding(ops, x))[1:]
    # The blocks add to one map, so all must keep the same channels of it.
    shared = best_channels(
        torch.stack([_rows(one).T.corrcoef().nan_to_num() for one in stream]).sum(0), 4 * student.shape.width
    )

    def through(
        narrow: Layer, wide: Layer, own: Tensor, theirs: Tensor, kept: Sequence[int] = ()
    ) -> tuple[Tensor, Tensor]:
        made = ops.conv(wide, theirs).relu_()
        _fit(narrow, wide, own, theirs, kept or best_channels(_rows(made).T.cov(), narrow.outputs))
        return ops.conv(narrow, own).relu_(), made

    own, theirs = through(student.stem, teacher.stem, x, x)
    for level in range(2):
        own, theirs = through(student.down[level], teacher.down[level], own, theirs, shared * level)
        if shape.blur_down:
            own, theirs = ops.conv(student.blur[level], own), ops.conv(teacher.blur[level], theirs)
    for narrow, wide, theirs in zip(student.blocks, teacher.blocks, stream, strict=False):
        hidden = through(narrow[0], wide[0], own, theirs)
        _fit(narrow[1], wide[1], *hidden, shared)
        own = own + ops.conv(narrow[1], hidden[0])
    theirs = stream[-1]
    for narrow, wide in zip(student.up, teacher.up, strict=True):
        own, theirs = (ops.upsample(one) if shape.blur_up else one for one in (own, theirs))
        own, theirs = through(narrow, wide, own, theirs)
    _fit(student.head, teacher.head, own, theirs, range(shape.out_channels))


def best_channels(covariance: Tensor, count: int) -> list[int]:
    """Each in turn is the one that explains most of what the earlier ones leave."""
    left = covariance.double().clone()
    chosen: list[int] = []
    for _ in range(count):
        gains = left.square().sum(0) / (left.diag().clamp(min=0) + 1e-6)
        gains[chosen] = -1
        chosen.append(best := int(gains.argmax()))
        left -= torch.outer(left[:, best], left[:, best]) / (left[best, best].clamp(min=0) + 1e-9)
    return chosen


def _rows(maps: Tensor) -> Tensor:
    return maps.permute(0, 2, 3, 1).flatten(0, 2)[:: maps[:, 0].numel() // MOST_PLACES | 1]


def _fit(narrow: Layer, wide: Layer, own: Tensor, theirs: Tensor, kept: Sequence[int]) -> None:
    """`narrow` then does to its `own` input what the `kept` channels of `wide` do to `theirs`."""
    x, y = _rows(own), _rows(theirs)
    scatter = (centred := x - x.mean(0)).T @ centred
    mapping = torch.linalg.solve(
        scatter + (RIDGE * scatter.diag().mean() + 1e-9) * torch.eye(len(scatter)), centred.T @ y
    )
    weight = wide.weight.transpose(0, 1) if wide.transposed else wide.weight
    folded = torch.einsum("oiyx,ji->ojyx", weight[list(kept)], mapping)
    if narrow.uses_image_statistics:
        folded *= SPREAD / (folded.std((1, 2, 3), keepdim=True) + 1e-12)
    else:
        assert narrow.bias is not None
        narrow.bias.copy_(wide.bias + weight.sum((2, 3)) @ (y.mean(0) - x.mean(0) @ mapping))
    narrow.weight.copy_(folded.transpose(0, 1) if narrow.transposed else folded)
