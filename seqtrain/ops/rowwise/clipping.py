"""Gradient clipping for any mix of dense and sparse gradients."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from seqtrain.ops.precision import accumulation_dtype
from seqtrain.ops.rowwise.tables import coalesced_gradient, listed


@torch.no_grad()
def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0) -> Tensor:
    """Scales the gradients so that their joint norm is at most `max_norm`, and returns the norm that they had."""
    if not max_norm >= 0:
        raise ValueError(f"max_norm must be at least 0, got {max_norm}")
    if not norm_type > 0:
        raise ValueError(f"norm_type must be above 0, got {norm_type}")
    groups = gradient_values(parameters)
    if not groups:
        return torch.zeros(())
    # A norm overflows float16 long before its terms do.
    norms = [torch.stack(torch._foreach_norm(group, norm_type, accumulation_dtype(group[0]))) for group in groups]
    total = torch.linalg.vector_norm(torch.cat([norm.to(norms[0].device) for norm in norms]), norm_type)
    factor = (max_norm / (total + 1e-6)).clamp_(max=1)
    for group in groups:
        torch._foreach_mul_(group, factor.to(group[0].device))
    return total


@torch.no_grad()
def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Clamps each element of the gradients to between `-clip_value` and `clip_value`."""
    if not clip_value >= 0:
        raise ValueError(f"clip_value must be at least 0, got {clip_value}")
    for group in gradient_values(parameters):
        torch._foreach_clamp_min_(group, -clip_value)
        torch._foreach_clamp_max_(group, clip_value)


def gradient_values(parameters: Tensor | Iterable[Tensor]) -> list[list[Tensor]]:
    """Dense views of the gradients, grouped by device and type so that one kernel serves each group."""
    groups = defaultdict(list)
    for parameter in listed(parameters):
        gradient = coalesced_gradient(parameter)
        if gradient is not None and gradient.is_sparse and len(gradient.values()) == 1:
            # One lookup in torch's tables counts as coalesced, so its values may still be another gradient's too.
            gradient = parameter.grad = gradient.clone()
        if gradient is not None and (values := gradient.values() if gradient.is_sparse else gradient).numel():
            groups[values.device, values.dtype].append(values)
    return list(groups.values())
