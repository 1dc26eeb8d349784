"""To a network, a volume is a set of slices, and a large raster a set of tiles."""

import contextlib
import functools
import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from cyca.data.layout import Layout, Sample
from cyca.data.mask_files import decode_mask
from cyca.errors import CycaError
from cyca.io import scans
from cyca.io.formats import held
from cyca.io.formats.image import as_labels
from cyca.io.held_files import HeldFile, Spool
from cyca.io.images import Image, read_file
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
                parts = (_tiles if scan.is_windowed else _slices)(sample, scan, mask, spool)
                return list(parts), scan.place
    except CycaError as error:
        return error


@contextlib.contextmanager
def _mask_of(sample: Sample, scan: Scan) -> Iterator[Callable[[int, Window], Image] | None]:
    """What reads a part of it."""
    if sample.mask is None:
        yield None
    elif kind := scans.format_of(sample.mask):
        with scans.open_scan(sample.mask, kind, as_stored=True) as mask:
            if mask.directions != scan.directions:  # either the array or the affine may be the one to trust
                raise CycaError(
                    f"its mask {sample.mask} lies another way. Save it with this volume's affine and format."
                )
            _check_grids(scan, sample.mask, mask.count, mask.size)
            yield lambda index, window: as_labels(mask.image_of(mask.read(index, window)))
    else:
        picture = decode_mask(read_file(sample.mask))
        _check_grids(scan, sample.mask, 1, picture.pixels.shape[:2])
        yield lambda index, window: Image(picture.pixels[window], palette=picture.palette)


def _check_grids(scan: Scan, mask: str, count: int, size: tuple[int, ...]) -> None:
    if (count, size) != (scan.count, scan.size):
        own, other = (
            f"{width}x{height}x{slices}" for slices, (height, width) in ((scan.count, scan.size), (count, size))
        )
        raise CycaError(f"it is {own}, and its mask {mask} is {other}. Give them one grid.")


def _part(sample: Sample, image: HeldFile, labels: Image | None, spool: Spool) -> Sample:
    mark = image.removeprefix(sample.path)
    mask = None if labels is None else spool.hold(f"{sample.mask}{mark}", held.write(labels))
    return replace(sample, path=image, relative=sample.relative + mark, mask=mask)


def _slices(sample: Sample, scan: Scan, mask: Any, spool: Spool) -> Iterator[Sample]:
    """They are unpacked once, since a compressed volume can only be read whole."""
    for index in range(scan.count):
        image = spool.hold(f"{sample.path}@{index}", held.write(scan.image_of(scan.read(index))))
        yield _part(sample, image, mask and mask(index, WHOLE), spool)


def _tiles(sample: Sample, scan: Scan, mask: Any, spool: Spool) -> Iterator[Sample]:
    """They are read when they are needed. Those at the edges overlap their neighbours, so that all have one size."""
    for ends in scan.windows(TILE):
        rows, columns = (slice(max(end.stop - TILE, 0), end.stop) for end in ends)
        if (gaps := scan.read(0, (rows, columns)).gaps) is None or gaps.all(2).mean() <= 1 - LEAST_DATA:
            read = functools.partial(_tile, sample.path, scan.format, (rows, columns))
            image = HeldFile(f"{sample.path}@{columns.start},{rows.start}", read)
            yield _part(sample, image, mask and mask(0, (rows, columns)), spool)


def _tile(path: str, kind: str, window: Window) -> bytes:
    with scans.open_scan(path, kind) as scan:
        return held.write(scan.image_of(scan.read(0, window)))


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
