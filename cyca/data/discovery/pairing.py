"""Which of a tree's image files are masks and other maps, and of which images."""

import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from cyca.data.discovery.hints import IMAGE, MASK, OTHER_MAP
from cyca.data.discovery.looks import Kind, Look, bytes_in, look_at, spread
from cyca.data.discovery.rules import Rule, extension_of
from cyca.data.discovery.series import Namesakes, Series, series_in
from cyca.data.discovery.verdicts import Verdict, judge, kind_of, preference
from cyca.data.layout import Doubt, Sample, folder_of, stem_of

# The search ends after so many series, or pixels, that led to nothing. Those that are named like maps come first.
FRUITLESS_SERIES, FRUITLESS_PIXELS = 48, 10**8
SAMPLE, SIZED = 6, 32  # pairs that are decoded for a verdict, from so many whose file sizes are compared
RULES_TRIED = 3
LARGE_JPEG = 2**18  # bytes: a photo, unless its name says otherwise


@dataclass(frozen=True)
class _Source:
    """The maps that one rule finds."""

    rule: Rule
    rank: tuple[int, ...] | None  # None where they are no masks
    maps: dict[str, Sample]  # by their images' paths


class Pairing:
    """`stated` are the paths that --masks names. Then no other file is a mask."""

    def __init__(self, rasters: Sequence[Sample], stated: Collection[str] = ()) -> None:
        self.maps: dict[str, str | None] = {}  # every file that is no image, and its image if it has one
        self.doubts: list[Doubt] = []
        self._stated, self._sources, self._paired = stated, list[_Source](), set[str]()
        self._look = functools.cache(look_at)
        self._namesakes = Namesakes([sample for sample in rasters if sample.path not in stated])
        self._series = series_in(self._namesakes.rasters)
        self._take_stated(series_in(sample for sample in rasters if sample.path in stated))
        self._search()
        self.masks = self._choose()  # by their images' paths

    def _take_stated(self, stated: list[Series]) -> None:
        for series in stated:
            if series.members[0].path not in self.maps and (rules := self._rules_for(series)):
                self._apply(rules[0], preference(rules[0], [self._look(series.members[0].path)]), stated)
        self.maps = dict.fromkeys(self._stated) | self.maps

    def _search(self) -> None:
        misses = pixels = 0
        for series in self._suspects():
            if misses >= FRUITLESS_SERIES or (pixels > FRUITLESS_PIXELS and not _is_hinted(series)):
                break
            open_members = [one for one in spread(series.members, SIZED) if one.path not in self.maps]
            if not open_members or any(sample.path in self._paired for sample in open_members):
                continue
            largest = max((sample.path for sample in open_members), key=bytes_in)  # the least likely to be blank
            if series.extension in ("jpg", "jpeg") and bytes_in(largest) > LARGE_JPEG and not _is_hinted(series):
                continue
            look = self._look(largest)
            if not ((look.kind <= Kind.SOFT or look.deep_grey or _is_hinted(series)) and self._explain(series, look)):
                misses, pixels = misses + 1, pixels + math.prod(look.size)

    def _suspects(self) -> Iterator[Series]:
        """One of each sort before a second of any, so that a thousand scenes do not use up the search."""
        sorts = defaultdict(list)
        for series in self._series if len(self._series) > 1 else ():
            name = re.sub(r"\d+", "", series.folder.rpartition("/")[2])
            sorts[not _is_hinted(series), series.extension in ("jpg", "jpeg"), name, series.tag].append(series)
        # Masks come before other maps, which are known by their images' having masks, and small files before large.
        ordered = sorted(sorts, key=lambda key: (key[:2], _is_other(sorts[key][0]), _size_of(sorts[key][0])))
        for turn in itertools.zip_longest(*map(sorts.__getitem__, ordered)):
            yield from filter(None, turn)

    def _rules_for(self, series: Series) -> list[Rule]:
        """Those that lead to images come before those that lead to other label maps."""
        rules = {
            rule: image for rule, image in self._namesakes.rules_for(series).items() if image.path not in self.maps
        }
        unnamed = {rule for rule in rules if len(rules) > 1 and not IMAGE.search(rule.image_words)}
        return sorted(rules, key=lambda rule: rule in unnamed and self._look(rules[rule].path).kind <= Kind.SOFT)

    def _explain(self, series: Series, look: Look) -> bool:
        """Whether these files turned out to be maps."""
        doubts, sides = [], set()
        for rule in self._rules_for(series)[:RULES_TRIED]:
            pairs = [pair for pair in self._namesakes.pairs(rule, series) if pair[1].path not in self.maps]
            if not pairs:
                continue
            if look.kind <= Kind.SOFT and self._belongs_elsewhere(*pairs[0]):
                self.maps |= dict.fromkeys(sample.path for sample in series.members)
                return True
            verdict, maps = self._judge(rule, pairs)
            if verdict in (Verdict.MASKS, Verdict.OTHER_MAPS):
                is_mask = verdict is Verdict.MASKS and not self._stated
                self._apply(rule, preference(rule, maps) if is_mask else None, self._series)
                return True
            if verdict is Verdict.UNSURE:
                doubts.append(_doubt(pairs, "may be the mask of {}, or an image like any other"))
                sides.add(rule.map_words)
        if len(doubts) < RULES_TRIED or len(sides) > 1:  # a name that many folders share is a class's numbering
            self.doubts += doubts[:1]
        if unpaired := not doubts and self._lies_beside_images(series, look):
            self.maps |= dict.fromkeys(sample.path for sample in series.members)
        return unpaired

    def _belongs_elsewhere(self, sample: Sample, image: Sample) -> bool:
        """By the rule that gave this image its own mask, the map is that of a scene whose images are missing."""
        rules = (source.rule for source in self._sources if image.path in source.maps and not source.rule.extension)
        folder, stem = folder_of(sample.relative).lower(), stem_of(sample.relative)
        return any(
            rule.name(stem) == stem_of(image.relative)
            and rule.folder(folder) not in (None, folder_of(image.relative).lower())
            for rule in rules
            if rule.folder.edits or sample.relative.count("/") == image.relative.count("/")
        )

    def _judge(self, rule: Rule, pairs: list[tuple[Sample, Sample]]) -> tuple[Verdict, list[Look]]:
        by_size = sorted(spread(pairs, SIZED), key=lambda pair: -bytes_in(pair[0].path))
        subset = spread(by_size, SAMPLE)
        maps, images = ([self._look(sample.path) for sample in side] for side in zip(*subset, strict=True))
        other_format = all(extension_of(one.relative) != extension_of(other.relative) for one, other in subset)
        return judge(rule, maps, images, other_format, subset[0][1].path in self._paired), maps

    def _lies_beside_images(self, series: Series, look: Look) -> bool:
        """Label maps whose names match no image's, such as one for each object, are still no images."""
        parts = series.folder.split("/")
        named = next((index for index, part in enumerate(parts) if MASK.search(part)), None)
        if named is None or look.kind > Kind.SOFT:
            return False
        return look.holds_ids or "/".join(parts[:named]) in self._beside_images

    @functools.cached_property
    def _beside_images(self) -> set[str]:
        folders = (series.folder.split("/") for series in self._series)
        return {"/".join(parts[:n]) for parts in folders for n, part in enumerate(parts) if _holds_images(part)}

    def _apply(self, rule: Rule, rank: tuple[int, ...] | None, among: list[Series]) -> None:
        found: dict[str, Sample] = {}
        for series in among:
            pairs = [
                (sample, image)
                for sample, image in self._namesakes.pairs(rule, series)
                if not self.maps.get(sample.path) and sample.path not in self._paired and image.path not in self.maps
            ]
            found |= {image.path: sample for sample, image in reversed(pairs)}
            self.maps |= {sample.path: image.path for sample, image in pairs}
            if pairs:
                self._take_orphans(series, rule)
        self._paired |= found.keys()
        self._sources.append(_Source(rule, rank, found))

    def _take_orphans(self, series: Series, rule: Rule) -> None:
        """Maps whose images are missing. Where only a name or an extension marks maps, these may be images."""
        rest = [sample.path for sample in series.members if sample.path not in self.maps]
        if rule.folder.edits or kind_of([self._look(path) for path in spread(rest, SAMPLE)]) <= Kind.SOFT:
            self.maps |= dict.fromkeys(rest)

    def _choose(self) -> dict[str, str]:
        chosen: dict[str, _Source] = {}
        ranked = sorted((one for one in self._sources if one.rank is not None), key=lambda one: one.rank or ())
        for source in ranked:
            shared = [path for path in source.maps if path in chosen]
            if shared and (rival := chosen[shared[0]]).rank == source.rank:
                pairs = [(source.maps[path], rival.maps[path]) for path in shared if path in rival.maps]
                self.doubts.append(_doubt(pairs, "and {} are both label maps of one image", about_labels=True))
            if not (shared and source.rank and source.rank[0]):  # a field of view is no mask where others are missing
                chosen = dict.fromkeys(source.maps, source) | chosen
        return {path: source.maps[path].path for path, source in chosen.items()}


def _doubt(pairs: list[tuple[Sample, Sample]], question: str, about_labels: bool = False) -> Doubt:
    (one, other), sides = pairs[0], (frozenset(sample.path for sample in side) for side in zip(*pairs, strict=True))
    apart = folder_of(one.relative) != folder_of(other.relative)
    remedy = f"--masks {folder_of(one.path)}" if apart else "--masks and a pattern such as '*_mask.png'"
    remedy = f"Name the masks, as with {remedy}" + ", or say --masks none" * (not about_labels)
    return Doubt(f"{one.path} {question.format(other.path)}", remedy, next(sides), next(sides), about_labels)


def _holds_images(name: str) -> bool:
    return bool(IMAGE.search(name)) and not MASK.search(name)


def _is_hinted(series: Series) -> bool:
    return bool(MASK.search(series.words)) or _is_other(series)


def _is_other(series: Series) -> bool:
    return bool(OTHER_MAP.search(series.words))


def _size_of(series: Series) -> int:
    return bytes_in(series.members[0].path)
