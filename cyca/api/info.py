"""`cyca info`: describe a checkpoint, or a data folder and its problems."""

import functools
import itertools
from collections import Counter
from pathlib import Path
from typing import Any

from cyca.config.options import PathLike
from cyca.data.boxes import boxes_in
from cyca.data.discovery.summary import left_out, mask_folders, splits_of
from cyca.data.layout import Layout, Sample, folder_of, has_masks
from cyca.data.selection import select
from cyca.data.slices import in_slices
from cyca.data.tables import TABLE_SUFFIXES
from cyca.errors import CycaError, UsageError
from cyca.io import scans
from cyca.io.files import checkpoint_path, is_model_folder
from cyca.io.images import decode, is_image, read_file
from cyca.io.videos import is_video, require_library
from cyca.runtime.progress import progress
from cyca.runtime.threads import in_threads
from cyca.tasks.base import task_of

_UNSHOWN: Any = {"original_names": True, "architecture": {"config"}}


def info(
    path: PathLike, *, masks: PathLike | None = None, key: str | None = None, trust: bool | None = None
) -> dict[str, Any]:
    """Return what `--json` prints. For data, every file is decoded, and `problems` lists what is wrong."""
    path = checkpoint_path(path)
    if not path.exists():
        raise UsageError(f"{path} does not exist. Name a checkpoint or a folder of images.")
    if (path.is_dir() and not is_model_folder(path)) or path.suffix.lower() in TABLE_SUFFIXES or is_image(str(path)):
        return {"path": str(path), **_describe_data(path, masks)}
    return {"path": str(path), **_describe_checkpoint(path, key, trust)}


def _describe_checkpoint(path: Path, key: str | None, trust: bool | None) -> dict[str, Any]:
    import torch

    from cyca.inference.black_boxes import kind_of_model
    from cyca.models.checkpoints import format
    from cyca.models.checkpoints.onnx_facts import read_onnx_metadata
    from cyca.models.checkpoints.spec import ModelSpec
    from cyca.tasks.serving import serving_of

    model = ModelSpec(path, key, trust=trust)
    if model.is_onnx and format.METADATA_KEY in (metadata := read_onnx_metadata(path)):
        card = format.read_card(metadata, path).model_dump(mode="json", exclude=_UNSHOWN)
        return {name: value for name, value in metadata.items() if name != format.METADATA_KEY} | card
    kind = kind_of_model(model)
    load: Any = functools.partial(format.load_generator, key=key) if kind == "generator" else format.load_own_model
    if model.is_black_box or (checkpoint := load(path)) is None:
        return {"kind": kind} | serving_of(model, torch.device("cpu")).recognise()
    parameters = sum(parameter.numel() for parameter in checkpoint.network.parameters())
    card = checkpoint.card.model_dump(mode="json", exclude=_UNSHOWN)
    return {"network": str(checkpoint.card.architecture), "parameters": parameters, **card}


def _describe_data(path: Path, masks: PathLike | None) -> dict[str, Any]:
    layout = select(path, option="PATH", masks=masks, whole=True)
    samples, problems = layout.samples, list(layout.unreadable)
    counts: dict[str, Counter] = {"formats": Counter(), "modes": Counter(), "sizes": Counter()}
    sizes: dict[str, str] = {}
    chunk = min(len(samples) // 64 + 1, 64)  # handing a tiny file to a thread costs more than decoding it
    with progress("Checking", len(samples)) as advance:
        for done, (sample, facts) in enumerate(zip(samples, in_threads(_check, samples, chunk), strict=True), 1):
            if isinstance(facts, str):
                problems.append((sample.path, facts))
            else:
                sizes[sample.path] = facts["sizes"]
                for name, value in facts.items():
                    counts[name][value] += 1
            advance(done)
    of_task, faults = task_of(layout).describe(parts := in_slices(layout, quiet=True) if has_masks(layout) else layout)
    of_boxes, box_faults = _describe_boxes(layout, sizes)
    faults += [*parts.unreadable, *box_faults]
    faults += [(str(path), f"{doubt.question}. {doubt.remedy}.") for doubt in layout.doubts]
    named = {src for src, _ in problems}
    problems += [(src, str(reason)) for src, reason in dict(faults).items() if src not in named]
    masked = {sample.mask for sample in samples}
    return {
        "kind": "data",
        "layout": layout.kind,
        "images": len(samples),
        "splits": splits_of(layout),
        "classes": dict(sorted(Counter(sample.label for sample in samples if sample.label is not None).items())),
        "label_tables": [file.path for file, _, _ in layout.inner_tables],
        "masks": sum(sample.mask is not None for sample in samples),
        "mask_folders": mask_folders(layout),
        **{"mask_classes": {}} | of_task | of_boxes,
        "carried_files": len(layout.sidecars),
        "other_maps": dict(Counter(folder_of(one) or "." for one in layout.owners if one not in masked)),
        "stray_files": layout.strays,
        "left_out": left_out(layout),
        **{name: dict(counter.most_common()) for name, counter in counts.items()},
        "problems": [{"src": src, "error": reason} for src, reason in problems],
    }


def _check(sample: Sample) -> dict[str, str] | str:
    """Facts about an image, or what is wrong with it."""
    try:
        if is_video(sample.path):
            return _check_video(sample.path)
        if kind := scans.format_of(sample.path):
            return _check_scan(sample.path, kind)
        image = decode(read_file(sample.path))
    except CycaError as error:
        return str(error)
    height, width, channels = image.pixels.shape
    mode = f"{8 * image.pixels.itemsize}-bit {'grey' if channels == 1 else 'colour'}"
    mode += " with alpha" * (image.alpha is not None)
    return {"formats": image.format, "modes": mode, "sizes": f"{width}x{height}"}


def _check_scan(path: str, kind: str) -> dict[str, str]:
    with scans.open_scan(path, kind) as scan:
        for index, window in itertools.product(range(scan.count), scan.windows(2048)):
            plane = scan.read(index, window)
    size = "x".join(map(str, [*scan.size[::-1], *[scan.count] * (scan.count > 1)]))
    mode = f"{plane.storage.dtype}, {scan.bands} band{'s' * (scan.bands > 1)}"
    return {"formats": "tiff" if kind == "stack" else kind, "modes": mode, "sizes": size}


def _describe_boxes(layout: Layout, sizes: dict[str, str]) -> tuple[dict[str, Any], list[tuple[str, Any]]]:
    """`sizes` are those of the images that could be read, as they are shown."""
    if not (found := boxes_in(layout)):
        return {}, []
    faults = [fault for one in found for fault in (*one.problems, *one.absent)]
    for path, annotation in (pair for one in found for pair in one.images.items() if pair[0] in sizes):
        width, height = map(int, sizes[path].split("x")[:2])
        faults += [(path, fault) for fault in annotation.faults((height, width))]
    classes = found[0].classes
    facts = {"box_format": ", ".join(one.name for one in found), "boxes": classes.total()}
    return facts | {"box_classes": dict(sorted(classes.items()))}, faults


def _check_video(path: str) -> dict[str, str]:
    require_library()
    from cyca.io.videos.reading import Video

    with Video(path) as video:
        height, width, _ = video.pixels(video.first).shape
        mode = f"{video.first.format.components[0].bits}-bit video"
        return {"formats": video.stream.cctx.codec.canonical_name, "modes": mode, "sizes": f"{width}x{height}"}
