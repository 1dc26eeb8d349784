"""Training 3x3 convolutions on tiny maps with a quarter of the multiplications: F(4x4, 3x3) of Lavin and Gray (2016).

On a map this small, padding, cutting into tiles and transforming them are one matrix for each axis. Every step is then
a matrix product, and autograd gives both gradients the same saving.
"""

import functools

import torch
from torch import Tensor, nn

TILE, SPAN = 4, 6  # outputs and inputs along one side of a tile
POINTS = 0, 1, -1, 2, -0.5  # and infinity
LARGEST_SIDE, LEAST_IMAGES = 2 * TILE, 16  # beyond these, the transforms cost more than they save


@functools.cache
def _powers(count: int) -> Tensor:
    """Evaluates a polynomial of `count` coefficients at each point."""
    finite = torch.tensor(POINTS, dtype=torch.float64)[:, None] ** torch.arange(count)
    return torch.cat([finite, torch.eye(count, dtype=torch.float64)[-1:]])


@functools.cache
def _transforms(side: int) -> tuple[Tensor, Tensor]:
    """From pixels to (point, tile), and back."""
    tiles, inward, outward = -(-side // TILE), _powers(SPAN).inverse().T, _powers(TILE).T
    padded = torch.eye(tiles * TILE + 2, dtype=torch.float64)[:, 1 : side + 1]
    into = torch.einsum("ps,txs->ptx", inward, padded.unfold(0, SPAN, TILE)).flatten(0, 1)
    back = torch.einsum("op,tu->topu", outward, torch.eye(tiles, dtype=torch.float64)).reshape(tiles * TILE, -1)
    return into.float(), back[:side].float()


def _along_both(x: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """Of rows, columns and the rest."""
    x = (down @ x.flatten(1)).view(len(down), x.shape[1], -1)
    return across.expand(len(x), -1, -1).bmm(x)


def winograd(x: Tensor, weight: Tensor) -> Tensor:
    count, channels, height, width = x.shape
    (down, up), (across, back), taps = _transforms(height), _transforms(width), _powers(3).float()
    kernels = _along_both(weight.permute(2, 3, 1, 0), taps, taps).view(SPAN, 1, SPAN, channels, -1)
    tiles = _along_both(x.permute(2, 3, 0, 1), down, across).view(SPAN, len(down) // SPAN, SPAN, -1, channels)
    products = (tiles @ kernels).view(len(down), len(across), -1)
    y = (up @ back.expand(len(products), -1, -1).bmm(products).flatten(1)).view(height, width, count, -1)
    return y.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


class TinyConv2d(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        """GPUs, and processors with 16-bit products, are faster on the plain form."""
        if self.training and x.device.type == "cpu" and not torch.is_autocast_enabled("cpu"):
            plain = self.kernel_size == (3, 3) and self.stride == self.padding == (1, 1) and self.bias is None
            if plain and max(x.shape[2:]) <= LARGEST_SIDE and len(x) >= LEAST_IMAGES:
                return winograd(x, self.weight)
        return super().forward(x)
