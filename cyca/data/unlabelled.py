"""Images whose labels must not count, but for the few that the user hands over for that purpose."""

from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

from cyca.data.dataset import digests_of, refuse
from cyca.data.labels import folded
from cyca.data.layout import Layout, Sample
from cyca.errors import CycaError
from cyca.io.files import digest_of_bytes


class Unlabelled(NamedTuple):
    samples: list[Sample]
    digest: str


def by_content(layouts: Sequence[Layout], option: str, labelled: Sequence[Sample] = ()) -> Unlabelled:
    """In the order of their contents, so that not even the names of class folders can steer training.

    The `labelled` images give their labels to those with the same content, or else join them.
    """
    refuse([problem for layout in layouts for problem in layout.unreadable])
    samples = [
        Sample(sample.path, sample.relative, volume=sample.volume) for layout in layouts for sample in layout.samples
    ]
    if len(samples) < 2:
        raise CycaError(f"{option}: {layouts[0].root} has one image. This needs more, and best some hundreds.")
    known = _by_digest(labelled)
    digests = digests_of([sample.path for sample in samples])
    pairs = [(digest, known.get(digest, sample)) for digest, sample in zip(digests, samples, strict=True)]
    pairs = sorted(pairs + [(digest, known[digest]) for digest in known.keys() - set(digests)], key=itemgetter(0))
    identity = "".join(digest + (sample.label or "") for digest, sample in pairs)
    return Unlabelled([sample for _, sample in pairs], digest_of_bytes(identity.encode()))


def _by_digest(labelled: Sequence[Sample]) -> dict[str, Sample]:
    known: dict[str, Sample] = {}
    for digest, sample in zip(digests_of([sample.path for sample in labelled]), labelled, strict=True):
        if folded(str((first := known.setdefault(digest, sample)).label)) != folded(str(sample.label)):
            raise CycaError(
                f"--tgt-labels: {first.path} is labelled {first.label!r}, and the same image is labelled "
                f"{sample.label!r} as {sample.path}. Remove one."
            )
    return known
