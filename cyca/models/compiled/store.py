"""Where compiled kernels are kept. This module does without Numba, which takes as long to import as a small job."""

import functools
import importlib.metadata
import os
import sys
from pathlib import Path

import torch

from cyca.io.cache import cache_folder
from cyca.io.files import digest_of_bytes

_SWITCHES = "ONEDNN_MAX_CPU_ISA", "ATEN_CPU_CAPABILITY", "NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES"
_DEAREST = "direct", "winograd"  # nearly all of the time goes to these


def processor() -> tuple[object, ...]:
    """Its instructions, and what holds libraries back from them."""
    return dict(torch.cpu.get_capabilities()), *map(os.environ.get, _SWITCHES)


@functools.cache
def kernel_folder() -> Path | None:
    """One for each state of the code, since Numba sees neither the vectors' width nor changes to what is called."""
    try:
        sources = [(str(file), file.read_bytes()) for file in sorted(Path(__file__).parent.glob("*.py"))]
        state = sources, importlib.metadata.version("numba"), sys.version, processor()
        root = Path(os.environ.get("NUMBA_CACHE_DIR") or cache_folder() / "kernels")
        (folder := root / digest_of_bytes(repr(state).encode())[:16]).mkdir(parents=True, exist_ok=True)
    except OSError, ImportError:
        return None
    return folder if os.access(folder, os.W_OK) else None


def are_compiled() -> bool:
    folder = kernel_folder()
    return folder is not None and all(any(folder.glob(f"*/{name}.*.nbi")) for name in _DEAREST)
