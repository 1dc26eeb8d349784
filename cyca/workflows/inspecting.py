"""`cyca info`: describe a checkpoint, or a data folder and its problems."""

from collections import Counter
from pathlib import Path
from typing import Any

from cyca.config.options import PathLike
from cyca.data.discovery.summary import left_out, mask_folders, splits_of
from cyca.data.layout import Item, Layout, folder_of, has_masks
from cyca.data.selection import select
from cyca.data.tables import TABLE_SUFFIXES
from cyca.errors import CycaError, UsageError
from cyca.io.files import as_path
from cyca.io.images import decode, is_picture, read_file
from cyca.runtime.progress import progress
from cyca.runtime.threads import in_threads


def info(path: PathLike, *, masks: PathLike | None = None, key: str | None = None) -> dict[str, Any]:
    """Return what `--json` prints. For data, every file is decoded, and `problems` lists what is wrong."""
    path = as_path(path)
    if not path.exists():
        raise UsageError(f"{path} does not exist. Name a checkpoint or a folder of images.")
    if path.is_dir() or path.suffix.lower() in TABLE_SUFFIXES or is_picture(str(path)):
        return {"path": str(path), **_describe_data(path, masks)}
    return {"path": str(path), **_describe_checkpoint(path, key)}


def _describe_checkpoint(path: Path, key: str | None) -> dict[str, Any]:
    from cyca.models.checkpoints import format
    from cyca.models.checkpoints.foreign_classifiers import recognise_classifier
    from cyca.models.checkpoints.foreign_segmenters import recognise_segmenter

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


def _describe_data(path: Path, masks: PathLike | None) -> dict[str, Any]:
    layout = select(path, option="PATH", masks=masks)
    items, problems = layout.items, list(layout.unreadable)
    counts: dict[str, Counter] = {"formats": Counter(), "modes": Counter(), "sizes": Counter()}
    chunk = min(len(items) // 64 + 1, 64)  # handing a tiny file to a thread costs more than decoding it
    with progress("Checking", len(items)) as advance:
        for done, (item, facts) in enumerate(zip(items, in_threads(_check, items, chunk), strict=True), 1):
            if isinstance(facts, str):
                problems.append((item.path, facts))
            else:
                for name, value in facts.items():
                    counts[name][value] += 1
            advance(done)
    of_masks, faults = _read_masks(layout) if has_masks(layout) else ({"mask_classes": {}}, [])
    faults += [(str(path), f"{doubt.question}. {doubt.remedy}.") for doubt in layout.doubts]
    named = {src for src, _ in problems}
    problems += [(src, str(reason)) for src, reason in dict(faults).items() if src not in named]
    masked = {item.mask for item in items}
    return {
        "kind": "data",
        "layout": layout.kind,
        "images": len(items),
        "splits": splits_of(layout),
        "classes": dict(sorted(Counter(item.label for item in items if item.label is not None).items())),
        "label_tables": [file.path for file, _, _ in layout.inner_tables],
        "masks": sum(item.mask is not None for item in items),
        "mask_folders": mask_folders(layout),
        **of_masks,
        "carried_files": len(layout.companions),
        "other_maps": dict(Counter(folder_of(one) or "." for one in layout.owners if one not in masked)),
        "stray_files": layout.strays,
        "left_out": left_out(layout),
        **{name: dict(counter.most_common()) for name, counter in counts.items()},
        "problems": [{"src": src, "error": reason} for src, reason in problems],
    }


def _read_masks(layout: Layout) -> tuple[dict[str, Any], list[tuple[str, object]]]:
    """Each class's share of the pixels and what is ignored. Also what would stop training, or be stretched in it."""
    from cyca.data.masks import Masks

    masks = Masks([layout])
    problems: list[tuple[str, object]] = [
        (mask, f"the mask is {sizes}. Give them one size.") for mask, sizes in masks.misfits()
    ]
    try:
        masks.interpret()
    except UsageError:  # they hold no classes, but may well be mattes or depth maps
        return {"mask_classes": {}}, masks.problems + problems
    except CycaError as error:
        return {"mask_classes": {}}, [*masks.problems, (str(layout.root), error)]
    shares = (round(share, 5) for share in masks.shares.mean(0).tolist())
    facts = {
        "mask_classes": dict(zip(masks.classes, shares, strict=True)),
        "class_lists": list(map(str, masks.class_lists)),
        "ignored_values": list(masks.ignored),
        "masks_with_stray_pixels": masks.strays,
    }
    return facts, problems + masks.problems


def _check(item: Item) -> dict[str, str] | str:
    """Facts about an image, or what is wrong with it."""
    try:
        picture = decode(read_file(item.path))
    except CycaError as error:
        return str(error)
    height, width, channels = picture.pixels.shape
    mode = f"{8 * picture.pixels.itemsize}-bit {'grey' if channels == 1 else 'colour'}"
    mode += " with alpha" * (picture.alpha is not None)
    return {"formats": picture.format, "modes": mode, "sizes": f"{width}x{height}"}
