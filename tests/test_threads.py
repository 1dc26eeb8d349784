"""Worker threads leave the cores to the network's thread, and a fork leaves none to wait for."""

import subprocess
import sys

import pytest
import torch
from helpers import photo, save
from jobs import results

from cyca.runtime.threads import Workers, in_threads, use_openmp_threads


@pytest.mark.skipif(sys.platform != "linux", reason="GNU OpenMP")
def test_workers_start_no_threads_of_their_own():
    before = torch.get_num_threads()

    def widened():
        use_openmp_threads(3)
        return torch.get_num_threads()

    with Workers(1) as workers:
        assert [workers.submit(task).result() for task in (widened, torch.get_num_threads)] == [3, 1]
    assert set(in_threads(lambda _: torch.get_num_threads(), range(9))) == {1}
    assert torch.get_num_threads() == before


FORKING = """
import multiprocessing, cyca, torch

def work(out):
    assert cyca.info("src")["images"] == 2
    assert cyca.translate("src", "g.pth", out, device="cpu", precision="float32").written == 2
    (torch.ones(2**20) * 2).sum()
    return torch.get_num_threads()

torch.set_num_threads(2)
work("before")
multiprocessing.set_start_method("fork")
with multiprocessing.Pool(1) as pool:
    assert pool.apply_async(work, ["child"]).get(200) == 2
work("after")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="others do not fork")
def test_a_forked_child_of_a_busy_parent_gives_the_same_results(network):
    save("src/a.png", photo(128, 128)), save("src/b.png")
    subprocess.run([sys.executable, "-c", FORKING], check=True)
    assert results("before") == results("child") == results("after")
