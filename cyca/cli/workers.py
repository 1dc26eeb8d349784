"""`--devices N`: one command in N processes of this machine, as torchrun would start them."""

import logging
import os
import shutil
import signal
import socket
import sys
import tempfile
from pathlib import Path
from typing import Any

import click
from torch import multiprocessing

from cyca.config.options import RENDEZVOUS_VARIABLE, STANDARD_STREAM
from cyca.errors import CycaError, LostRank, UsageError
from cyca.runtime.threads import cpu_cores

SECONDS_TO_STOP = 3


def run_in_workers(context: click.Context, count: int) -> int:
    """Returns the exit status. If one worker fails, the rest are stopped, and its error is raised here, once."""
    arguments, command = context.params | {"devices": 1}, context.command_path.split()[-1]
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UsageError("--devices: torchrun has started the processes already. Drop one of the two.")
    with tempfile.TemporaryDirectory() as folder:
        if arguments.get("files_from") == STANDARD_STREAM:
            with (listing := Path(folder, "files")).open("wb") as file:
                shutil.copyfileobj(sys.stdin.buffer, file)
            arguments["files_from"] = str(listing)
        environment = {
            "OMP_NUM_THREADS": str(max(cpu_cores() // count, 1)),
            "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),  # loopback, so that no port is open to the network
            "NCCL_SOCKET_IFNAME": socket.if_indextoname(1),
        }
        os.environ.update(environment | dict(os.environ))
        errors = multiprocessing.get_context("spawn").SimpleQueue()
        logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
        workers: Any = multiprocessing.spawn(_work, (count, folder, command, arguments, errors), count, join=False)
        try:
            while not workers.join(grace_period=SECONDS_TO_STOP):
                pass
        except multiprocessing.ProcessExitedException as ending:
            raised = [errors.get() for _ in iter(errors.empty, True)]
            if causes := [error for error in raised if not isinstance(error, LostRank)]:
                raise causes[0] from None
            if killed := [-worker.exitcode for worker in workers.processes if worker.exitcode < 0]:
                raise CycaError(
                    f"A worker was ended by {signal.Signals(killed[0]).name}, perhaps for want of memory. Run the same "
                    "command to continue."
                ) from None
            if raised:
                raise raised[0] from None
            return ending.exit_code
        finally:
            for worker in workers.processes:
                worker.terminate()
            for worker in workers.processes:
                worker.join(SECONDS_TO_STOP)
                worker.kill()
    return 0


def _work(rank: int, count: int, folder: str, name: str, arguments: dict[str, Any], errors: Any) -> None:
    from cyca.cli import COMMANDS

    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)))
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count)))
    os.environ[RENDEZVOUS_VARIABLE] = Path(folder, "rendezvous").as_uri()
    callback: Any = COMMANDS[name].callback
    callback(**arguments, hand_over=errors.put)
