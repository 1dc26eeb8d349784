"""What every command that turns a folder of images into another has in common: planning, resuming and reporting."""

import contextlib
import errno
import functools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cyca.data.layout import Item, Layout
from cyca.data.outputs import SIDE_FOLDER, Origin, OutputFolder, State, source_stamp
from cyca.errors import CycaError, UsageError, explain
from cyca.files import digest_of_bytes, digest_of_file
from cyca.inference.pipeline import Stages, stream
from cyca.progress import progress
from cyca.ranks import Ranks
from cyca.settings import Shard

log = logging.getLogger(__name__)

Record = dict[str, object]
OnRecord = Callable[[Record], None]
Publish = Callable[["Job", str, bytes | Path], None]
COPIED = "copied"
_REFUSALS = {
    State.FOREIGN: "{} exists, and cyca did not make it or it has been changed since. Move it, or add --overwrite.",
    State.INPUT: "{} is an input, and cyca never changes those. Choose another --out.",
}


@dataclass(slots=True)
class Job:
    item: Item
    target: str  # relative to the output folder
    settings: str
    stamp: str = ""
    done: bool = False
    error: str | None = None  # what is wrong with the input
    refusal: str | None = None  # or with the output's place
    more: Sequence[Job] = ()  # further files that are made with this one
    facts: Record | None = None

    @property
    def problem(self) -> str | None:
        return self.error or self.refusal

    @property
    def is_pending(self) -> bool:
        return not self.done and self.problem is None


@dataclass
class Summary:
    out: Path | None
    written: int = 0
    already_done: int = 0
    carried_over: int = 0
    failed: list[tuple[str, str]] = field(default_factory=list)  # each input with the reason
    records: list[Record] = field(default_factory=list)  # predictions, if no on_record took them
    seconds: float = 0.0

    def fail(self, src: str, reason: object, on_record: OnRecord) -> None:
        log.error("%s: %s", src, reason)
        self.failed.append((src, str(reason)))
        on_record({"src": src, "error": str(reason)})

    def merged(self, ranks: Ranks) -> Summary:
        """The first rank gets the whole job's, and the others an empty one.

        torchrun stops every process once one has failed, so a bad image may fail only the first, and only at the end.
        """
        parts, whole = ranks.gather(self), Summary(self.out, seconds=self.seconds)
        for part in parts * ranks.leads:
            for name in "written", "already_done", "carried_over", "failed", "records":
                setattr(whole, name, getattr(whole, name) + getattr(part, name))
        return whole


def check_output_folder(out: Path, src: Path | None) -> None:
    if out.exists() and not out.is_dir():
        raise UsageError(f"--out: {out} is a file. Name a folder.")
    if src is None or not src.is_dir() or not out.exists():
        return
    if out.samefile(src):
        raise UsageError(f"--out: {out} is --src itself, and cyca never changes its inputs. Choose another folder.")
    if out.resolve().is_relative_to(src.resolve()) and any(out.iterdir()) and not (out / SIDE_FOLDER).is_dir():
        raise UsageError(f"--out: {out} is a part of --src that holds files. Choose a new folder.")


