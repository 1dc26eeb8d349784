"""Looking into a network that is left as it is."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn


class _Reached(Exception):
    """Ends a forward pass early."""


@contextlib.contextmanager
def before(module: nn.Module, hook: Callable[[nn.Module, tuple], tuple | None]) -> Iterator[None]:
    with module.register_forward_pre_hook(hook):
        yield


def input_of(module: nn.Module, run: Callable[[], object]) -> Any:
    """The first argument that `module` gets during `run`, which goes no further."""
    reached = []

    def stop(module: nn.Module, inputs: tuple) -> None:
        reached.append(inputs[0])
        if not torch.compiler.is_exporting():  # the exporter cannot follow an exception, and drops unused work
            raise _Reached

    with before(module, stop), contextlib.suppress(_Reached):
        run()
    return reached[0]
