"""Which images a command works on: --src, --masks, --files-from, --include, --exclude and the split."""

import logging
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from cyca.config.options import STANDARD_STREAM, PathLike
from cyca.data.boxes.drawing import with_boxes_as_masks
from cyca.data.discovery.annotations import image_stem
from cyca.data.discovery.recognition import recognise
from cyca.data.discovery.summary import in_one_line, splits_of
from cyca.data.layout import Layout, Sample, from_paths, matches
from cyca.data.slices import in_slices
from cyca.errors import CycaError, UsageError
from cyca.io.files import as_path
from cyca.io.held_files import Spool
from cyca.io.images import is_image
from cyca.io.videos import is_video, require_library
from cyca.runtime.progress import progress

log = logging.getLogger(__name__)
MOST_FRAMES = 1000  # from all of a target's videos together, but for one from each
FilesFrom = PathLike | Iterable[PathLike]


def select(
    src: Path | None,
    files_from: FilesFrom | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    without: Path | None = None,
    option: str = "--src",
    masks: PathLike | None = None,
    splits: Sequence[str] = (),
    whole: bool = False,
) -> Layout:
    """Of a dataset that holds several splits, the first of `splits` that is there is taken. Says what was read.

    Unless the files are wanted `whole`, volumes and large rasters are taken apart, and boxes are drawn as masks.
    """
    if src is not None:
        layout = narrowed(recognise(src, option, without, masks), files_from, include, exclude, without)
    elif files_from is None:
        raise UsageError("Name the images with --src or --files-from.")
    elif masks is not None and str(masks).lower() != "none":
        raise UsageError("--masks goes with --src. Name the images' folder with that, beside --files-from.")
    else:
        layout = narrowed(from_paths(_images_in(files_from, without), Path()), None, include, exclude)
    layout.src, present = src or Path(), splits_of(layout)
    split = next((split for split in splits if split in present), None) if len(present) > 1 else None
    if split:
        layout = _only(
            layout, [sample for sample in layout.samples if sample.split == split], f"images outside the {split} split"
        )
    _refuse_doubts(layout, option, needs_labels=bool(splits) and option == "--src")
    source, named = (src, option) if src else ("the list", "--files-from")
    log.info("%s: %s", named, in_one_line(layout, str(source), split, with_labels=option != "--tgt"))
    if not whole:
        layout = in_slices(with_boxes_as_masks(layout) if splits and option == "--src" else layout)
    return _with_frames(layout) if option == "--tgt" else layout


