"""A progress bar on a terminal, and a line now and then elsewhere. Both follow the `cyca` logger's level."""

import contextlib
import datetime
import logging
import sys
import time
from collections.abc import Callable, Iterator

from cyca.runtime.crowding import mind_other_processes

log = logging.getLogger(__name__)
SECONDS_BETWEEN_LINES = 15


@contextlib.contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes how many of `total` are now done. Long work calls it, so it minds the cores too."""
    with _shown(label, total, done) as show:

        def advance(count: int) -> None:
            mind_other_processes()
            show(count)

        yield advance


@contextlib.contextmanager
def _shown(label: str, total: int, done: int) -> Iterator[Callable[[int], None]]:
    if not log.isEnabledFor(logging.INFO) or not sys.stderr.isatty():
        yield _lines(label, total, done)
        return
    from rich import progress as bars
    from rich.console import Console

    columns = bars.TextColumn(label), bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeRemainingColumn(), "left"
    # Records must stay on standard output unless that is this same terminal.
    console = Console(stderr=True, soft_wrap=True)
    with bars.Progress(
        *columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty(), speed_estimate_period=300
    ) as bar:
        task = bar.add_task(label, total=total, completed=done)
        yield lambda count: bar.update(task, completed=count)


def _lines(label: str, total: int, done: int) -> Callable[[int], None]:
    start = last = time.monotonic()

    def update(count: int) -> None:
        nonlocal last
        now = time.monotonic()
        if now - last >= SECONDS_BETWEEN_LINES and done < count < total:
            left = datetime.timedelta(seconds=round((now - start) / (count - done) * (total - count)))
            log.info("%s: %d of %d, %s left", label, count, total, left)
            last = now

    return update
