"""Which files that are no images go along with the images."""

import re
from collections.abc import Iterable, Iterator, Sequence

from cyca.data.discovery.hints import IMAGE
from cyca.data.discovery.rules import extension_of
from cyca.data.layout import Sample, folder_of, stem_of

_TEXTS = {"txt", "xml", "json", "jsonl", "csv", "tsv", "yaml", "yml", "geojson", "names"}
# World files, projections, overviews and other metadata of one image
_SIDECARS = re.compile(r"[a-z]{2}w|(png|jpe?g|tiff?|bmp|gif|jp2)w|j2w|wld|prj|aux|ovr|rpb|imd|tab|xmp")
_ANNOTATION_WORDS = re.compile(r"annotation|label|class|metadata|instances|coco")
_TAGS = re.compile(r"(\.(png|jpe?g|tiff?|bmp|gif|jp2|webp))?(\.aux)?$|_leftimg8bit$|_gt(fine|coarse)_\w+$")


def image_stem(relative: str) -> str:
    """What an image and its annotations have in common: 1.png, 1.xml and 1.png.aux.xml all give 1."""
    stem = stem_of(relative)
    return _TAGS.sub("", stem) if "." in stem or "_gt" in stem or stem.endswith("8bit") else stem


def annotations_of(
    images: Sequence[Sample], others: Sequence[Sample], maps: Iterable[Sample]
) -> tuple[list[Sample], bool]:
    """Also whether they lie apart from the images, as they do in an annotated dataset."""
    if not others:
        return [], False
    stems, holders = (
        {image_stem(sample.relative) for sample in images},
        {folder_of(sample.relative) for sample in images},
    )
    inside = {above for folder in holders for above in _ancestry(folder)}
    # All that lies beside a folder of images or of masks belongs to the dataset.
    tops = {folder_of(folder) for folder in inside if folder and IMAGE.search(folder.rpartition("/")[2])}
    for folder in {folder_of(sample.relative) for sample in maps} - holders:
        tops.add(next(above for above in _ancestry(folder) if above in inside or not above))
    taken, apart = [], False
    for sample in others:
        folder, extension = folder_of(sample.relative), extension_of(sample.relative)
        beside = folder not in holders and not tops.isdisjoint(_ancestry(folder))
        named = image_stem(sample.relative) in stems and (extension in _TEXTS or _SIDECARS.fullmatch(extension))
        describes = extension == "names" or (
            extension in ("yaml", "yml") and stem_of(sample.relative).startswith("data")
        )
        if beside or named or describes or (extension in _TEXTS and _ANNOTATION_WORDS.search(stem_of(sample.relative))):
            taken.append(sample)
            apart |= beside
    return taken, apart


def _ancestry(folder: str) -> Iterator[str]:
    """The folder itself first, and the root last."""
    yield folder
    while folder:
        yield (folder := folder_of(folder))
