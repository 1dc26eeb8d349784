"""`cyca info`: describe a checkpoint, or a data folder and its problems."""

from collections import Counter
from pathlib import Path
from typing import Any

from cyca.data.images import decode, is_picture, read_file
from cyca.data.layout import Item, Layout, recognise
from cyca.data.tables import TABLE_SUFFIXES
from cyca.errors import CycaError, UsageError
from cyca.files import as_path
from cyca.progress import progress
from cyca.settings import PathLike
from cyca.threads import in_threads


def info(path: PathLike, *, masks: PathLike | None = None, key: str | None = None) -> dict[str, Any]:
    """Return what `--json` prints. For data, every file is decoded, and `problems` lists what is wrong."""
    path = as_path(path)
    if not path.exists():
        raise UsageError(f"{path} does not exist. Name a checkpoint or a folder of images.")
    if path.is_dir() or path.suffix.lower() in TABLE_SUFFIXES or is_picture(str(path)):
        return {"path": str(path), **_describe_data(path)}
    return {"path": str(path), **_describe_checkpoint(path, key)}


def _describe_checkpoint(path: Path, key: str | None) -> dict[str, Any]:
    from cyca.checkpoints import format
    from cyca.checkpoints.foreign_classifiers import recognise_classifier
    from cyca.checkpoints.foreign_segmenters import recognise_segmenter

    if path.suffix.lower() == ".onnx":
        metadata = format.read_onnx_metadata(path)
        card = format.read_card(metadata, path).model_dump(mode="json", exclude={"original_names"})
        return {name: value for name, value in metadata.items() if name != format.METADATA_KEY} | card
    kind = format.kind_of(path)
    checkpoint = format.load_generator(path, key) if kind == "generator" else format.load_own_model(path)
    if checkpoint is None and kind == "segmenter":
        architecture, outputs, _ = recognise_segmenter(path, key)
        return {"kind": kind, "network": str(architecture), "outputs": outputs}
    if checkpoint is None:
        found = recognise_classifier(path, key=key)
        return {
            "kind": "classifier",
            "network": " or ".join(str(one.architecture) for one in found),
            "outputs": found[0].classes,
        }
    parameters = sum(parameter.numel() for parameter in checkpoint.network.parameters())
    card = checkpoint.card.model_dump(mode="json", exclude={"original_names"})
    return {"network": str(checkpoint.card.architecture), "parameters": parameters, **card}


def _describe_data(path: Path) -> dict[str, Any]:
    layout = recognise(path, "PATH")
    items, problems = layout.items, list(layout.unreadable)
    masks = sum(item.mask is not None for item in items)
    counts: dict[str, Counter] = {"formats": Counter(), "modes": Counter(), "sizes": Counter()}
    chunk = min(len(items) // 64 + 1, 64)  # handing a tiny file to a thread costs more than decoding it
    with progress("Checking", len(items)) as advance:
        for done, (facts, found) in enumerate(in_threads(lambda item: _check(item, masks > 0), items, chunk), 1):
            problems += found
            for name, value in facts.items():
                counts[name][value] += 1
            advance(done)
    shares: dict[str, float] = {}
    if masks:
        shares, refused = _read_masks(layout)
        named = {src for src, _ in problems}
        problems += [(src, str(reason)) for src, reason in refused if src not in named]
    return {
        "kind": "data",
        "layout": layout.kind,
        "images": len(items),
        "classes": dict(sorted(Counter(item.label for item in items if item.label is not None).items())),
        "masks": masks,
        "mask_classes": shares,
        "carried_files": len(layout.companions),
        "stray_files": layout.strays,
        **{name: dict(counter.most_common()) for name, counter in counts.items()},
        "problems": [{"src": src, "error": reason} for src, reason in problems],
    }


def _read_masks(layout: Layout) -> tuple[dict[str, float], list[tuple[str, object]]]:
    """Each class's share of the pixels, and what would stop training."""
    from cyca.data.masks import Masks

    try:
        masks = Masks([layout]).interpret()
    except UsageError:  # they hold no classes, but may well be mattes or depth maps
        return {}, []
    except CycaError as error:
        return {}, [(str(layout.root), error)]
    shares = (round(share, 5) for share in masks.shares.mean(0).tolist())
    return dict(zip(masks.classes, shares, strict=True)), masks.problems


def _check(item: Item, needs_mask: bool) -> tuple[dict[str, str], list[tuple[str, str]]]:
    try:
        picture = decode(read_file(item.path))
    except CycaError as error:
        return {}, [(item.path, str(error))]
    height, width, channels = picture.pixels.shape
    mode = f"{8 * picture.pixels.itemsize}-bit {'grey' if channels == 1 else 'colour'}"
    mode += " with alpha" * (picture.alpha is not None)
    facts = {"formats": picture.format, "modes": mode, "sizes": f"{width}x{height}"}
    if item.mask is None:
        return facts, [(item.path, "it has no mask. Add one with the same stem, or remove the image.")] * needs_mask
    try:
        mask_height, mask_width, _ = decode(read_file(item.mask), palette_indices=True).pixels.shape
    except CycaError as error:
        return facts, [(item.mask, str(error))]
    reason = f"the mask is {mask_width}x{mask_height}, but its image is {width}x{height}. Give them one size."
    return facts, [(item.mask, reason)] * ((mask_height, mask_width) != (height, width))
