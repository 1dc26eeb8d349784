"""Random changes to a batch of images in 0..1, on their device, each image with its own draw.

Changes come in named families, so that one which destroys the classes at hand can be left out. All draws are tensors
and nothing branches on them, which lets a CUDA graph record it; kornia's own samplers draw on the host.
"""

import math
from collections.abc import Callable, Collection

import kornia
import torch
from torch import Tensor
from torch.nn import functional as F

GEOMETRY = ("shift", "zoom", "turn", "warp", "flip")


def _uniform(x: Tensor, low: float, high: float, *shape: int) -> Tensor:
    return x.new_empty(len(x), *(shape or (1, 1, 1))).uniform_(low, high)


def _field(x: Tensor, cells: int, channels: int) -> Tensor:
    """Smooth noise from -1 to 1."""
    return F.interpolate(_uniform(x, -1, 1, channels, cells, cells), x.shape[2:], mode="bilinear", align_corners=True)


def sampling_grid(x: Tensor, families: Collection[str], strength: float = 1.0) -> Tensor:
    def draw(family: str, extent: float) -> Tensor:
        return _uniform(x, -extent * strength, extent * strength, 1, 1) * (family in families)

    height, width = x.shape[2:]
    zoom = draw("zoom", 0.28)
    across, down = (zoom + draw("zoom", 0.15)).exp(), zoom.exp()
    if "flip" in families:
        across = across * torch.where(_uniform(x, 0, 1, 1, 1) < 0.5, -1.0, 1.0)
    angle = draw("turn", math.radians(15))
    slant = angle + draw("turn", 0.25)
    u = ((torch.arange(width, device=x.device) + 0.5) * (2 / width) - 1).view(1, 1, -1)
    v = ((torch.arange(height, device=x.device) + 0.5) * (2 / height) - 1).view(1, -1, 1)
    columns = across * angle.cos() * u - down * slant.sin() * (height / width) * v + draw("shift", 0.2)
    rows = across * angle.sin() * (width / height) * u + down * slant.cos() * v + draw("shift", 0.2)
    grid = torch.stack([columns, rows], 1)
    if "warp" in families:
        grid = grid + _field(x, 5, 2) * _uniform(x, 0, 0.14 * strength)
    return grid.permute(0, 2, 3, 1)


def _tone(x: Tensor) -> Tensor:
    x = kornia.enhance.adjust_contrast_with_mean_subtraction(x, _uniform(x, -0.9, 0.7).exp())
    return kornia.enhance.adjust_brightness(x, _uniform(x, -0.25, 0.25))


def _colour(x: Tensor) -> Tensor:
    x = kornia.enhance.adjust_saturation_with_gray_subtraction(x, _uniform(x, -0.5, 1.5).clamp(min=0))
    return (x * _uniform(x, 0.75, 1.25, x.shape[1], 1, 1)).clamp(0, 1)


def _blur(x: Tensor) -> Tensor:
    taps = torch.exp(-(torch.arange(-2, 3, device=x.device) ** 2) / (2 * _uniform(x, 0.4, 1.3, 1) ** 2))
    return kornia.filters.filter2d(x, taps[:, :, None] * taps[:, None], "replicate", normalized=True)


def _stretched(x: Tensor) -> Tensor:
    low, high = x.amin((1, 2, 3), keepdim=True), x.amax((1, 2, 3), keepdim=True)
    return (x - low) / (high - low + 1e-3)


def _texture(x: Tensor) -> Tensor:
    """A random convolution (Xu et al., 2021). It keeps shapes, and changes colours, polarity and edges."""
    count, channels = x.shape[:2]
    mixed = (x.new_empty(count, channels, channels).normal_() @ (x.flatten(2) - 0.5)).view_as(x)
    kernel = x.new_empty(count, 3, 3).normal_() * _uniform(x, 0, 1, 1, 1) ** 2 * 0.6
    kernel[:, 1, 1] = 1
    filtered = _stretched(kornia.filters.filter2d(mixed, kernel, "replicate"))
    contrast = _uniform(x, 0.4, 1.3)
    return ((filtered - 0.5) * contrast + 0.5 + _uniform(x, -0.5, 0.5) * (1 - contrast).abs()).clamp(0, 1)


def _backdrop(x: Tensor) -> Tensor:
    """Repaint dark and light with colours that vary across the image, as uneven ground and lighting do."""
    patches = torch.sigmoid(_field(x, 4, 1) * _uniform(x, 1, 12) + _field(x, 12, 1) * _uniform(x, 0, 4))
    near, far, plain = _uniform(x, 0, 1, 3, x.shape[1], 1, 1).unbind(1)
    dark = near + (far - near) * patches * _uniform(x, 0, 1) + _field(x, 16, 1) * _uniform(x, 0, 0.15)
    light = torch.lerp(1 - dark, plain, _uniform(x, 0, 1) ** 2)
    return torch.lerp(dark, light, x).clamp(0, 1)


def _cutout(x: Tensor) -> Tensor:
    rows, columns = (
        (torch.linspace(0, 1, side, device=x.device) - _uniform(x, 0, 1, 1, 1)).abs() for side in x.shape[2:]
    )
    reach = _uniform(x, 0.08, 0.2, 1, 1)
    return torch.where((rows < reach)[..., None] & (columns < reach)[:, :, None], _uniform(x, 0, 1), x)


# Each with the share of a batch that it changes.
APPEARANCE: dict[str, tuple[Callable[[Tensor], Tensor], float]] = {
    "backdrop": (_backdrop, 0.2),
    "texture": (_texture, 0.4),
    "colour": (_colour, 0.3),
    "tone": (_tone, 0.5),
    "blur": (_blur, 0.2),
    "cutout": (_cutout, 0.4),
}
FAMILIES = (*GEOMETRY, *APPEARANCE)
# A pretrained backbone knows photos. Repainting them would only take that away.
FOR_PRETRAINED = ("shift", "zoom", "turn", "flip", "colour", "tone", "blur")


def augment(
    x: Tensor, families: Collection[str], strength: float = 1.0, always: bool = False
) -> tuple[Tensor, Tensor | None]:
    """The changed images, and the grid on which they were resampled."""
    grid = None
    with torch.autocast(x.device.type, enabled=False), torch.no_grad():
        if any(family in families for family in GEOMETRY):
            grid = sampling_grid(x, families, strength)
            x = F.grid_sample(x, grid, padding_mode="border", align_corners=False)
        for family, (change, share) in APPEARANCE.items():
            if family in families:
                chosen = torch.rand(len(x), device=x.device).argsort()[
                    : len(x) if always else math.ceil(share * len(x))
                ]
                x = x.index_copy(0, chosen, change(x[chosen]))
    return x, grid
