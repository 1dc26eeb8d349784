"""Recognising a folder."""

import os
from dataclasses import replace
from pathlib import Path

from cyca.data.class_lists import find_class_list
from cyca.data.discovery.annotations import annotations_of
from cyca.data.discovery.listed import label_by_inner_tables
from cyca.data.discovery.pairing import Pairing
from cyca.data.discovery.splits import listed_splits, places_of
from cyca.data.discovery.tree import Tree
from cyca.data.layout import Layout, Sample, folder_of, has_masks, stem_of


def read_folder(root: Path, tree: Tree, stated: list[Sample] | None, reads_labels: bool) -> Layout:
    """`stated` are the masks that --masks names, if it is given."""
    layout = Layout("images", root, tree.rasters, unreadable=tree.unreadable)
    if stated != []:
        pair_up(layout, stated or [])
    annotations, apart = annotations_of(layout.samples, tree.others, layout.sidecars)
    layout.kind = "annotated" if layout.sidecars or apart else "images"
    layout.sidecars += annotations
    if stated is None and not layout.sidecars and "leftImg8bit" in root.absolute().parts:
        layout.samples = list(map(_with_cityscapes_mask, layout.samples))
    _place(layout, tree.others)
    if reads_labels and not has_masks(layout):
        label_by_inner_tables(layout, tree.others)
    layout.strays = len({sample.path for sample in tree.others} - {sample.path for sample in layout.sidecars})
    return layout


def pair_up(layout: Layout, stated: list[Sample]) -> None:
    """Move the maps from a layout's samples to its sidecars, and give the images their masks."""
    known = {sample.path for sample in layout.samples}
    rasters = [*layout.samples, *(sample for sample in stated if sample.path not in known)]
    pairing = Pairing(rasters, {sample.path for sample in stated})
    layout.doubts = pairing.doubts
    if not pairing.maps:
        return
    layout.samples = [replace(one, mask=pairing.masks.get(one.path)) for one in rasters if one.path not in pairing.maps]
    layout.sidecars += [sample for sample in rasters if sample.path in pairing.maps]
    layout.owners |= {path: image for path, image in pairing.maps.items() if image}
    layout.left_out["maps that match no image"] = sum(image is None for image in pairing.maps.values())


def carry_class_list(layout: Layout) -> None:
    """One that lies outside the root, as above a split, goes to the top of an output folder."""
    carried = {os.path.abspath(sample.path) for sample in layout.sidecars}
    mask = next((sample.mask for sample in layout.samples if sample.mask), None)
    if mask and os.path.abspath(mask) in carried and (file := find_class_list(layout.root, mask)):
        layout.sidecars += [Sample(str(file), file.name)] * (os.path.abspath(file) not in carried)


def _with_cityscapes_mask(sample: Sample) -> Sample:
    """A folder inside leftImg8bit/, such as one split, has its masks in the tree beside that."""
    path = os.path.abspath(sample.path).replace("_leftImg8bit.", "_gtFine_labelIds.")
    mask = "gtFine".join(path.rsplit("leftImg8bit", 1))
    return replace(sample, mask=mask) if os.path.isfile(mask) else sample


def _place(layout: Layout, others: list[Sample]) -> None:
    """Give each image its split and, in class folders, its class."""
    places = places_of(layout.samples, masked := has_masks(layout))
    names: dict[str | None, set[str | None]] = {}
    for split, name in places.values():
        names.setdefault(split, set()).add(name)
    if layout.kind == "images" and any(None not in found and len(found) > 1 for found in names.values()):
        layout.kind = "classes"
    listed = {} if names.keys() - {None} else listed_splits(others, masked)
    if listed and 2 * len({stem_of(sample.relative) for sample in layout.samples}) <= len(layout.samples):
        listed = {}  # the stems recur from folder to folder

    def placed(sample: Sample) -> Sample:
        split, name = places[folder_of(sample.relative)]
        split = listed.get(stem_of(sample.relative)) if listed else split
        return Sample(
            sample.path, sample.relative, name if layout.kind == "classes" else None, sample.mask, None, split, name
        )

    layout.samples = list(map(placed, layout.samples))
