"""Losses that give the light generator the target's look, and keep it clean."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cyca.io.pixels import resize_image
from cyca.models.decoder import pooled
from cyca.models.ops import details

Texture = Callable[[Tensor], Tensor]  # images in 0..1, to maps of how strongly each of some patterns shows
MOST_STEEPENING, MOST_DARKENING = 2.0, 0.4
WHOLE_IMAGE = 10  # its weight beside the regions'


def _plain_texture(x: Tensor) -> Tensor:
    return details(resize_image(x, 1, x.shape[2:])).abs()


class Moments(nn.Module):
    """Holds each kind of region to the real images' mean colour, and those and the whole image to their texture.

    A discriminator alone circles around these for thousands of steps. One batch shows too little, so the gaps are
    running ones, and a batch only says which way closes them.
    """

    sums: Tensor

    def __init__(self, channels: int, kinds: int, texture: Texture | None) -> None:
        super().__init__()
        self.channels, self._texture = channels, [texture or _plain_texture]  # in a list, since it is not ours to train
        patterns = getattr(texture, "width", 2)
        self.register_buffer("sums", torch.zeros(2, kinds + 1, 1 + channels + 2 * patterns))

    def forward(self, fake: Tensor, fake_map: Tensor, real: Tensor, real_map: Tensor, shared: Tensor) -> Tensor:
        made, wanted = self._sums(fake, fake_map), self._sums(real, real_map)
        self.sums.lerp_(torch.stack([made.detach(), wanted]), 0.25)
        ours, theirs = self.sums[..., 1:] / (self.sums[..., :1] + 1e-4)
        scale = (ours + theirs) / 2 + 0.03 * theirs[-1, self.channels :].mean() + 1e-3
        scale[:, : self.channels] = 0.3
        counted = torch.cat([shared, shared.new_ones(1)])[:, None] * (self.sums[..., :1] > 1e-3).all(0)
        gaps = ((ours - theirs) / scale).clamp(-1, 1) * counted
        pulls = gaps / scale * made[:, 1:] / (self.sums[0, :, :1] + 0.05)
        # The last kind is the whole image. Its colour depends on what it shows, and is left free.
        pull = (
            pulls[:-1, : self.channels].mean()
            + pulls[:-1, self.channels :].mean()
            + WHOLE_IMAGE * pulls[-1, self.channels :].mean()
        )
        return pull - pull.detach() + gaps.square().mean()

    def _sums(self, x: Tensor, regions: Tensor) -> Tensor:
        texture = self._texture[0]((x + 1) / 2)
        parts = x, texture, texture * texture
        cells = torch.cat([pooled(part, regions.shape[1:]).float() for part in parts], 1)
        cells = F.pad(cells.movedim(1, -1).flatten(0, 2), (1, 0), value=1)
        members = regions.flatten() == torch.arange(self.sums.shape[1], device=x.device)[:, None]
        members[-1] = True
        with torch.autocast(x.device.type, enabled=False):
            return members.float() @ cells / len(cells)


def blemishes(x: Tensor, fake: Tensor) -> Tensor:
    """Slopes where the input has none or the opposite one, as in halos and blotches, and shadows crushed to black."""
    excesses = []
    for scale in 4, 3:
        x, fake = F.avg_pool2d(x, scale), F.avg_pool2d(fake, scale)
        for axis in 2, 3:
            given, made = x.diff(dim=axis), fake.diff(dim=axis)
            steeper = made.abs() - MOST_STEEPENING * given.abs().amax(1, keepdim=True)
            reversed_ = -given.mean(1).sign() * made.mean(1)
            excesses.append(steeper.relu().mean() + reversed_.relu().mean())
    floor = (MOST_DARKENING * (x.mean(1) + 1)).clamp(max=0.2) - 1
    return torch.stack(excesses).mean() + (floor - fake.mean(1)).relu().mean() / 5
