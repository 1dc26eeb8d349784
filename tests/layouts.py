"""Tiny datasets in the shapes of well-known ones."""

import numpy as np
from helpers import photo, save
from PIL import Image, ImageDraw

SIDE = 32
COLOURS = (0, 0, 0), (250, 50, 83), (51, 221, 255)


def regions(seed, values=(0, 1, 2), dtype=np.uint8):
    """A box over a quarter of the pixels and, given a third value, a bar over an eighth."""
    (top, left), ids = np.random.default_rng(seed).integers(1, 11, 2), np.zeros((SIDE, SIDE), int)
    ids[top : top + 16, left : left + 16], ids[-4:] = 1, 2 * (len(values) > 2)
    return np.array(values, dtype)[ids]


def scene(seed):
    """A photo that shows the box of `regions`."""
    return photo(SIDE, SIDE, seed=seed) // 3 + regions(seed, (10, 150))[..., None]


def unrelated(seed):
    return photo(SIDE, SIDE, seed=seed + 100)


def binary(seed):
    return regions(seed, (0, 255))


def coloured(seed):
    return regions(seed, COLOURS)


def depth(seed):
    return photo(SIDE, SIDE, 1, seed).astype(np.uint16) * 100


def aperture(seed):
    y, x = np.mgrid[:SIDE, :SIDE] - SIDE / 2
    return (np.hypot(y, x) < 15).astype(np.uint8) * 255


def stroke(seed, smooth=True):
    """A scribble like a handwritten digit, or like a binary scan."""
    image, points = (
        Image.new("L", (4 * SIDE, 4 * SIDE)),
        np.random.default_rng(seed).integers(20, 108, 2 * (2 + seed % 4)),
    )
    ImageDraw.Draw(image).line(points.tolist(), 255, 12)
    return np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BOX if smooth else Image.Resampling.NEAREST))


def draw(pattern, make=unrelated, seeds=range(4), **options):
    """`pattern` has {0} where the number goes, or {1} for a word."""
    words = "ash", "birch", "cedar", "elm", "fir", "oak", "pine", "yew"
    return [str(save(f"d/{pattern}".format(seed, words[seed % 8]), make(seed), **options)) for seed in seeds]
