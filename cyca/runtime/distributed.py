"""The processes that do one job together. `torchrun` or `--devices` starts them; alone, all of this does nothing."""

import atexit
import contextlib
import datetime
import functools
import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed

from cyca.config.options import RENDEZVOUS_VARIABLE, Shard
from cyca.errors import CycaError, LostRank, UsageError, explain
from cyca.runtime.devices import choose_device, name_of
from cyca.runtime.threads import cpu_cores

log = logging.getLogger(__name__)
# A rank that dies is noticed at once. These are for a machine that falls silent.
STEP_TIMEOUT, WAITING_TIMEOUT = datetime.timedelta(minutes=30), datetime.timedelta(days=1)


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    count: int = 1

    @staticmethod
    def join(device_name: str) -> Ranks:
        device, count = choose_device(device_name), int(os.environ.get("WORLD_SIZE", 1))
        if count > 1 and device.type != "cpu":
            local, present = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
            if max(local + 1, int(os.environ.get("LOCAL_WORLD_SIZE", 1))) > present:
                raise UsageError(f"More processes than the {present} CUDA GPU(s). Start fewer, or add --device cpu.")
            if ":" in device_name:
                raise UsageError("--device: each process takes its own GPU. Choose them with CUDA_VISIBLE_DEVICES.")
            device = torch.device("cuda", local)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > cpu_cores():
            torch.set_num_threads(cpu_cores())
        if count > 1:
            _waiting_group("nccl" if device.type == "cuda" else "gloo", count)
        if rank := distributed.get_rank() if count > 1 else 0:
            logging.getLogger("cyca").setLevel(logging.WARNING)
        log.info("Device: %s%s.", name_of(device), f", one of {count} processes" * (count > 1))
        return Ranks(device, rank, count)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def refuse_sharing(self, what: str) -> None:
        if self.count > 1:
            raise UsageError(f"{what} is work for one process. Drop --devices or torchrun.")

    def share(self, indices: Tensor) -> Tensor:
        """This rank's part of a batch that all ranks drew alike."""
        return indices[self.rank :: self.count]

    def part_of(self, shard: Shard, names: Sequence[str]) -> Shard:
        """This rank's part of a shard. Unless all ranks see the same job, some images would be left out."""
        if self.count > 1 and len(set(self.gather(hashlib.sha256(repr((shard, names)).encode()).digest()))) > 1:
            raise UsageError("The processes of this job see different images. Give all the same options and files.")
        return Shard(shard.number + shard.total * self.rank, shard.total * self.count)

    def average(self, tensors: Iterable[Tensor]) -> None:
        """Replace each tensor by its mean over the ranks, in one message."""
        if self.count > 1 and (tensors := list(tensors)):
            joined = torch.cat([tensor.flatten().float() for tensor in tensors]) / self.count
            with _together():
                distributed.all_reduce(joined)
            for tensor, part in zip(tensors, joined.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(part.view(tensor.shape))

    def gather[Value](self, value: Value) -> list[Value]:
        """Every rank's value, once all have got here."""
        values = [value] * self.count
        if self.count > 1:
            with _together():
                distributed.all_gather_object(values, value, _waiting_group(distributed.get_backend(), self.count))
        return values

    def on_leader[Value](self, function: Callable[[], Value]) -> Value:
        """Call a function on the first rank, and give every rank its result or its error."""
        try:
            outcome: Any = function() if self.is_main else None
        except CycaError as error:
            outcome = error
        if isinstance(outcome := self.gather(outcome)[0], CycaError):
            raise outcome
        return outcome


@functools.cache
def _waiting_group(backend: str, count: int) -> Any:
    """Connect the ranks. Returns a second group, for waits that may be long and should keep no GPU busy."""
    try:
        if not distributed.is_initialized():
            meeting = os.environ.get(RENDEZVOUS_VARIABLE, "env://")
            distributed.init_process_group(backend, meeting, STEP_TIMEOUT, count, int(os.environ.get("RANK", -1)))
            atexit.register(distributed.destroy_process_group)
        return distributed.new_group(timeout=WAITING_TIMEOUT, backend="gloo")
    except (ValueError, RuntimeError) as error:
        raise LostRank(
            f"WORLD_SIZE is {count}, but the other processes cannot be reached ({explain(error)}). Start the job with "
            "torchrun or --devices, or unset WORLD_SIZE."
        ) from None


@contextlib.contextmanager
def _together() -> Iterator[None]:
    try:
        yield
    except RuntimeError:
        raise LostRank("Another process of this job has stopped. Run the same command to continue.") from None
