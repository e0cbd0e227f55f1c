"""What both losses' operators return: the reduced cost, and the cell gradients that the backward pass starts from."""

from typing import Any

import torch
from torch import Tensor

from seqtrain.ops.precision import accumulation_dtype

CELL_GRADIENT_FIELDS = 4  # before the durations; see CellGradient in csrc/batch.h


def fake_solution(
    like: Tensor, targets: Tensor, frames: int, durations: list[int], reduction: str, differentiate: bool
) -> tuple[Tensor, Tensor]:
    """A loss and its cell gradients, in shape and type alone."""
    costs = like.new_empty(targets.shape[:-1], dtype=accumulation_dtype(like))
    items = costs.numel() if differentiate else 0
    cell_gradients = costs.new_empty((items, frames, targets.shape[-1] + 1, CELL_GRADIENT_FIELDS + len(durations)))
    return costs if reduction == "none" else costs.new_empty(()), cell_gradients


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def save_solution(ctx: Any, cell_gradients: Tensor, *tensors: Tensor | None) -> None:
    ctx.mark_non_differentiable(cell_gradients)
    ctx.set_materialize_grads(False)  # or autograd would fill a gradient of the cell gradients' size with zeros
    ctx.save_for_backward(cell_gradients, *tensors)
