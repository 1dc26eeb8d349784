"""The files that a command makes in a folder, and which of them are still to do."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from cyca.data.discovery.annotations import image_stem
from cyca.data.layout import Layout, Sample, folder_of
from cyca.io.journal import OutputFolder, Source, State, source_stamp

Record = dict[str, object]
COPIED = "copied"
_REFUSALS = {
    State.FOREIGN: "{} exists, and cyca did not make it or it has been changed since. Move it, or add --overwrite.",
    State.OTHER_SOURCE: "{} was made from a file of another --src. Choose another --out, or add --overwrite.",
    State.INPUT: "{} is an input, and cyca never changes those. Choose another --out.",
}


@dataclass(slots=True)
class Job:
    sample: Sample
    target: str  # relative to the output folder
    settings: str
    stamp: str = ""
    done: bool = False
    error: str | None = None  # what is wrong with the input
    refusal: str | None = None  # or with the output's place
    more: Sequence[Job] = ()  # further files that are made with this one
    facts: Record | None = None
    source: Source | None = None
    content: bytes | None = None  # of a file that the command makes up, such as a table

    @property
    def problem(self) -> str | None:
        return self.error or self.refusal

    @property
    def is_pending(self) -> bool:
        return not self.done and self.problem is None


def with_more(jobs: Iterable[Job]) -> Iterator[Job]:
    return (one for job in jobs for one in (job, *job.more))


def names_under(root: Path) -> Callable[[str], str]:
    """Gives a path relative to the root, or in full if it lies elsewhere."""
    here, prefix = os.getcwd(), os.path.join(os.path.abspath(root), "")
    return lambda path: os.path.normpath(os.path.join(here, path)).removeprefix(prefix)


def note_sources(layout: Layout, jobs: Sequence[Job], extras: Sequence[Job]) -> None:
    """A mask belongs to its image, and another annotation to the image of its name: beside it, or else the only one."""
    real, name_of = os.path.realpath(layout.root), names_under(layout.root)
    images = {job.sample.path: job.sample for job in jobs}
    owners = layout.owners | {sample.mask: path for path, sample in images.items() if sample.mask}
    namesakes: dict[object, str | None] = {}
    for path, sample in images.items() if extras else ():
        for key in _keys(sample):
            namesakes[key] = None if key in namesakes else path
    for job in with_more([*jobs, *extras]):
        path, owner = job.sample.path, None
        if path not in images:
            owner = owners.get(path) or next(filter(None, map(namesakes.get, _keys(job.sample))), None)
        job.source = Source(real, name_of(path), owner and name_of(owner))


def _keys(sample: Sample) -> tuple[object, object]:
    return (folder_of(sample.relative), stem := image_stem(sample.relative)), stem


def refuse_clashes(jobs: Iterable[Job]) -> None:
    first: dict[str, Job] = {}
    for job in jobs:
        other = first.setdefault(job.target, job)
        if other.sample.path != job.sample.path:
            for one, two in (job, other), (other, job):
                one.error = f"its output {job.target} would also be that of {two.sample.path}. Rename one of them."


def plan(jobs: Sequence[Job], outputs: OutputFolder, overwrite: bool) -> None:
    for job in jobs:
        job.stamp = source_stamp(job.sample.path)
        state = outputs.state(job.target, job.sample.path, job.settings, job.sample.label)
        job.done = state is State.DONE and job.error is None
        refused = state is State.INPUT or (state in _REFUSALS and not overwrite)
        job.refusal = _REFUSALS[state].format(outputs.path(job.target)) if refused else None
        plan(job.more, outputs, overwrite)
        for other in job.more:
            job.done, job.refusal = job.done and other.done, job.refusal or other.problem
