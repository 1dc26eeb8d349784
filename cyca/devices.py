"""Choosing a device, and what it can do quickly."""

import ctypes
import functools
import os
import platform

import torch

from cyca.errors import UsageError


def choose_device(name: str = "auto") -> torch.device:
    name = name.strip().lower()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    present = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    present += ["mps"] if torch.backends.mps.is_available() else []
    wanted = "cuda:0" if name == "cuda" else name
    if wanted not in present:
        raise UsageError(f"--device: this machine has no {name!r}. Choose from auto, {', '.join(present)}.")
    return torch.device(wanted)


def _onednn_cap() -> str:
    return os.environ.get("ONEDNN_MAX_CPU_ISA", "ALL").upper()


def cpu_has_bfloat16() -> bool:
    """Without the instructions, bfloat16 is emulated and slower than float32."""
    allowed = any(word in _onednn_cap() for word in ("ALL", "DEFAULT", "BF16", "FP16", "AMX", "AVX10"))
    return allowed and torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx512_bf16", False)


def cpu_has_vnni() -> bool:
    """Without VNNI, int8 products are summed in 16 bits and saturate."""
    allowed = cpu_has_bfloat16() or any(word in _onednn_cap() for word in ("ALL", "DEFAULT", "VNNI"))
    return allowed and torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx512_vnni", False)


def has_bfloat16(device: torch.device) -> bool:
    return cpu_has_bfloat16() if device.type == "cpu" else device.type == "cuda" and torch.cuda.is_bf16_supported(False)


def mixed_precision(device: torch.device, wanted: bool = True) -> torch.autocast:
    """bfloat16 for convolutions and products, where the device has the instructions."""
    # Cached casts would go stale when weights are updated in the middle of a step.
    return torch.autocast(device.type, torch.bfloat16, enabled=wanted and has_bfloat16(device), cache_enabled=False)


@functools.cache
def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. By default it unmaps each, and every layer pays for fresh pages."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)