def write_folder(
    layout: Layout,
    jobs: Sequence[Job],
    outputs: OutputFolder,
    stages_for: Callable[[Publish], Stages],
    *,
    label: str,
    shard: Shard,
    ranks: Ranks,
    overwrite: bool,
    on_record: OnRecord,
    carried: Sequence[Item] = (),
    made: Sequence[tuple[Item, bytes]] = (),
) -> Summary:
    """Do a shard's unfinished jobs, copy the `carried` files, and write the `made` ones beside them."""
    start, summary = time.monotonic(), Summary(outputs.root)
    contents = dict(made)
    extras: Sequence[Job] = [
        *(Job(item, item.relative, COPIED) for item in carried),
        *(Job(item, item.relative, digest_of_bytes(content)) for item, content in made),
    ]
    _refuse_clashes([*jobs, *(other for job in jobs for other in job.more), *extras])
    shard = ranks.part_of(shard, [job.target for job in jobs])
    jobs, extras = shard.of(jobs), shard.of(extras)

    def plan() -> bool:
        """Whether there is anything to write."""
        _plan(jobs, outputs, overwrite, redo_ours=overwrite)
        _plan(extras, outputs, overwrite, redo_ours=True)
        return any(job.is_pending for job in (*jobs, *extras))

    with contextlib.ExitStack() as stack:
        write, has_work, overtaken = None, plan(), outputs.catch_up()
        if has_work or (overtaken and not all(job.done for job in (*jobs, *extras))):
            write = stack.enter_context(outputs.writing([job.target for job in jobs if not job.done]))
            if outputs.catch_up() or overtaken:  # another run has written since the plan was made
                plan()
        publish = functools.partial(_publish, write, outputs)
        for src, reason in shard.of(layout.unreadable):
            summary.fail(src, reason, on_record)
        for job in extras:
            try:
                if job.is_pending:
                    publish(job, digest_of_file(job.item.path), contents.get(job.item, Path(job.item.path)))
                    summary.carried_over += 1
            except (CycaError, FileNotFoundError, PermissionError) as error:
                job.error = explain(error)
            if job.problem:
                summary.fail(job.item.path, job.problem, on_record)
        pending = [job for job in jobs if job.is_pending]
        outcomes: Iterator = (
            stack.enter_context(contextlib.closing(stream(pending, stages_for(publish)))) if pending else iter(())
        )
        advance = stack.enter_context(progress(label, len(jobs), finished := len(jobs) - len(pending)))
        for job in jobs:
            outcome: object = job.problem or (outputs.facts_of(job.target) if job.done else next(outcomes)[1])
            if isinstance(outcome, dict):
                summary.already_done += job.done
                summary.written += not job.done
                on_record({"src": "", "out": outputs.path(job.target), **outcome} | {"src": job.item.path})
            else:
                summary.fail(job.item.path, outcome, on_record)
            advance(finished := finished + job.is_pending)
    summary.seconds = time.monotonic() - start
    return summary.merged(ranks)


def _publish(
    write: Callable[..., None] | None, outputs: OutputFolder, job: Job, digest: str, content: bytes | Path
) -> None:
    assert write is not None
    try:
        write(job.target, Origin(job.settings, job.stamp, digest, job.facts), content)
    except OSError as error:
        path = outputs.path(job.target)
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS):  # no later file would fare better
            raise OSError(error.errno, f"{error.strerror}. Make room and run the command again.", path) from None
        raise CycaError(f"cannot write {path}: {error.strerror}.") from None


def _refuse_clashes(jobs: list[Job]) -> None:
    first: dict[str, Job] = {}
    for job in jobs:
        other = first.setdefault(job.target, job)
        if other.item.path != job.item.path:
            for one, two in (job, other), (other, job):
                one.error = f"its output {job.target} would also be that of {two.item.path}. Rename one of them."


def _plan(jobs: Sequence[Job], outputs: OutputFolder, overwrite: bool, redo_ours: bool) -> None:
    for job in jobs:
        job.stamp = source_stamp(job.item.path)
        state = outputs.state(job.target, job.item.path, job.settings)
        job.done = state is State.DONE and job.error is None
        if state is State.OTHER_SETTINGS and not redo_ours:
            raise CycaError(
                f"--out: {outputs.path(job.target)} was made with another checkpoint or other settings. "
                "Choose another --out, or add --overwrite to redo it."
            )
        refused = state is State.INPUT or (state is State.FOREIGN and not overwrite)
        job.refusal = _REFUSALS[state].format(outputs.path(job.target)) if refused else None
        _plan(job.more, outputs, overwrite, redo_ours)
        for other in job.more:
            job.done, job.refusal = job.done and other.done, job.refusal or other.problem


def log_summary(summary: Summary) -> None:
    if not summary.written and not summary.failed:
        log.info("Nothing to do: %s is up to date.", summary.out)
        return
    parts = [
        f"{summary.written} image{'s' * (summary.written != 1)} written to {summary.out} in {summary.seconds:.1f} s"
    ]
    counts = {
        "already done": summary.already_done,
        "other files carried over": summary.carried_over,
        "failed": len(summary.failed),
    }
    log.info("%s.", ", ".join(parts + [f"{count} {what}" for what, count in counts.items() if count]))
