"""What every command that turns a folder of images into another has in common: planning, resuming and reporting."""

import contextlib
import errno
import functools
import logging
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cyca.config.options import Shard
from cyca.data.layout import Layout, Sample
from cyca.errors import CycaError, UsageError, explain
from cyca.inference.folder_jobs import COPIED, note_sources, plan, refuse_clashes, with_more
from cyca.inference.folder_jobs import Job as Job
from cyca.inference.folder_jobs import Record as Record
from cyca.inference.leftovers import Leftovers
from cyca.inference.pipeline import Processor, stream
from cyca.io.files import digest_of_bytes, digest_of_file
from cyca.io.journal import SIDE_FOLDER, Content, Origin, OutputFolder
from cyca.runtime.distributed import Ranks
from cyca.runtime.progress import progress

log = logging.getLogger(__name__)

OnRecord = Callable[[Record], None]
Publish = Callable[[Job, str, Content], None]


@dataclass
class Summary:
    out: Path | None
    written: int = 0
    already_done: int = 0
    carried_over: int = 0
    failed: list[tuple[str, str]] = field(default_factory=list)  # each input with the reason
    records: list[Record] = field(default_factory=list)  # predictions, if no on_record took them
    seconds: float = 0.0
    removed: int = 0  # earlier outputs that newer ones replace

    def fail(self, src: str, reason: object, on_record: OnRecord) -> None:
        log.error("%s: %s", src, reason)
        self.failed.append((src, str(reason)))
        on_record({"src": src, "error": str(reason)})

    def merged(self, ranks: Ranks) -> Summary:
        """The first rank gets the whole job's, and the others an empty one.

        torchrun stops every process once one has failed, so a bad image may fail only the first, and only at the end.
        """
        parts, whole = ranks.gather(self), Summary(self.out, seconds=self.seconds)
        for part in parts * ranks.is_main:
            for name in "written", "already_done", "carried_over", "removed", "failed", "records":
                setattr(whole, name, getattr(whole, name) + getattr(part, name))
        return whole


@dataclass(frozen=True)
class Batching:
    """Which part of a folder this process does, and whom it tells."""

    shard: Shard
    ranks: Ranks
    overwrite: bool
    on_record: OnRecord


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
    processor_for: Callable[[Publish], Processor],
    label: str,
    batching: Batching,
    carried: Sequence[Sample] = (),
    made: Sequence[tuple[Sample, bytes]] = (),
    run: Callable[[list[Job], Any], Generator] = stream,
) -> Summary:
    """Do a shard's unfinished jobs, copy the `carried` files, and write the `made` ones beside them.

    `run` takes those jobs through the processor.
    """
    start, summary, on_record, overwrite = (
        time.monotonic(),
        Summary(outputs.root),
        batching.on_record,
        batching.overwrite,
    )
    extras = [Job(sample, sample.relative, COPIED) for sample in carried]
    extras += [Job(sample, sample.relative, digest_of_bytes(content), content=content) for sample, content in made]
    refuse_clashes(with_more([*jobs, *extras]))
    note_sources(layout, jobs, extras)
    leftovers = Leftovers(outputs, layout, jobs, extras)
    shard = batching.ranks.part_of(batching.shard, [job.target for job in jobs])
    jobs, extras = shard.of(jobs), list(shard.of(extras))
    with contextlib.ExitStack() as stack:
        publish = functools.partial(_publish, _begin(stack, leftovers, jobs, extras, overwrite), outputs)
        for src, reason in shard.of(layout.unreadable):
            summary.fail(src, reason, on_record)
        _carry_over(extras, publish, summary, on_record)
        pending = [job for job in jobs if job.is_pending]
        outcomes: Iterator = (
            stack.enter_context(contextlib.closing(run(pending, processor_for(publish)))) if pending else iter(())
        )
        advance = stack.enter_context(progress(label, len(jobs), finished := len(jobs) - len(pending)))
        for job in jobs:
            finished += job.is_pending
            outcome: object = job.problem or (outputs.facts_of(job.target) if job.done else next(outcomes)[1])
            if isinstance(outcome, dict):
                summary.already_done += job.done
                summary.written += not job.done
                on_record({"src": "", "out": outputs.path(job.target), **outcome} | {"src": job.sample.path})
            else:
                job.error = str(outcome)
                summary.fail(job.sample.path, outcome, on_record)
            advance(finished)
        summary.removed = leftovers.tidy(
            [job for job in (*jobs, *extras) if not job.problem], overwrite, shard.total == 1
        )
    summary.seconds = time.monotonic() - start
    return summary.merged(batching.ranks)


def _begin(
    stack: contextlib.ExitStack, leftovers: Leftovers, jobs: Sequence[Job], extras: Sequence[Job], overwrite: bool
) -> Callable[..., None] | None:
    """Plan the work. If there is any, claim its files and return the function that writes them."""
    outputs = leftovers.outputs

    def has_work() -> bool:
        plan(jobs, outputs, overwrite)
        if not overwrite and not all(job.done for job in jobs):
            leftovers.check_one_maker()
        leftovers.revise_made_files()
        plan(extras, outputs, overwrite)
        return any(job.is_pending for job in (*jobs, *extras))

    pending, overtaken = has_work(), outputs.catch_up()
    if not pending and (not overtaken or all(job.done for job in (*jobs, *extras))):
        return None
    claims, settings = (
        [job.target for job in jobs if not job.done],
        "" if overwrite else min(leftovers.settings, default=""),
    )
    write = stack.enter_context(outputs.writing(claims, settings))
    if outputs.catch_up() or overtaken:  # another run has written since the plan was made
        has_work()
    return write


def _carry_over(extras: Sequence[Job], publish: Publish, summary: Summary, on_record: OnRecord) -> None:
    for job in extras:
        try:
            if job.is_pending:
                publish(
                    job, digest_of_file(job.sample.path), Path(job.sample.path) if job.content is None else job.content
                )
                summary.carried_over += 1
        except (CycaError, FileNotFoundError, PermissionError) as error:
            job.error = explain(error)
        if job.problem:
            summary.fail(job.sample.path, job.problem, on_record)


def _publish(write: Callable[..., None] | None, outputs: OutputFolder, job: Job, digest: str, content: Content) -> None:
    assert write is not None
    try:
        write(job.target, Origin(job.settings, job.stamp, digest, job.facts, job.source), content)
    except OSError as error:
        path = outputs.path(job.target)
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS):  # no later file would fare better
            raise OSError(error.errno, f"{error.strerror}. Make room and run the command again.", path) from None
        raise CycaError(f"cannot write {path}: {error.strerror}.") from None


def log_summary(summary: Summary, noun: str = "image") -> None:
    if not (summary.written or summary.failed or summary.carried_over or summary.removed):
        log.info("Nothing to do: %s is up to date.", summary.out)
        return
    parts = [
        f"{summary.written} {noun}{'s' * (summary.written != 1)} written to {summary.out} in {summary.seconds:.1f} s"
    ]
    counts = {
        "already done": summary.already_done,
        "other files carried over": summary.carried_over,
        "outdated removed": summary.removed,
        "failed": len(summary.failed),
    }
    log.info("%s.", ", ".join(parts + [f"{count} {what}" for what, count in counts.items() if count]))
