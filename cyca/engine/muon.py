"""Muon (Jordan et al., 2024): a hidden layer steps along its momentum with all singular values made alike.

PyTorch's own form takes no convolutions, works in bfloat16, and cannot skip a step without the host.
"""

from typing import Any

import torch
from torch import Tensor

LEAST_SIDE = 32  # a narrower matrix, such as the first layer's, is left to AdamW
QUINTIC, ITERATIONS = (3.4445, -4.775, 2.0315), 4


class Muon(torch.optim.AdamW):
    """Groups with an `orthogonal` rate, as a multiple of their own, use it on their matrices. The state is AdamW's."""

    found_inf: Tensor
    grad_scale: Tensor | None

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"] if group["orthogonal"] else ():
                if weight.grad is not None and min(len(weight), weight[0].numel()) >= LEAST_SIDE:
                    self._step_matrix(weight, group)
        super().step()

    def _step_matrix(self, weight: Any, group: dict[str, Any]) -> None:
        gradient, weight.grad = weight.grad if self.grad_scale is None else weight.grad / self.grad_scale, None
        if "exp_avg" not in (state := self.state[weight]):
            state["exp_avg"] = torch.zeros_like(weight)
        sound, momentum, beta = self.found_inf == 0, state["exp_avg"], group["betas"][0]
        gradient = gradient.where(sound, momentum)
        ahead = gradient.lerp(momentum.lerp_(gradient, 1 - beta), beta)  # Nesterov's
        # At a rate of 1, the entries have the size that AdamW's can reach.
        size = group["orthogonal"] * max(len(weight), weight[0].numel()) ** 0.5
        step = size * orthogonalised(ahead.flatten(1)).view(weight.shape) + group["weight_decay"] * weight
        weight -= step * (group["lr"] * sound)


def orthogonalised(matrix: Tensor) -> Tensor:
    """By Newton-Schulz iterations. They run on the Gram matrix, which is far smaller than a convolution's weight."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T.contiguous()
    matrix, (a, b, c) = matrix / (matrix.norm() + 1e-7), QUINTIC
    gram, product = matrix @ matrix.T, torch.eye(len(matrix), device=matrix.device)
    for _ in range(ITERATIONS):
        factor = torch.addmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal().add_(a)
        gram, product = factor @ gram @ factor, factor @ product
    return product @ matrix
