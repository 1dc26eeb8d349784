"""Which number types a device offers, and whether a generator can afford them."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cyca.errors import UsageError
from cyca.runtime.devices import cpu_has_bfloat16, cpu_has_int16, cpu_has_vnni

# The promise is 45 dB. Whole frames lie up to 4 dB below the small pictures that are checked, and up to 9 dB in int8,
# whose steps grow with a frame's rare peaks.
REQUIRED_PSNR = {"int8": 54.0, "int16": 49.0, "bfloat16": 49.0, "float16": 49.0}


def precisions(device: torch.device) -> list[str]:
    """Fastest first, on most processors."""
    if device.type == "cpu":
        return ["int16"] * cpu_has_int16() + ["int8"] * cpu_has_vnni() + ["bfloat16"] * cpu_has_bfloat16() + ["float32"]
    return ["float16", "float32"] if device.type == "cuda" else ["float32"]


def float_type(precision: str, device: torch.device) -> torch.dtype:
    """The type of the values between layers."""
    offered = [*precisions(device), *{"cuda": ["bfloat16"], "mps": ["float16"]}.get(device.type, [])]
    if precision not in offered:
        raise UsageError(
            f"--precision: this {device.type} has no fast {precision}. Choose from auto, {', '.join(offered)}."
        )
    if precision == "int8":
        return torch.bfloat16 if cpu_has_bfloat16() else torch.float32
    return torch.float32 if precision == "int16" else getattr(torch, precision)


def psnr(image: Tensor, reference: Tensor) -> float:
    """In dB, between images in [-1, 1]. NaN counts as the worst."""
    error = (image - reference).square().mean().nan_to_num(4.0).item()
    return 10 * math.log10(4 / max(error, 1e-20))


def probe_image(height: int, width: int) -> Tensor:
    """A fixed NHWC uint8 picture with a photo's statistics: a clear sky over overlapping, textured shapes."""
    random = torch.Generator().manual_seed(0)
    y, x = torch.meshgrid(torch.linspace(0, 1, height), torch.linspace(0, 1, width), indexing="ij")
    image = torch.tensor([0.65, 0.75, 0.9]).view(3, 1, 1) + 0.2 * y
    for left, top, size, grey, *tint in torch.rand(120, 7, generator=random).tolist():
        inside = ((x - left).abs() < 0.01 / (size + 0.06)) & ((y - 0.4 - 0.6 * top).abs() < 0.01 / (size**2 + 0.06))
        image = torch.where(inside, 0.6 * grey + 0.2 * torch.tensor(tint).view(3, 1, 1), image)
    for cells in 8, 32, 128:
        texture = F.interpolate(torch.randn(1, 1, cells, cells, generator=random), (height, width), mode="bilinear")
        image = image + texture[0] * (0.003 + 0.04 * y * y)
    return (image.clamp(0, 1) * 255).round().byte().permute(1, 2, 0)[None].contiguous()


def thumbnail(pixels: np.ndarray) -> Tensor:
    step = -(-max(pixels.shape[:2]) // 160)
    return torch.from_numpy(pixels[None, ::step, ::step].copy())


def suits(precision: str, pixels: np.ndarray) -> bool:
    """Rounding errors do not average out in tiny images, nor in drawings, scans and noiseless gradients."""
    if pixels.shape[0] * pixels.shape[1] < {"int8": 128, "int16": 64, "bfloat16": 64}.get(precision, 0) ** 2:
        return False
    if precision != "int8":
        return True
    step = max(min(pixels.shape[:2]) // 32, 1)
    sample = pixels[:-1:step, :-1:step]
    neighbours = pixels[1::step, :-1:step], pixels[:-1:step, 1::step]
    return all(np.count_nonzero(sample == other) <= 0.8 * sample.size for other in neighbours)
