"""Files that are named alike, and finding their namesakes elsewhere in a tree."""

import functools
import heapq
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cyca.data.discovery.hints import IMAGE, MASK, OTHER_MAP
from cyca.data.discovery.looks import spread
from cyca.data.discovery.rules import WORD, Rule, extension_of
from cyca.data.layout import Sample, folder_of, stem_of

SMALL_FOLDER = 8  # files, as where each sample has a folder of its own: there a tag need not recur
PROBES, PARTNERS, COMPARED, TRIED = 3, 6, 2000, 24  # bounds on the search for a series' rules
_HEAD = re.compile(r"[^\W\d_]*")
_TAIL = re.compile(r"(?:(?<=[\W_])\d?|(?<=\d))[^\W\d_]+(?:\d[^\W\d_]*|[_-]\d)?$")


@dataclass(frozen=True, eq=False)
class Series:
    """The files of one folder that share an extension and the words at both ends of their names."""

    folder: str
    tag: str
    extension: str
    members: list[Sample]

    @property
    def words(self) -> str:
        return f"{self.folder}/{self.tag}"


def series_in(rasters: Iterable[Sample]) -> list[Series]:
    found = []
    for folder, inside in itertools.groupby(rasters, lambda sample: folder_of(sample.relative)):
        samples, groups = list(inside), defaultdict(list)
        ends = [_ends(stem_of(sample.relative)) for sample in samples]
        counts = Counter(itertools.chain.from_iterable(ends))
        least = 1 if len(samples) <= SMALL_FOLDER else max(2, len(samples) // 100)
        tags = {word for word, count in counts.items() if count >= least or MASK.search(word)}
        for sample, (head, tail) in zip(samples, ends, strict=True):
            groups[head * (head in tags), tail * (tail in tags), extension_of(sample.relative)].append(sample)
        found += [Series(folder.lower(), f"{head} {tail}", end, some) for (head, tail, end), some in groups.items()]
    return found


def _ends(stem: str) -> tuple[str, str]:
    head, tail = _HEAD.match(stem), _TAIL.search(stem[-24:])
    return head[0] if head else "", tail[0] if tail else ""


class Namesakes:
    """Looks among `rasters` for the images that maps belong to."""

    def __init__(self, rasters: Sequence[Sample]) -> None:
        self.rasters = rasters

    @functools.cached_property
    def _by_place(self) -> dict[tuple[str, str], list[Sample]]:
        places = defaultdict(list)
        for sample in self.rasters:
            places[folder_of(sample.relative).lower(), stem_of(sample.relative)].append(sample)
        return places

    @functools.cached_property
    def _by_word(self) -> dict[str, list[Sample]]:
        words = defaultdict(list)
        for sample in self.rasters:
            for word in _words_in(sample):
                words[word].append(sample)
        return words

    @functools.cached_property
    def _stems(self) -> Counter[str]:
        return Counter(stem for _, stem in self._by_place)

    def pairs(self, rule: Rule, series: Series, members: Sequence[Sample] | None = None) -> list[tuple[Sample, Sample]]:
        """Each map that has an image by this rule, with that image."""
        if (folder := rule.folder(series.folder)) is None or rule.extension not in (None, series.extension):
            return []
        return [
            (sample, image)
            for sample in members or series.members
            if (stem := rule.name(stem_of(sample.relative))) is not None
            for image in self._by_place.get((folder, stem), ())
            if image is not sample
        ]

    def rules_for(self, series: Series) -> dict[Rule, Sample]:
        """The likeliest first, each with an image that it leads to."""
        twins = [sample for sample in series.members if self._stems[stem_of(sample.relative)] > 1]
        tried, own = spread(twins or series.members, TRIED), set(map(id, series.members))
        pseudo_labels = dict.fromkeys(
            Rule.between(probe.relative, image.relative)
            for probe in spread(tried, PROBES)
            for image in self._nearest(probe, own)
        )
        found = {rule: dict(self.pairs(rule, series, tried)) for rule in pseudo_labels if rule.is_plausible}

        def oddness(rule: Rule) -> tuple[int, bool, int, bool]:
            """A scene's masks go with that scene's images, so the rule that changes least is best."""
            partner, changed = next(iter(found[rule].values())), len(WORD.findall(rule.map_words))
            return _map_words(partner), 2 * len(found[rule]) <= len(tried), changed, not IMAGE.search(rule.image_words)

        rules = sorted((rule for rule in found if len(found[rule]) >= 2 - rule.needs_no_second_pair), key=oddness)
        return {rule: next(iter(found[rule].values())) for rule in rules[:PARTNERS]}

    def _nearest(self, probe: Sample, own: set[int]) -> list[Sample]:
        """Other series' files that share the most with a path, found by its rarest words."""
        words, found = _words_in(probe), dict[int, Sample]()
        for word in sorted(words, key=lambda word: (len(self._by_word.get(word, ())), word)):
            sharing = (sample for sample in self._by_word.get(word, ()) if id(sample) not in own)
            found |= {id(sample): sample for sample in itertools.islice(sharing, COMPARED - len(found))}
        found = found or {id(sample): sample for sample in self.rasters[:COMPARED] if id(sample) not in own}
        stem, own_words = stem_of(probe.relative), _map_words(probe)

        def distance(sample: Sample) -> tuple[bool, int, bool, int]:
            theirs, name = _words_in(sample), stem_of(sample.relative)
            extra = " ".join(theirs - words)
            return (
                _map_words(sample) >= own_words > 0,
                -len(theirs & words) - (name == stem),
                not IMAGE.search(extra),
                len(theirs),
            )

        return heapq.nsmallest(PARTNERS, found.values(), key=distance)


def _words_in(sample: Sample) -> set[str]:
    return set(WORD.findall(f"{folder_of(sample.relative).lower()}/{stem_of(sample.relative)}"))


def _map_words(sample: Sample) -> int:
    return len(MASK.findall(sample.relative)) + len(OTHER_MAP.findall(sample.relative))
