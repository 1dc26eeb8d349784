"""How much more memory this process may take. Past a cgroup's limit it is killed, so it must ask beforehand."""

import ctypes
import math
import sys
from collections.abc import Iterator

from cyca.runtime import cgroups
from cyca.runtime.cgroups import number
from cyca.runtime.threads import local_processes

WORTH_ASKING = 2**25  # bytes; reading the limits takes longer than filling less


def room() -> float:
    """In bytes, under the tightest of its limits. Only Linux tells."""
    if sys.platform != "linux":
        return math.inf
    import resource

    own = [
        limit - 1024 * number(cgroups.PROC / "self/status", used)
        for kind, used in ((resource.RLIMIT_DATA, "VmData"), (resource.RLIMIT_AS, "VmSize"))
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY
    ]
    shared = min([1024 * number(cgroups.PROC / "meminfo", "MemAvailable") or math.inf, *_cgroup_rooms()])
    return max(min([*own, shared / local_processes()]), 0)


def require(size: int) -> None:
    """Raise `MemoryError` if so many more bytes would not fit."""
    if size >= WORTH_ASKING and size > room():
        release()
        if size > room():
            raise MemoryError


def release() -> None:
    """Hand back the freed blocks that glibc keeps, since they count against every limit."""
    if sys.platform == "linux":
        getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)(0)


def _cgroup_rooms() -> Iterator[float]:
    """Of its group and those above it, in either version. Cached files do not count, as the kernel drops them."""
    for folder, version in cgroups.groups("memory"):
        limit, usage, total = ("limit_in_bytes", "usage_in_bytes", "total_") if version == 1 else ("max", "current", "")
        if most := number(folder / f"memory.{limit}"):
            cached = sum(number(folder / "memory.stat", f"{total}{age}_file") for age in ("active", "inactive"))
            yield most - number(folder / f"memory.{usage}") + cached
