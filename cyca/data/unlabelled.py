"""Images whose labels must not count."""

from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

from cyca.data.dataset import digests_of, refuse
from cyca.data.layout import Layout, Sample
from cyca.errors import CycaError
from cyca.io.files import digest_of_bytes


class Unlabelled(NamedTuple):
    samples: list[Sample]
    digest: str


def by_content(layouts: Sequence[Layout], option: str) -> Unlabelled:
    """In the order of their contents, so that not even the names of class folders can steer training."""
    refuse([problem for layout in layouts for problem in layout.unreadable])
    samples = [Sample(sample.path, sample.relative) for layout in layouts for sample in layout.samples]
    if len(samples) < 2:
        raise CycaError(f"{option}: {layouts[0].root} has one image. This needs more, and best some hundreds.")
    digests = digests_of([sample.path for sample in samples])
    ordered = [sample for _, sample in sorted(zip(digests, samples, strict=True), key=itemgetter(0))]
    return Unlabelled(ordered, digest_of_bytes("".join(sorted(digests)).encode()))
