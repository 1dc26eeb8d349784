"""The demo's two domains: six signs, filled and clean in one, and sketched on rough walls in the other."""

import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from cyca.data.images import Picture, encode
from cyca.files import write_whole

SIDE, SUPERSAMPLING = 32, 3


def _polar(radii: list[float], repeats: int) -> np.ndarray:
    angles = np.linspace(0, 2 * math.pi, len(radii) * repeats, endpoint=False)
    return np.tile(radii, repeats)[:, None] * np.stack([np.sin(angles), -np.cos(angles)], 1)


_ARM = [(-0.3, -1), (0.3, -1), (0.3, -0.3)]
OUTLINES = {
    "arrow": np.array([(0, -1), (0.85, 0), (0.3, 0), (0.3, 1), (-0.3, 1), (-0.3, 0), (-0.85, 0)]),
    "circle": _polar([0.9], 24),
    "cross": np.array([((point := complex(x, y) * 1j**turn).real, point.imag) for turn in range(4) for x, y in _ARM]),
    "square": 0.8 * np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]),
    "star": _polar([1.1, 0.45], 5),
    "triangle": _polar([1.1], 3) + np.array([0, 0.2]),
}


def draw_sign(name: str, weathered: bool, random: np.random.Generator) -> np.ndarray:
    angle, side = random.uniform(-0.3, 0.3), SIDE * SUPERSAMPLING
    turn = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    points = (
        OUTLINES[name] @ turn * random.uniform(0.27, 0.4) * (1 - 0.15 * weathered) + random.uniform(0.44, 0.56, 2)
    ) * side
    canvas = Image.new("L", (side, side))
    pen, corners = ImageDraw.Draw(canvas), [tuple(point) for point in points]
    if weathered:
        pen.line(corners + corners[:2], fill=255, width=int(random.integers(3, 6)), joint="curve")
        for _ in range(3):  # scratches
            pen.line(random.uniform(0, side, 4).tolist(), fill=int(random.uniform(80, 200)), width=3)
    else:
        pen.polygon(corners, fill=255)
    ink = np.asarray(canvas.reduce(SUPERSAMPLING))[..., None] / 255
    if weathered:
        y, x = np.mgrid[:SIDE, :SIDE, :1][:2]
        stripes = np.sin(x * random.uniform(-1.5, 1.5) + y * random.uniform(-1.5, 1.5))
        ground = random.uniform(140, 220, 3) + 30 * stripes + random.normal(0, 9, (SIDE, SIDE, 1))
        colour = random.uniform(10, 80, 3)
    else:
        ground, colour = random.uniform(0, 50, 3), random.uniform(150, 255, 3)
    return (ground + ink * (colour - ground)).clip(0, 255).astype(np.uint8)


def draw_domains(folder: Path, per_class: int = 200) -> tuple[Path, Path, Path]:
    """Clean signs in class folders, weathered ones in a heap, and more weathered ones in class folders to score on."""
    write_whole(folder / ".drawn", b"")
    random, names = np.random.default_rng(0), list(OUTLINES)
    parts = ("clean", per_class, True), ("weathered", per_class, False), ("weathered-test", per_class // 2, True)
    for part, count, sorted_by_class in parts:
        for index in range(count * len(names)):
            name = names[index % len(names)]
            pixels = draw_sign(name, part != "clean", random)
            path = folder / part / (name if sorted_by_class else "") / f"{index:04}.png"
            if not path.exists():
                write_whole(path, encode(Picture(pixels), "png"), durable=False)
    return folder / "clean", folder / "weathered", folder / "weathered-test"
