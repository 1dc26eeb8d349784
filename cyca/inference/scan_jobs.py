"""Making one scan from another, a slice or a window at a time, in its own type and with its own metadata."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np

from cyca.errors import CycaError, explain, is_out_of_memory
from cyca.inference.folder_jobs import Job, Record
from cyca.inference.pipeline import attempt, stream
from cyca.io import scans
from cyca.io.formats.faults import without_remarks
from cyca.io.levels import AnyRange, ends
from cyca.io.scans.base import WHOLE, Piece, Plane, Scan, Storage, Window
from cyca.runtime.progress import progress

log = logging.getLogger(__name__)
LEAST_LEVELS = 64  # that a type must have within a range, to hold it


def with_scans(
    on_scan: Callable[[Job, str], Record],
    jobs: list[Job],
    processor: Any,
    kind_of: Callable[[Job], str | None] = lambda job: scans.format_of(job.sample.path),
) -> Generator[tuple[Job, object]]:
    """As `stream`, but each scan goes to `on_scan` with its format."""
    for kind, some in itertools.groupby(jobs, kind_of):
        if kind is None:
            yield from stream(some, processor)
        else:
            yield from ((job, attempt(on_scan, job, kind)) for job in some)


def pieces_of(scan: Scan, work: Callable[[int, Plane], np.ndarray], side: int, margin: int) -> Iterator[Piece]:
    """What `work` makes of each slice. A large raster is cut into windows of `side`, each seen with a `margin`."""
    places = list(itertools.product(range(scan.count), scan.windows(side) if scan.is_windowed else [WHOLE]))
    shown = (
        progress("Slices and windows", len(places)) if len(places) > 1 else contextlib.nullcontext(lambda done: None)
    )
    with shown as advance:
        for done, (index, window) in enumerate(places, 1):
            seen, inner = _widened(window, scan.size, side, margin) if scan.is_windowed else (WHOLE, WHOLE)
            yield index, window, work(index, scan.read(index, seen))[inner]
            advance(done)


def _widened(window: Window, size: tuple[int, int], side: int, margin: int) -> tuple[Any, Any]:
    """Also where the window lies in that. Starts stay multiples of the margin, so that strides fall alike in all."""
    seen, inner = [], []
    for part, extent in zip(window, size, strict=True):
        start = max(min(part.start - margin, (extent - side - margin) // margin * margin), 0)
        seen.append(slice(start, min(start + side + 2 * margin, extent)))
        inner.append(slice(part.start - start, part.stop - start))
    return tuple(seen), tuple(inner)


def writing(write: Callable[[str], object]) -> Callable[[str], None]:
    """A library's complaint about one file's metadata fails that file alone."""

    def guarded(path: str) -> None:
        try:
            with without_remarks():
                write(path)
        except Exception as error:
            if isinstance(error, CycaError) or is_out_of_memory(error) or getattr(error, "errno", None):
                raise
            raise CycaError(
                f"it cannot be written ({explain(error)[:200]}). Check the file, and the room on disk."
            ) from None

    return guarded


def holds(storage: Storage, levels: AnyRange) -> bool:
    """Whether a type is wide and fine enough for a range."""
    low, span = ends(levels)
    slope, intercept = (np.resize(one, len(low)) for one in (storage.slope, storage.intercept))
    first, last = np.sort([(one - intercept) / slope for one in (low, low + span)], 0)
    (least, most), slack = storage.limits, (last - first) / 100
    fits = bool((first + slack >= least).all() and (last - slack <= most).all())
    return fits and (storage.dtype.kind == "f" or bool((last - first).max() >= LEAST_LEVELS))


class Storing:
    """Brings changes into a scan's type. What is not changed comes back to the bit, and so do the gaps."""

    def __init__(self, storage: Storage | None = None) -> None:
        """`storage` is one that takes the place of the scan's own."""
        self.storage, self.saturated = storage, 0

    def changed(self, plane: Plane, change: np.ndarray) -> np.ndarray:
        """`change` is in the values' unit. Bands beyond its own stay as they are."""
        if (extra := plane.stored.shape[2] - change.shape[2]) > 0:
            change = np.pad(change, [(0, 0), (0, 0), (0, extra)])
        if self.storage:
            return self.replaced(plane, plane.storage.values(plane.stored) + change)
        change = change if plane.gaps is None else np.where(plane.gaps, 0, change)
        steps = change / np.float32(plane.storage.slope)
        wide = np.result_type(plane.stored.dtype, np.float32)
        stored = self._fitted(
            plane.stored.astype(wide) + (steps if plane.stored.dtype.kind == "f" else np.rint(steps)), plane.storage
        )
        np.copyto(stored, plane.stored, where=change == 0)
        return stored

    def replaced(self, plane: Plane, values: np.ndarray) -> np.ndarray:
        """They may have another number of bands."""
        storage = self.storage or plane.storage
        alike = values.shape == plane.stored.shape
        slope, intercept = (one if alike else np.ravel(one)[0] for one in (storage.slope, storage.intercept))
        gaps = plane.gaps if alike or plane.gaps is None else plane.gaps.all(2, keepdims=True)
        stored = self._fitted(
            (values if gaps is None else np.where(gaps, intercept, values)) / slope - intercept / slope, storage
        )
        if gaps is not None:
            mark = storage.no_data if storage.no_data is not None else np.nan if storage.dtype.kind == "f" else 0
            np.copyto(stored, mark, "unsafe", where=gaps)
        return stored

    def _fitted(self, exact: np.ndarray, storage: Storage) -> np.ndarray:
        """No value with data may land on the one that marks a gap."""
        (least, most), mark = storage.limits, storage.no_data
        if storage.dtype.kind == "f":
            with np.errstate(over="ignore"):
                stored = exact.clip(least, most).astype(storage.dtype)
            return (
                stored
                if mark is None
                else np.where(stored == mark, np.nextafter(stored, stored.dtype.type(mark <= 0)), stored)
            )
        exact = np.rint(exact)
        self.saturated += int(np.count_nonzero((exact < least - 1) | (exact > most + 1)))
        stored = exact.clip(least, most, out=exact).astype(storage.dtype)
        if mark is not None and least <= mark <= most:
            stored[stored == mark] = mark + 1 if mark < most else mark - 1
        return stored

    def report(self, path: str) -> None:
        if self.saturated:
            log.warning("%s: %d new values lay beyond what its type holds, and are at its limit.", path, self.saturated)
