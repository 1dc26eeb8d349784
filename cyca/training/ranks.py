"""The processes that train one model together. `torchrun` starts them; alone, all of this does nothing."""

import atexit
import datetime
import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from cyca.devices import choose_device
from cyca.errors import CycaError, UsageError

Value = TypeVar("Value")


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    count: int = 1

    @staticmethod
    def join(device_name: str) -> "Ranks":
        device, count = choose_device(device_name), int(os.environ.get("WORLD_SIZE", 1))
        if count > 1 and device.type == "cuda":
            local = int(os.environ.get("LOCAL_RANK", 0))
            if max(local + 1, int(os.environ.get("LOCAL_WORLD_SIZE", 1))) > torch.cuda.device_count():
                raise UsageError(f"More processes than GPUs. Lower --nproc-per-node to {torch.cuda.device_count()}.")
            device = torch.device("cuda", local)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if count == 1:
            return Ranks(device)
        if not distributed.is_initialized():
            distributed.init_process_group(
                "nccl" if device.type == "cuda" else "gloo", timeout=datetime.timedelta(hours=1)
            )
            atexit.register(distributed.destroy_process_group)
        if distributed.get_rank():
            logging.getLogger("cyca").setLevel(logging.ERROR)
        return Ranks(device, distributed.get_rank(), count)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, indices: Tensor, least: int = 1) -> Tensor:
        """This rank's part of a batch that all ranks drew alike."""
        if len(indices) % self.count or len(indices) < least * self.count:
            raise UsageError(
                f"batch_size {len(indices)} cannot be split among {self.count} processes. Use a multiple, at least "
                f"{least * self.count}."
            )
        return indices[self.rank :: self.count]

    def average(self, tensors: Iterable[Tensor]) -> None:
        """Replace each tensor by its mean over the ranks, in one message."""
        if self.count > 1 and (tensors := list(tensors)):
            joined = torch.cat([tensor.flatten().float() for tensor in tensors]) / self.count
            distributed.all_reduce(joined)
            for tensor, part in zip(tensors, joined.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(part.view(tensor.shape))

    def on_leader(self, function: Callable[[], Value]) -> Value:
        """Call a function on the first rank, and give every rank its result or its error."""
        if self.count == 1:
            return function()
        box: list[Any] = [None]
        if self.leads:
            try:
                box = [function()]
            except CycaError as error:
                box = [error]
        distributed.broadcast_object_list(box)
        if isinstance(box[0], CycaError):
            raise box[0]
        return box[0]