def _with_frames(layout: Layout) -> Layout:
    """In place of its videos."""
    if not (videos := [sample for sample in layout.samples if is_video(sample.path)]):
        return layout
    samples = [sample for sample in layout.samples if not is_video(sample.path)]
    require_library()
    from cyca.io.videos.stills import stills

    spool, others = Spool(), len(samples)
    with progress("Taking frames from videos", len(videos)) as advance:
        for done, video in enumerate(videos, 1):
            try:
                found = stills(video.path, max(MOST_FRAMES // len(videos), 1), spool)
                samples += [Sample(one, video.relative + one.removeprefix(video.path)) for one in found]
            except CycaError as error:
                raise CycaError(f"--tgt: {video.path}: {error}") from None
            advance(done)
    log.info("--tgt: took %d frames from its videos.", len(samples) - others)
    return replace(layout, samples=samples)


def narrowed(
    layout: Layout,
    files_from: FilesFrom | None,
    include: Sequence[str],
    exclude: Sequence[str] = (),
    without: Path | None = None,
) -> Layout:
    """The part of a layout that a list of files and some patterns leave."""
    if files_from is not None:
        layout = _listed(layout, _images_in(files_from, without))
    if not include and not exclude:
        return layout
    chosen = [
        sample
        for sample in layout.samples
        if (not include or matches(sample, include)) and not matches(sample, exclude)
    ]
    if layout.samples and not chosen:
        raise CycaError(
            f"--include and --exclude leave no images. Patterns apply to paths like {layout.samples[0].relative}."
        )
    sidecars = [sample for sample in layout.sidecars if not matches(sample, exclude)]
    gone = {sample.path for sample in layout.sidecars} - {sample.path for sample in sidecars}
    chosen = [replace(sample, mask=None) if sample.mask in gone else sample for sample in chosen]
    return _only(replace(layout, sidecars=sidecars), chosen, "images ruled out by --include or --exclude")


def _only(layout: Layout, chosen: list[Sample], reason: str) -> Layout:
    """Only these images, without the masks and annotations of the others."""
    paths = {sample.path for sample in chosen} | {sample.mask for sample in chosen}
    dropped = {image_stem(sample.relative) for sample in layout.samples} - {
        image_stem(sample.relative) for sample in chosen
    }

    def stays(sample: Sample) -> bool:
        owner = layout.owners.get(sample.path)
        return sample.path in paths or (owner in paths if owner else image_stem(sample.relative) not in dropped)

    left_out = layout.left_out | {reason: len(layout.samples) - len(chosen)}
    return replace(layout, samples=chosen, sidecars=list(filter(stays, layout.sidecars)), left_out=left_out)


def _refuse_doubts(layout: Layout, option: str, needs_labels: bool) -> None:
    paths = {sample.path for sample in (*layout.samples, *layout.sidecars)} if layout.doubts else set()
    for doubt in layout.doubts:
        if (needs_labels or not doubt.about_labels) and paths & doubt.one and paths & doubt.other:
            remedy = doubt.remedy if option != "--tgt" else "Name the images' own folder, or use --exclude"
            raise UsageError(f"{option}: {doubt.question}. {remedy}.")


def _read_paths(files_from: FilesFrom) -> list[str]:
    if not isinstance(files_from, str | os.PathLike):
        return [os.fspath(path) for path in files_from]
    if files_from == STANDARD_STREAM and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UsageError("--files-from -: torchrun's processes cannot share standard input. Save the list as a file.")
    if files_from != STANDARD_STREAM and not as_path(files_from).exists():
        raise UsageError(f"--files-from: {files_from} does not exist. Name a file of paths, or - for standard input.")
    data = sys.stdin.buffer.read() if files_from == STANDARD_STREAM else as_path(files_from).read_bytes()
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise CycaError(f"--files-from: {files_from} is UTF-16 text. Save it as UTF-8.")
    text = data.decode("utf-8-sig", "surrogateescape")
    if "\0" in text:
        return [path for path in text.split("\0") if path.strip()]
    lines = [line for line in text.replace("\r", "\n").split("\n") if line.strip()]
    return [line if os.path.lexists(line) else line.strip().strip('"') for line in lines]


def _images_in(files_from: FilesFrom, without: Path | None) -> list[str]:
    """What `find` lists besides images is passed over, as in a folder. A path that does not exist is reported."""
    own = os.path.join(os.path.abspath(without), "") if without is not None else None
    paths = {os.path.abspath(path): path for path in _read_paths(files_from)}
    return [
        path
        for full, path in paths.items()
        if own is None or not full.startswith(own)
        if not os.path.exists(path)
        or (not os.path.basename(path).startswith(".") and not os.path.isdir(path) and is_image(path))
    ]


def _listed(whole: Layout, paths: list[str]) -> Layout:
    by_path = {os.path.abspath(sample.path): sample for sample in whole.samples}
    carried = {os.path.abspath(sample.path) for sample in whole.sidecars}
    unknown = [path for path in paths if os.path.abspath(path) not in by_path and os.path.abspath(path) not in carried]
    chosen = [by_path[full] for full in map(os.path.abspath, paths) if full in by_path]
    src = whole.table.file if whole.table else whole.root
    reasons = [
        (path, f"it is not under --src {src}." if os.path.exists(path) else "there is no such file.")
        for path in unknown
    ]
    return replace(_only(whole, chosen, "images that --files-from does not list"), unreadable=reasons)
