"""To a network, a volume is a set of slices, and a large raster a set of tiles."""

import contextlib
import functools
import itertools
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from cyca.data.layout import Layout, Sample
from cyca.errors import CycaError
from cyca.io import scans
from cyca.io.formats import held
from cyca.io.formats.image import as_labels
from cyca.io.held_files import HeldFile, Spool
from cyca.io.scans.base import WHOLE, Scan, Window
from cyca.runtime.progress import progress
from cyca.runtime.threads import in_threads

log = logging.getLogger(__name__)
TILE = 512
LEAST_DATA = 0.5  # of a tile


def in_slices(layout: Layout, quiet: bool = False) -> Layout:
    """With its volumes and large rasters taken apart. What comes from one gets the same `volume`."""
    if not any(scans.may_be_scan(sample.path) for sample in layout.samples):
        return layout
    places: list[Any] = []
    spool, samples, unreadable = Spool(), [], list(layout.unreadable)
    with progress("Opening scans", len(layout.samples)) as advance:
        for done, (sample, found) in enumerate(
            zip(layout.samples, in_threads(functools.partial(_parts, spool), layout.samples), strict=True), 1
        ):
            if isinstance(found, CycaError):
                unreadable.append((sample.path, str(found)))
            else:
                samples += found[0]
                places += [(found[0][0].volume, *found[1])] if found[0] and found[1] else []
            advance(done)
    if not quiet and (held_count := sum(isinstance(sample.path, HeldFile) for sample in samples)):
        log.info("Its volumes and large rasters give %d slices and tiles.", held_count)
    if sheets := _sheets(places):
        samples = [replace(sample, volume=sheets.get(sample.volume, sample.volume)) for sample in samples]
    return replace(layout, samples=samples, unreadable=unreadable)


def _parts(spool: Spool, sample: Sample) -> tuple[list[Sample], Any] | CycaError:
    """Also the scan's place on the map."""
    if isinstance(sample.path, HeldFile) or (kind := scans.format_of(sample.path)) is None:
        return [sample], None
    try:
        with scans.open_scan(sample.path, kind) as scan:
            sample = replace(sample, volume=scan.series or sample.path)
            if scan.count == 1 and not scan.is_windowed:
                return [sample], scan.place
            with _mask_of(sample, scan) as mask:
                parts = _tiles(sample, scan, mask) if scan.is_windowed else _slices(sample, scan, mask, spool)
                return list(parts), scan.place
    except CycaError as error:
        return error


@contextlib.contextmanager
def _mask_of(sample: Sample, scan: Scan) -> Iterator[Scan | None]:
    if sample.mask is None:
        yield None
        return
    if (kind := scans.format_of(sample.mask)) is None:
        raise CycaError(f"its mask {sample.mask} is a plain picture. Save it as a volume or raster like this one.")
    with scans.open_scan(sample.mask, kind, as_stored=True) as mask:
        if (mask.count, mask.size) != (scan.count, scan.size):
            sizes = ("x".join(map(str, (*one.size[::-1], one.count))) for one in (scan, mask))
            raise CycaError(
                "it is {}, and its mask {} is {}. Give them one grid.".format(next(sizes), sample.mask, *sizes)
            )
        yield mask


def _content(scan: Scan, index: int, window: Window, is_mask: bool) -> bytes:
    image = scan.image_of(scan.read(index, window))
    return held.write(as_labels(image) if is_mask else image)


def _named(sample: Sample, mark: str, image: Any, mask: Any) -> Sample:
    """`image` and `mask` make a held file of a name."""
    return replace(
        sample,
        path=image(sample.path + mark),
        relative=sample.relative + mark,
        mask=sample.mask and mask(sample.mask + mark),
    )


def _slices(sample: Sample, scan: Scan, mask: Any, spool: Spool) -> Iterator[Sample]:
    """They are unpacked once, since a compressed volume can only be read whole."""
    for index in range(scan.count):
        image, labels = (
            lambda name, one=one, index=index: spool.hold(name, _content(one, index, WHOLE, one is mask))
            for one in (scan, mask)
        )
        yield _named(sample, f"@{index}", image, labels)


def _tiles(sample: Sample, scan: Scan, mask: Any) -> Iterator[Sample]:
    """They are read when they are needed. Those at the edges overlap their neighbours, so that all have one size."""
    sides = [min(TILE, side) for side in scan.size]
    for ends in scan.windows(TILE):
        rows, columns = window = tuple(slice(end.stop - side, end.stop) for end, side in zip(ends, sides, strict=True))
        if (gaps := scan.read(0, (rows, columns)).gaps) is None or gaps.all(2).mean() <= 1 - LEAST_DATA:
            image, labels = (
                functools.partial(
                    HeldFile, read=functools.partial(_tile, path, one and one.format, window, one is mask)
                )
                for path, one in ((sample.path, scan), (sample.mask, mask))
            )
            yield _named(sample, f"@{columns.start},{rows.start}", image, labels)


def _tile(path: Any, kind: Any, window: Any, is_mask: bool) -> bytes:
    with scans.open_scan(path, kind, is_mask) as scan:
        return _content(scan, 0, window, is_mask)


def _sheets(places: Sequence[tuple[Any, str, tuple[float, ...]]]) -> dict[Any, str]:
    """Files that touch or overlap on the map were cut from one raster. Each gets the name of one of them."""
    first: dict[Any, Any] = {name: name for name, _, _ in places}

    def root(name: Any) -> str:
        while first[name] != name:
            first[name] = first[first[name]]
            name = first[name]
        return name

    cell = max((max(right - left, top - bottom) for _, _, (left, bottom, right, top) in places), default=0) + 2
    near: dict[tuple, dict] = defaultdict(dict)
    for name, grid, (left, bottom, right, top) in places:
        column, row = left // cell, bottom // cell
        for across, down in itertools.product((-1, 0, 1), repeat=2):
            for box, other in near.get((grid, column + across, row + down), {}).items():
                if max(box[0] - right, left - box[2], box[1] - top, bottom - box[3]) < 1:
                    first[root(name)] = root(other)
        near[grid, column, row][left, bottom, right, top] = name
    return {name: root(name) for name in first}
