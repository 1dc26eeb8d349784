"""Folding batch norm into the convolution before it, for inference, in any network."""

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

# By name, so that timm is not imported. Other subclasses may do anything with their weights.
_FOLDED = "Conv2d", "Conv2dSame", "BatchNorm2d", "BatchNormAct2d"


@torch.no_grad()
def fold_batch_norms(network: nn.Module, example: Tensor) -> None:
    """Pairs are found by watching one forward pass. The network is left as it was if its output would change."""
    last: list[tuple[nn.Conv2d, Tensor]] = []
    pairs: dict[str, nn.Conv2d] = {}

    def watch(name: str, module: nn.Module) -> torch.utils.hooks.RemovableHandle:
        def hook(module: nn.Module, inputs: tuple, output: Tensor) -> None:
            if isinstance(module, nn.Conv2d):
                last[:] = [(module, output)]
            elif last and inputs[0] is last[0][1]:
                pairs[name] = last[0][0]

        return module.register_forward_hook(hook)

    hooks = [watch(name, module) for name, module in network.named_modules() if type(module).__name__ in _FOLDED]
    expected = network(example)
    for hook in hooks:
        hook.remove()
    undo = []
    for name, conv in pairs.items():
        norm = network.get_submodule(name)
        assert isinstance(norm, nn.BatchNorm2d) and norm.running_mean is not None and norm.running_var is not None
        undo.append((name, norm, conv, conv.weight, conv.bias))
        conv.weight, conv.bias = fuse_conv_bn_weights(
            conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
        network.set_submodule(name, nn.Sequential(*norm.children()))  # timm's holds dropout and an activation
    # Something else may have read a convolution's output, as a skip connection does.
    if undo and not torch.allclose(network(example), expected, rtol=1e-3, atol=1e-3 * float(expected.abs().max())):
        for name, norm, conv, weight, bias in reversed(undo):
            conv.weight, conv.bias = weight, bias
            network.set_submodule(name, norm)


def store_weights_as(network: nn.Module, dtype: torch.dtype) -> None:
    """For a fixed network under autocast, which would otherwise convert these weights for every batch."""
    for module in network.modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            module.to(dtype)
