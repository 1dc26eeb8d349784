"""How the path of a mask turns into that of its image, learnt from one pair and applied to the rest."""

import difflib
import re
from dataclasses import dataclass

from cyca.data.discovery.hints import MASK, split_named
from cyca.data.layout import folder_of, stem_of

WORD = re.compile(r"[^\W\d_]+|\d+")
_TOKEN = re.compile(rf"{WORD.pattern}|.", re.DOTALL)


@dataclass(frozen=True)
class Rewrite:
    """What two names share is free to vary, and the rest is replaced."""

    pattern: str
    template: str
    edits: tuple[tuple[str, str], ...]

    @staticmethod
    def between(old: str, new: str) -> Rewrite:
        olds, news = _TOKEN.findall(old), _TOKEN.findall(new)
        pattern, template, edits = "", "", []
        matcher = difflib.SequenceMatcher(lambda token: not token.isalnum(), olds, news, autojunk=False)
        for action, start, stop, new_start, new_stop in matcher.get_opcodes():
            before, after = "".join(olds[start:stop]), "".join(news[new_start:new_stop])
            if action == "equal" and (shared := re.fullmatch(r"(?s)([\W_]*)[^\W_](?:.*[^\W_])?([\W_]*)", before)):
                # The separators next to an edit hold it in place.
                left, right = shared[1] * (start > 0), shared[2] * (stop < len(olds))
                pattern += f"{re.escape(left)}(.+){re.escape(right)}"
                template += f"{_literal(left)}{{}}{_literal(right)}"
            else:
                pattern, template = pattern + re.escape(before), template + _literal(after)
                edits += [(before, after)] * (action != "equal")
        return Rewrite(pattern, template, tuple(edits)) if edits else Rewrite("(.*)", "{}", ())

    def __call__(self, text: str) -> str | None:
        if not self.edits:
            return text
        match = re.fullmatch(self.pattern, text, re.DOTALL)
        return match and self.template.format(*match.groups())


def _literal(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


@dataclass(frozen=True)
class Rule:
    folder: Rewrite
    name: Rewrite
    extension: str | None  # of the maps, where nothing else sets them apart

    @staticmethod
    def between(map_path: str, image_path: str) -> Rule:
        folder = Rewrite.between(folder_of(map_path).lower(), folder_of(image_path).lower())
        name = Rewrite.between(stem_of(map_path), stem_of(image_path))
        return Rule(folder, name, None if folder.edits or name.edits else extension_of(map_path))

    @property
    def map_words(self) -> str:
        return " ".join(old for old, _ in (*self.folder.edits, *self.name.edits))

    @property
    def image_words(self) -> str:
        return " ".join(new for _, new in (*self.folder.edits, *self.name.edits))

    @property
    def is_plausible(self) -> bool:
        """It may not lead to another frame, scene or split."""
        if any(old.isdecimal() and new.isdecimal() for old, new in self.folder.edits):
            return False
        if any(re.search(r"\d", old) and re.search(r"\d", new) for old, new in self.name.edits):
            return False
        splits = {split_named(self.map_words), split_named(" ".join(new for _, new in self.folder.edits))}
        return len(splits - {None}) < 2 and ("{}" in self.name.template or self._name_is_tagged)

    @property
    def needs_no_second_pair(self) -> bool:
        return not self.name.edits or self._name_is_tagged or not any(new for _, new in self.name.edits)

    @property
    def _name_is_tagged(self) -> bool:
        return any(MASK.search(old) for old, _ in self.name.edits)

    @property
    def only_adds(self) -> bool:
        """The map's path is the image's with a tag or another extension, which classes' paths are not."""
        return all(old.startswith(new) for old, new in (*self.folder.edits, *self.name.edits))


def extension_of(relative: str) -> str:
    name = relative.rpartition("/")[2]
    return name.rpartition(".")[2].lower() if "." in name else ""
