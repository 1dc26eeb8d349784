"""What the words in a path suggest. They only ever tip the balance, after the files' content."""

import functools
import re


def _words(parts: str, whole: str) -> re.Pattern[str]:
    """Long words count inside others too, as in `trainannot`. Short ones must stand alone."""
    return re.compile(rf"{parts.replace(' ', '|')}|(?<![a-z])({whole.replace(' ', '|')})(?![a-z])", re.IGNORECASE)


MASK = _words(
    "mask label annot segment semseg semantic truth manual trimap gtfine gtcoarse classgt",
    "gts? segs? segmaps? anns? anno lbls? msk targets? mattes?",
)
IMAGE = _words("image img", "rgb inputs? frames? photos? pictures? pics? raw originals? sat")
DEPTH = _words("depth disparit", "disp")
# Maps that hold no classes. "Normal" and "flow" are also names of classes, so these need more evidence.
OTHER_MAP = _words(
    "depth disparit instance panoptic segmentationobject visuali[sz]ation overlay superpixel",
    "disp normals? flow inst viz vis parts",
)
SECOND_CHOICE = _words("colou?r coarse 2nd second manual2", "rgb fov roi")
# Of several label maps for one image, the earliest here is its mask.
FIRST_CHOICES = "manual", "labelids", "labeltrainids", "masks", "mask", "labels", "label", "gtfine", "segmentationclass"

_SPLITS = {
    "train": re.compile(r"(?<![a-z])train(ing)?(set|data|images|[ab])?(?![a-z])|^imagestr$"),
    "val": re.compile(r"(?<![a-z])(e?val|valid|validation)(set|data|images|[ab])?(?![a-z])|^(dev|imagesval?)$"),
    "test": re.compile(r"(?<![a-z])test(ing)?(set|data|images|[ab])?(?![a-z])|^imagests$"),
}


@functools.lru_cache(4096)
def split_named(name: str) -> str | None:
    """The one split that a name such as `Training` or `val2017` speaks of."""
    found = [split for split, pattern in _SPLITS.items() if pattern.search(name.lower())]
    return found[0] if len(found) == 1 else None
