"""The demo's images: six signs, clean and weathered, and streets, by day and on a hazy evening."""

import itertools
import math
from pathlib import Path

import numpy as np
import PIL.Image
from PIL import ImageDraw

from cyca.io.files import write_whole
from cyca.io.images import Image, encode

SIDE, SUPERSAMPLING = 32, 3
STREET = 160, 96
# By day, and in the evening.
PAINTS = {
    "zenith": ((70, 140, 235), (150, 135, 175)),
    "horizon": ((185, 220, 250), (250, 195, 140)),
    "grass": ((90, 185, 70), (125, 115, 55)),
    "leaves": ((35, 135, 55), (80, 80, 45)),
    "wall": ((215, 205, 195), (215, 160, 125)),
    "window": ((60, 95, 140), (95, 70, 85)),
    "road": ((105, 105, 115), (110, 85, 80)),
    "line": ((245, 245, 245), (245, 205, 160)),
}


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
    canvas = PIL.Image.new("L", (side, side))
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
            path = folder / part / (name if sorted_by_class else "") / f"{index:04}.png"
            _save(path, draw_sign(name, part != "clean", random))
    return folder / "clean", folder / "weathered", folder / "weathered-test"


def draw_street(evening: bool, random: np.random.Generator) -> np.ndarray:
    (width, height), horizon = (side * SUPERSAMPLING for side in STREET), int(random.integers(150, 190))
    zenith, haze = (np.array(PAINTS[name][evening]) for name in ("zenith", "horizon"))
    sky = np.linspace(zenith, haze, horizon).astype(np.uint8)[:, None].repeat(width, 1)
    canvas = PIL.Image.new("RGB", (width, height), PAINTS["grass"][evening])
    canvas.paste(PIL.Image.fromarray(sky))
    pen, road = ImageDraw.Draw(canvas), horizon + 35

    def paint(name: str, spread: float = 0) -> tuple[int, ...]:
        return tuple(
            (PAINTS[name][evening] * (1 - random.uniform(0, spread) - random.uniform(0, spread / 2, 3))).astype(int)
        )

    for left in random.integers(-30, width, 5).tolist():
        columns, floors = random.integers(2, 6, 2).tolist()
        pen.rectangle((left, horizon - 24 * floors - 8, left + 20 * columns + 8, horizon + 4), paint("wall", 0.3))
        for x, y in itertools.product(range(columns), range(1, floors + 1)):
            pen.rectangle(
                (left + 20 * x + 9, horizon - 24 * y, left + 20 * x + 19, horizon - 24 * y + 12), paint("window")
            )
    for x, radius in random.integers((0, 14), (width, 28), (4, 2)).tolist():
        pen.line((x, horizon - 10, x, horizon + 22), paint("window"), 5)
        pen.circle((x, horizon - radius + 2), radius, paint("leaves", 0.2))
    pen.rectangle((0, road, width, height), paint("road", 0.1))
    for x in range(int(random.integers(-60, 0)), width, 70):
        pen.line((x, road + 42, x + 36, road + 42), paint("line"), 4)
    return np.asarray(canvas.reduce(SUPERSAMPLING))


def draw_streets(folder: Path, count: int = 100) -> tuple[Path, Path]:
    """No street is in both folders."""
    random, folders = np.random.default_rng(1), (folder / "day", folder / "evening")
    for (evening, part), index in itertools.product(enumerate(folders), range(count)):
        _save(part / f"{index:04}.png", draw_street(bool(evening), random))
    return folders


def _save(path: Path, pixels: np.ndarray) -> None:
    if not path.exists():
        write_whole(path, encode(Image(pixels), "png"), durable=False)
