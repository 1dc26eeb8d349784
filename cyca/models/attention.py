"""Attention in bfloat16 on a CPU, where two plain products are over twice as fast as PyTorch's fused kernel."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

SCORES_AT_ONCE = 2**20  # they stay in the cache


class _ByProducts(TorchFunctionMode):
    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is not F.scaled_dot_product_attention:
            return function(*args, **kwargs)
        if len(args) != 3 or any(torch.is_tensor(option) or option for option in kwargs.values()):  # such as a mask
            return function(*args, **kwargs)
        query, key, value = args
        heads = max(SCORES_AT_ONCE // (query.shape[-2] * key.shape[-2]), torch.get_num_threads())
        parts = (one.flatten(0, -3).split(heads) for one in (query * query.shape[-1] ** -0.5, key, value))
        results = [(q @ k.mT).softmax(-1) @ v for q, k, v in zip(*parts, strict=True)]
        return torch.cat(results).unflatten(0, query.shape[:-2])


def fast_attention(x: Tensor) -> contextlib.AbstractContextManager:
    return _ByProducts() if x.device.type == "cpu" and torch.is_autocast_enabled("cpu") else contextlib.nullcontext()
