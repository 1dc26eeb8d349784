"""Choosing a device, and what it can do quickly."""

import ctypes
import functools
import logging
import os
import platform
import shutil
import time
import warnings
from collections.abc import Callable

import torch

from cyca.errors import UsageError, explain

log = logging.getLogger(__name__)
_REINSTALL = "Run ./install.sh again, or: uv pip install --torch-backend auto --reinstall torch torchvision"


def choose_device(name: str = "auto") -> torch.device:
    """A GPU always has an index, since `mps` and a tensor's `mps:0` are not equal."""
    name = name.strip().lower()
    if name == "cpu":
        return torch.device("cpu")
    with warnings.catch_warnings(action="ignore"):  # on an old driver or card, they run to many lines
        gpu = torch.accelerator.current_accelerator(check_available=True)
        kind = gpu.type if gpu is not None and gpu.type in ("cuda", "mps") else None
        present = [f"{kind}:{index}" for index in range(torch.accelerator.device_count() if kind else 0)]
        wanted = next(iter(present), None) if name in ("auto", kind) else name
        fault = _fault_of(torch.device(wanted)) if wanted in present else None if present else _unreachable_gpu()
    if name == "auto" and (fault or not present):
        if fault:
            log.warning("The CPU is used, because %s", fault)
        return torch.device("cpu")
    if fault:
        raise UsageError(f"--device: {fault}")
    if wanted not in present:
        raise UsageError(f"--device: this machine has no {name!r}. Choose from {', '.join(['auto', 'cpu', *present])}.")
    return torch.device(wanted)


def _fault_of(gpu: torch.device) -> str | None:
    try:
        torch.ones(1, device=gpu).add_(1).item()
    except RuntimeError as error:
        remedy = "Free its memory, or choose another --device." if "out of memory" in str(error) else _REINSTALL
        return f"PyTorch {torch.__version__} cannot run on {gpu} ({explain(error)}). {remedy}"
    return None


def _unreachable_gpu() -> str | None:
    if shutil.which("nvidia-smi") is None or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    return f"PyTorch {torch.__version__} finds no GPU that it can use with this NVIDIA driver. {_REINSTALL}"


def name_of(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)


def free_memory(gpu: torch.device) -> int:
    """Bytes, with those that PyTorch has reserved and is not using."""
    if gpu.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return torch.cuda.mem_get_info(gpu)[0] + torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)


def seconds_of(work: Callable[[], torch.Tensor]) -> float:
    """The better of two runs, since the first prepares kernels."""
    times = []
    for _ in range(2):
        start = time.perf_counter()
        work().flatten()[0].item()  # a GPU has finished only when its result is read
        times.append(time.perf_counter() - start)
    return min(times)


def seed_rngs(device: torch.device, seed: int) -> None:
    """The CPU's and this device's. `torch.manual_seed` visits every kind of device, which is too slow for each step."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def _onednn_cap() -> str:
    return os.environ.get("ONEDNN_MAX_CPU_ISA", "ALL").upper()


def cpu_has_bfloat16() -> bool:
    """Without the instructions, bfloat16 is emulated and slower than float32."""
    allowed = any(word in _onednn_cap() for word in ("ALL", "DEFAULT", "BF16", "FP16", "AMX", "AVX10"))
    return allowed and torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx512_bf16", False)


def cpu_has_int16() -> bool:
    """Elsewhere floats are as fast."""
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def cpu_has_vnni() -> bool:
    """Without VNNI, int8 products are summed in 16 bits and saturate."""
    allowed = cpu_has_bfloat16() or any(word in _onednn_cap() for word in ("ALL", "DEFAULT", "VNNI"))
    return allowed and torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx512_vnni", False)


def has_bfloat16(device: torch.device) -> bool:
    return cpu_has_bfloat16() if device.type == "cpu" else device.type == "cuda" and torch.cuda.is_bf16_supported(False)


def mixed_type(device: torch.device) -> torch.dtype | None:
    """The 16-bit type to train in. Cards from before bfloat16 have float16, for which losses must be scaled."""
    return torch.bfloat16 if has_bfloat16(device) else torch.float16 if device.type == "cuda" else None


def mixed_precision(device: torch.device, wanted: bool = True) -> torch.autocast:
    """16 bits for convolutions and products, where the device has the instructions."""
    dtype = mixed_type(device)
    # Cached casts would go stale when weights are updated in the middle of a step.
    return torch.autocast(device.type, dtype, enabled=wanted and dtype is not None, cache_enabled=False)


@functools.cache
def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. By default it unmaps each, and every layer pays for fresh pages."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)
