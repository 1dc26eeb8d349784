"""From a few pairs of namesakes, whether one side annotates the other."""

import enum
import math
from collections.abc import Sequence

from cyca.data.discovery.hints import DEPTH, FIRST_CHOICES, IMAGE, MASK, OTHER_MAP, SECOND_CHOICE
from cyca.data.discovery.looks import Kind, Look, traces
from cyca.data.discovery.rules import Rule
from cyca.data.mask_files import SHAPE_TOLERANCE

SMALLEST_PHOTO = 24  # pixels a side, below which even digits have hardly any flat ground


class Verdict(enum.Enum):
    MASKS = enum.auto()
    OTHER_MAPS = enum.auto()  # depth, instances and the like
    IMAGES = enum.auto()
    UNSURE = enum.auto()


def kind_of(looks: Sequence[Look]) -> Kind:
    """The usual kind among the files that show anything."""
    kinds = sorted(look.kind for look in looks if look.kind is not Kind.BLANK)
    return kinds[(len(kinds) - 1) // 2] if kinds else Kind.BLANK


def judge(rule: Rule, maps: Sequence[Look], images: Sequence[Look], other_format: bool, masked: bool) -> Verdict:
    """`other_format`: the two sides differ in extension. `masked`: the images are known to have masks."""
    kind, words = kind_of(maps), rule.map_words
    fits = any(_same_shape(one.size, other.size) for one, other in zip(maps, images, strict=True))
    known = masked or bool(IMAGE.search(rule.image_words))
    if OTHER_MAP.search(words) or (kind > Kind.SOFT and maps[0].deep_grey and not images[0].deep_grey):
        sure = known or (fits and (DEPTH.search(words) or MASK.search(words) or rule.only_adds))
        if sure and not (MASK.search(words) and kind is Kind.CRISP and not OTHER_MAP.search(words)):
            return Verdict.OTHER_MAPS
    if MASK.search(words) and not MASK.search(rule.image_words):
        return _named_as_masks(maps, images, fits, known or rule.only_adds)
    if any(look.kind > Kind.SOFT for look in maps) or not fits or any(look.holds_ids for look in images):
        return Verdict.IMAGES
    return _unnamed(maps, images, masked or other_format or rule.only_adds)


def _named_as_masks(maps: Sequence[Look], images: Sequence[Look], fits: bool, backed: bool) -> Verdict:
    """A class may be called masks, so the name needs backing."""
    kind = kind_of(maps)
    if kind is Kind.PHOTO:  # mattes or heat maps, or masks that are ruined: never to be translated
        return Verdict.OTHER_MAPS if backed and fits else Verdict.IMAGES
    plain = kind <= Kind.SOFT and kind_of(images) is Kind.PHOTO
    sure = backed or any(look.holds_ids for look in maps) or (fits and (plain or traces(maps, images)))
    return Verdict.MASKS if sure else Verdict.IMAGES


def _unnamed(maps: Sequence[Look], images: Sequence[Look], backed: bool) -> Verdict:
    """Flat files that share names and sizes with richer ones: masks, or else a class of drawings."""
    if any(look.holds_ids for look in maps):
        return Verdict.MASKS
    photos = kind_of(images) is Kind.PHOTO and min(images[0].size) >= SMALLEST_PHOTO
    if not photos and (kind_of(maps) is Kind.SOFT or any(look.kind <= Kind.SOFT for look in images)):
        return Verdict.IMAGES  # both sides are drawings of one kind
    return Verdict.MASKS if backed or traces(maps, images) else Verdict.UNSURE


def _same_shape(one: tuple[int, int], other: tuple[int, int]) -> bool:
    return 0 not in (*one, *other) and abs(math.log(one[0] * other[1] / (one[1] * other[0]))) <= SHAPE_TOLERANCE


def preference(rule: Rule, maps: Sequence[Look]) -> tuple[bool, bool, int, bool]:
    """Of an image's label maps, the one with the least is its mask."""
    words = rule.map_words
    place = next((place for place, word in enumerate(FIRST_CHOICES) if word in words.split()), len(FIRST_CHOICES))
    place = min([place, *(place for place, word in enumerate(FIRST_CHOICES[:3]) if word in words)])
    second = bool(SECOND_CHOICE.search(words)) or all(look.is_aperture for look in maps)
    return second, not MASK.search(words), place, not any(look.holds_ids for look in maps)
