"""What both losses' operators return: the reduced cost, and the cell gradients that the backward pass starts from."""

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
