"""Worker threads leave the cores to the network's thread."""

import sys

import pytest
import torch

from cyca.threads import Workers, in_threads, use_openmp_threads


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
