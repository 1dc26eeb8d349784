"""Following boxes, polygons and points through a change of an image's geometry."""

import functools

import numpy as np

LEAST_VISIBLE = 0.2  # of an object's area, or it is left out
EDGE_STEP = 0.04  # of the image. Longer edges are cut up, since a warp bends them.
ROUNDS = 40


class Warp:
    """Points are [N, 2] rows of x and y, in widths and heights of the image."""

    def __init__(self, grid: np.ndarray) -> None:
        """`grid` is HW2: where each new pixel comes from, in -1..1 as `grid_sample` takes it."""
        self.sources, self.size = (grid.astype(np.float64) + 1) / 2, grid.shape[:2]

    @functools.cached_property
    def _affine(self) -> np.ndarray:
        """The [3, 2] matrix that comes nearest to it."""
        rows, columns = np.meshgrid(*(np.linspace(0, side - 1, 9).astype(int) for side in self.size), indexing="ij")
        places = (np.dstack([columns, rows]).reshape(-1, 2) + 0.5) / self.size[::-1]
        return np.linalg.lstsq(np.c_[places, np.ones(len(places))], self.sources[rows, columns].reshape(-1, 2))[0]

    def _source_of(self, places: np.ndarray) -> np.ndarray:
        last = np.array(self.size[::-1]) - 1
        cells = (places * (last + 1) - 0.5).clip(0, last)
        (left, top), (across, down) = (low := cells.astype(int)).T, (cells - low).T[..., None]
        right, bottom = np.minimum(low + 1, last).T
        above, below = (self.sources[y, left] * (1 - across) + self.sources[y, right] * across for y in (top, bottom))
        return above * (1 - down) + below * down + (places - (cells + 0.5) / (last + 1)) @ self._affine[:2]

    def points(self, points: np.ndarray) -> np.ndarray:
        inverse = np.linalg.pinv(self._affine[:2])
        places = (points - self._affine[2]) @ inverse
        for _ in range(ROUNDS):
            if np.abs(miss := points - self._source_of(places)).max(initial=0) < 1e-5:
                break
            places += 0.8 * miss @ inverse
        return places

    def outlines(self, polygons: list[np.ndarray]) -> list[np.ndarray]:
        """Of one object, cut to the image. There are none if too little of it is left."""
        moved = [self.points(_subdivided(polygon.clip(0, 1))) for polygon in polygons]
        kept = [inside for polygon in moved if len(inside := _clipped(polygon)) >= 3]
        return kept if sum(map(area, kept)) > LEAST_VISIBLE * sum(map(area, moved)) else []

    def box(self, box: np.ndarray) -> np.ndarray | None:
        """As left, top, right and bottom."""
        outlines = self.outlines([box[[0, 1, 2, 1, 2, 3, 0, 3]].reshape(4, 2)])
        return bounds(outlines) if outlines else None

    def keypoints(self, points: np.ndarray) -> np.ndarray:
        """Rows may end in a visibility. Those that are unlabelled or leave the image are all zeros."""
        moved = np.c_[self.points(points[:, :2]), points[:, 2:]]
        is_labelled = points[:, 2] > 0 if points.shape[1] > 2 else points.any(1)
        return np.where((is_labelled & (np.abs(moved[:, :2] - 0.5) <= 0.5).all(1))[:, None], moved, 0)

    def mask(self, mask: np.ndarray) -> np.ndarray:
        columns, rows = np.moveaxis((self.sources * mask.shape[::-1]).astype(int), -1, 0)
        inside = (np.abs(self.sources - 0.5) < 0.5).all(2)
        return mask[rows * inside, columns * inside] * inside


def bounds(polygons: list[np.ndarray]) -> np.ndarray:
    points = np.concatenate(polygons)
    return np.r_[points.min(0), points.max(0)]


def area(polygon: np.ndarray) -> float:
    x, y = polygon.T
    return abs(float(x @ np.roll(y, -1) - y @ np.roll(x, -1))) / 2


def _subdivided(polygon: np.ndarray) -> np.ndarray:
    edges = np.roll(polygon, -1, 0) - polygon
    counts = (np.abs(edges).max(1) // EDGE_STEP).astype(int) + 1
    shares = np.concatenate([np.arange(count) / count for count in counts])
    return polygon.repeat(counts, 0) + edges.repeat(counts, 0) * shares[:, None]


def _clipped(polygon: np.ndarray) -> np.ndarray:
    """To the unit square, one side at a time (Sutherland and Hodgman, 1974)."""
    for axis, side in (0, 0), (0, 1), (1, 0), (1, 1):
        depth = (polygon[:, axis] - side) * (1 - 2 * side)
        following, next_depth = np.roll(polygon, -1, 0), np.roll(depth, -1)
        crosses = (depth >= 0) != (next_depth >= 0)
        crossing = polygon + (following - polygon) * (depth / np.where(crosses, depth - next_depth, 1))[:, None]
        polygon = np.stack([polygon, crossing], 1)[np.c_[depth >= 0, crosses]]
    return polygon.clip(0, 1)
