"""How many threads work, and how they wait."""

import os
import sys
from pathlib import Path

import pytest
import torch
from helpers import write

from cyca.runtime import cgroups, crowding, threads

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells its quotas and its load")


@pytest.fixture(autouse=True)
def own_proc(monkeypatch):
    monkeypatch.setattr(cgroups, "PROC", Path("proc")), monkeypatch.setattr(cgroups, "CGROUPS", Path("groups"))
    monkeypatch.setattr(threads, "_quota", threads._quota.__wrapped__)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("quota", "cores"), [(None, 16), (400_000, 4), (20_000, 1), (6_400_000, 16)])
def test_a_containers_quota_bounds_the_cores(monkeypatch, version, quota, cores):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 16)
    write("proc/self/cgroup", "0::/job/step\n" if version == 2 else "4:cpuset:/other\n3:cpu,cpuacct:/job/step\n")
    write("groups/job/cpu.max", f"{quota or 'max'} 100000\n" * (version == 2))
    write("groups/cpu,cpuacct/job/cpu.cfs_quota_us", f"{quota or -1}\n")
    write("groups/cpu,cpuacct/job/cpu.cfs_period_us", "100000\n")
    assert threads.cpu_cores() == cores


def test_an_idle_team_is_kept_while_others_use_our_cores(monkeypatch):
    watcher, clock, kept = crowding._Crowding(), [100.0], []
    monkeypatch.setattr(crowding.time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(crowding.time, "process_time", lambda: clock[0])  # one core's worth is our own
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {0, 1})
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    for second, others in enumerate([0, 0, 100, 200, 205]):
        clock[0] += 1
        write("proc/stat", f"cpu0 {100 * second} 0 0 7\ncpu1 {others} 0 0 7\ncpu2 {100 * second} 0 0 7\n")
        watcher.look()
        kept.append(watcher.idle_team is not None)
    assert kept == [False, False, True, True, False]
