"""Muon (Jordan et al., 2024): momentum that is orthogonalized, so that all singular directions get equal updates.

torch's implementation rejects convolutions and requires bfloat16, which most CPUs only emulate.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from clipmini import devices

MOMENTUM = 0.95


@torch.no_grad()
def apply_muon_step(parameters: list[Tensor], states: dict[Tensor, Any], lr: float, weight_decay: float) -> None:
    """Update `parameters`, and clear their gradients so that AdamW skips them."""
    if not (parameters := [parameter for parameter in parameters if parameter.grad is not None]):
        return
    for parameter in parameters:
        if not states[parameter]:  # AdamW's loader requires `step`
            states[parameter].update(momentum=torch.zeros_like(parameter), step=torch.zeros(()))
    gradients: list[Any] = [parameter.grad for parameter in parameters]
    momenta = [states[parameter]["momentum"] for parameter in parameters]
    torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
    torch._foreach_lerp_(gradients, momenta, MOMENTUM)  # Nesterov's direction
    torch._foreach_mul_(parameters, 1 - lr * weight_decay)

    groups = defaultdict(list)  # batching the orthogonalization is faster
    for parameter in parameters:
        shape = len(parameter), parameter[0].numel()
        # Zero padding leaves the result unchanged. On an accelerator, it costs less than another batch's calls.
        groups[min(shape) if devices.is_asynchronous(parameter.device) else shape].append(parameter)
    for group in groups.values():
        _apply_orthogonal_updates(group, lr)


def _apply_orthogonal_updates(parameters: list[Any], lr: float) -> None:
    """Subtract the orthogonalized gradients of `parameters`, whose matrices have the same shorter side."""
    directions = [parameter.grad.flatten(1) for parameter in parameters]
    padded = directions[0].new_zeros(len(directions), min(directions[0].shape), max(max(x.shape) for x in directions))
    torch._foreach_copy_(_unpad_matrices(padded, directions), directions)
    updates = _unpad_matrices(orthogonalize_matrices(padded), directions)
    torch._foreach_mul_(updates, [lr * max(1, update.shape[0] / update.shape[1]) ** 0.5 for update in updates])
    torch._foreach_sub_(parameters, [update.view(p.shape) for p, update in zip(parameters, updates, strict=True)])
    for parameter in parameters:
        parameter.grad = None


def _unpad_matrices(padded: Tensor, originals: list[Tensor]) -> list[Tensor]:
    """Return views of the wide matrices of `padded`, with the shapes of `originals`."""
    views = [matrix[:, : max(x.shape)] for matrix, x in zip(padded, originals, strict=True)]
    return [view if view.shape == x.shape else view.T for view, x in zip(views, originals, strict=True)]


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Move the singular values of (N, rows, columns) `matrices` towards 1, with five Newton-Schulz iterations."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices  # the shorter side gives the smaller Gram matrix
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    x = x.bfloat16() if devices.has_fast_bfloat16(x.device) else x
    for _ in range(5):
        gram = x @ x.mT
        polynomial = gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315)  # b G + c G G
        x = x.baddbmm(polynomial, x, beta=3.4445)  # a X + (b G + c G G) X
    return (x.mT if is_tall else x).to(matrices.dtype)
