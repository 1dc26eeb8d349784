"""The one recogniser, which every command goes through."""

import os
from pathlib import Path

from cyca.config.options import PathLike
from cyca.data.discovery.folders import carry_class_list, pair_up, read_folder
from cyca.data.discovery.listed import read_listed
from cyca.data.discovery.tree import Tree
from cyca.data.layout import Layout, Sample, has_masks, matches
from cyca.data.tables import TABLE_SUFFIXES
from cyca.errors import CycaError, UsageError
from cyca.io.files import as_path


def recognise(src: Path, option: str = "--src", without: Path | None = None, masks: PathLike | None = None) -> Layout:
    """Recognise an image, a list, a table or a folder. The folder `without` is not entered."""
    if not src.exists():
        raise UsageError(f"{option}: {src} does not exist. Name a folder of images.")
    if src.is_dir():
        tree = Tree(src, without)
        stated = _stated(masks, tree.rasters, without)
        layout = read_folder(src, tree, stated, reads_labels=option != "--tgt")
    else:
        is_table = src.suffix.lower() in TABLE_SUFFIXES
        layout = (
            read_listed(src, masks is None) if is_table else Layout("images", src.parent, [Sample(str(src), src.name)])
        )
        if stated := _stated(masks, layout.samples, without):
            pair_up(layout, stated)
    if stated and not has_masks(layout):
        raise UsageError(
            f"--masks: no file of {masks} pairs up with an image of {src}. Give masks their images' names."
        )
    if not layout.samples and not layout.unreadable:
        raise CycaError(f"{option}: no images in {src}. Choose a folder with PNG, JPEG, TIFF, WebP or BMP files.")
    carry_class_list(layout)
    return layout


def _stated(masks: PathLike | None, rasters: list[Sample], without: Path | None) -> list[Sample] | None:
    """The files that --masks names: none, those in a folder, or those of `rasters` that match a pattern."""
    if masks is None or str(masks).lower() == "none":
        return None if masks is None else []
    if (folder := as_path(masks)).is_dir():
        known = {os.path.abspath(sample.path): sample for sample in rasters}
        inside = Tree(folder, without, f"{folder.resolve().name}/").rasters
        found = [known.get(os.path.abspath(sample.path), sample) for sample in inside]
    else:
        found = [sample for sample in rasters if matches(sample, [str(masks)])]
    if not found or {sample.path for sample in rasters} <= {sample.path for sample in found}:
        raise UsageError(
            f"--masks: {masks} names {'every image' if found else 'no masks'}. Give the folder that holds the masks "
            "alone, a pattern such as '*_mask.png', or none."
        )
    return found
