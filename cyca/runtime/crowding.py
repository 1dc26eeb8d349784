"""Getting along with other busy processes.

Between operations, GNU OpenMP's threads spin for some milliseconds. That is fastest on idle cores. Where one shares its
core with another process, the rest wait for its turn at every operation, and a step takes ten times as long. OpenMP
stops spinning by itself once it has more threads than cores. So while the cores are crowded, an idle team of threads is
kept. The number that work does not change, and neither do the results.
"""

import ctypes
import os
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from cyca.runtime import cgroups

SECONDS_BETWEEN_LOOKS = 0.3  # Linux counts in hundredths
CROWDED = 0.25  # cores that are wanted beyond those that there are


class _Crowding:
    def __init__(self) -> None:
        self.last = -SECONDS_BETWEEN_LOOKS, 0.0
        self.idle_team: ThreadPoolExecutor | None = None

    def look(self) -> None:
        torch, now = sys.modules.get("torch"), time.monotonic()
        if now - self.last[0] < SECONDS_BETWEEN_LOOKS or not torch or (threads := torch.get_num_threads()) == 1:
            return
        cores = os.sched_getaffinity(0)
        (then, before), self.last = self.last, (now, _busy_seconds(cores) - time.process_time())
        if then < 0:
            return
        crowded = (self.last[1] - before) / (now - then) + threads > len(cores) + CROWDED
        if crowded and self.idle_team is None and hasattr(library := ctypes.CDLL(None), "GOMP_parallel"):
            self.idle_team = ThreadPoolExecutor(1, "cyca")
            self.idle_team.submit(library.GOMP_parallel, library.free, None, len(cores) + 1, 0)
        elif not crowded:
            self.dismiss()

    def dismiss(self) -> None:
        if self.idle_team is not None:
            self.idle_team.shutdown()  # a team ends with its thread
            self.idle_team = None


def _busy_seconds(cores: set[int]) -> float:
    """In user, nice and system mode."""
    rows = re.findall(r"^cpu(\d+) (\d+) (\d+) (\d+)", cgroups.text(cgroups.PROC / "stat"), re.M)
    return sum(sum(map(int, ticks)) for core, *ticks in rows if int(core) in cores) / os.sysconf("SC_CLK_TCK")


_crowding = _Crowding()
if sys.platform == "linux":
    os.register_at_fork(before=_crowding.dismiss)


def mind_other_processes() -> None:
    """Call this often during long work."""
    if sys.platform == "linux":
        _crowding.look()
