"""A device that calls itself cuda or mps, computes on the CPU, and refuses what the real one refuses.

Memory is marked as being on the device, and the mark follows every PyTorch call. `install` cannot be undone, so it is
for a process of its own.
"""

import contextlib
import os
import threading
import warnings
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

CPU = torch.device("cpu")
MAY_MIX = {"copy_", "_has_compatible_shallow_copy_type", "__set__", "view_as", "expand_as", "reshape_as", "backward"}
RANDOM = {"rand", "randn", "randint", "randperm", "rand_like", "randn_like", "uniform_", "normal_", "exponential_"}
RANDOM |= {"multinomial", "dropout", "dropout2d"}
WAITS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "unique", "bincount", "equal"}
state = SimpleNamespace(device=CPU, rng=torch.Generator(), on_wait=None, free=0)


def on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "on_gpu", False)


def tensors_in(*trees):
    found = []
    for one in trees:
        if type(one) in (Tensor, torch.nn.Parameter):
            found += [one] * (one.layout == torch.strided)
        elif isinstance(one, tuple | list | dict):
            found += tensors_in(*(one.values() if isinstance(one, dict) else one))
    return found


def marked(result):
    for tensor in tensors_in(result):
        if tensor.dtype == torch.float64 and state.device.type == "mps":
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        tensor.untyped_storage().on_gpu = True
    return result


def wait_for_host(name):
    if state.on_wait and threading.current_thread() is threading.main_thread():
        state.on_wait(name)


def is_gpu(device):
    return device is not None and torch.device(device).type == state.device.type


def moved(tensor, name, args, kwargs):
    if name == "cpu":
        device, dtype, layout = CPU, None, None
    else:
        options = {key: value for key, value in kwargs.items() if key != "copy"}
        device, dtype, _, layout = torch._C._nn._parse_to(*args, **options)
        device = state.device if args and torch.is_tensor(args[0]) and on_gpu(args[0]) else device
    arrives = on_gpu(tensor) if device is None else is_gpu(device)
    if arrives != on_gpu(tensor):
        wait_for_host(name)
    copy = kwargs.get("copy", False) or arrives != on_gpu(tensor)
    result = tensor.to(dtype=dtype or tensor.dtype, memory_format=layout or torch.preserve_format, copy=copy)
    return marked(result) if arrives else result


def check(function, name, args, kwargs):
    """For a call on memory of the device."""
    indexing = name in ("__getitem__", "__setitem__")
    if indexing and not on_gpu(args[0]) and any(on_gpu(one) and one.ndim for one in tensors_in(args[1])):
        raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
    hosts = [one for one in tensors_in(args, kwargs) if not on_gpu(one) and one.ndim]
    if hosts and not indexing and name not in MAY_MIX:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {state.device} and cpu")
    if name in ("numpy", "__array__"):
        raise TypeError(f"can't convert {state.device} device type tensor to numpy")
    if name in WAITS or hosts or (indexing and any(one.dtype == torch.bool for one in tensors_in(args[1]))):
        wait_for_host(name)
    if function is F.adaptive_avg_pool2d and state.device.type == "mps":
        size = args[1] if isinstance(args[1], tuple | list) else [args[1]] * 2
        if any(side % cells for side, cells in zip(args[0].shape[-2:], size, strict=True)):
            raise RuntimeError("Adaptive pool MPS: input sizes must be divisible by output sizes")


@contextlib.contextmanager
def own_rng(kwargs):
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a '{state.device.type}' device type for generator but found 'cpu'")
    host = torch.get_rng_state()
    torch.set_rng_state(state.rng.get_state())
    yield
    state.rng.set_state(torch.get_rng_state())
    torch.set_rng_state(host)


class FakeGpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        used = any(map(on_gpu, tensors_in(args, kwargs)))
        if name == "__get__" and used:
            places = {"device": state.device, f"is_{state.device.type}": True, "is_cpu": False}
            if function.__self__.__name__ in places:
                return places[function.__self__.__name__]
        if name in ("to", "cpu") and tensors_in(args[0]) and not args[0].is_meta:
            return moved(args[0], name, args[1:], kwargs)
        if name == "pin_memory":
            return args[0].clone()
        kwargs.pop("pin_memory", None)
        if kwargs.get("device") is not None:
            used = is_gpu(kwargs["device"])
            kwargs["device"] = CPU if used else kwargs["device"]
        elif used and name != "_parse_to":
            check(function, name, args, kwargs)
        if not used:
            return function(*args, **kwargs)
        if name in ("tensor", "new_tensor"):
            wait_for_host(name)
        with own_rng(kwargs) if name in RANDOM else contextlib.nullcontext():
            result = function(*args, **kwargs)
        stays = name in MAY_MIX | {"__getitem__"} and tensors_in(args[0]) and not on_gpu(args[0])
        return result if stays else marked(result)


def replay_strictly(work, stream):
    """A graph replays the kernels alone, so a step that waits for the host cannot be recorded."""

    def refuse(name):
        raise RuntimeError(f"{name} is not permitted when a stream is capturing")

    def replay():
        state.on_wait = refuse
        work()
        state.on_wait = None

    return replay


def set_sync_debug_mode(mode):
    state.on_wait = None
    if mode == "warn":
        state.on_wait = lambda name: warnings.warn(f"called a synchronizing CUDA operation: {name}", stacklevel=1)


def install(kind, bfloat16=True, free=2**33):
    from cyca.engine import cuda_graphs
    from cyca.runtime import threads

    state.device, state.free = torch.device(kind, 0), free
    os.environ["CYCA_KERNELS"] = "plain"
    nothing, queue = lambda *_, **__: None, SimpleNamespace(wait_stream=id, record=tuple, synchronize=tuple)
    vars(torch.accelerator).update(current_accelerator=lambda **_: torch.device(kind), device_count=lambda: 1)
    vars(torch.get_device_module(kind)).update(
        dict.fromkeys(("set_device", "synchronize", "current_stream", "is_current_stream_capturing"), nothing),
        **dict.fromkeys(("manual_seed", "manual_seed_all"), state.rng.manual_seed),
        **dict.fromkeys(("memory_reserved", "memory_allocated", "current_allocated_memory"), lambda *_: 0),
        **dict.fromkeys(("Stream", "Event"), lambda **_: queue),
        **dict.fromkeys(("stream", "device"), contextlib.nullcontext),
        device_count=lambda: 2,
        get_device_name=lambda _: "Fake",
        is_bf16_supported=lambda *_: bfloat16,
        mem_get_info=lambda _: (state.free, state.free),
        recommended_max_memory=lambda: state.free,
        set_sync_debug_mode=set_sync_debug_mode,
    )
    torch.optim.Optimizer._accelerator_graph_capture_health_check = nothing
    cuda_graphs.record = replay_strictly

    autocast, enabled = torch.autocast.__init__, torch.is_autocast_enabled
    torch.autocast.__init__ = lambda self, device_type, *rest, **more: autocast(self, "cpu", *rest, **more)
    torch.is_autocast_enabled = lambda device_type="cpu": enabled("cpu")

    group = torch.optim.Optimizer._group_tensors_by_device_and_dtype
    torch.optim.Optimizer._group_tensors_by_device_and_dtype = staticmethod(
        lambda lists: {(lists[0][0].device, dtype): members for (_, dtype), members in group(lists).items()}
    )

    submit = threads.Workers.submit

    def in_mode(function, *arguments):
        with FakeGpu():
            return function(*arguments)

    threads.Workers.submit = lambda pool, function, *arguments: submit(pool, in_mode, function, *arguments)
    FakeGpu().__enter__()
