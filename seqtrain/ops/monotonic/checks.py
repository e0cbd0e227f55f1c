"""The arguments that both monotonic ops take."""

import torch
from torch import Tensor

from seqtrain.ops.checks import check_floating, check_indices
from seqtrain.ops.precision import autocast_dtype, autocast_to


def in_working_precision(tensor: Tensor) -> Tensor:
    """Autocast runs these ops in float32: 16 bits cannot tell a probability near 1 from 1."""
    return tensor if autocast_dtype(tensor) is None else autocast_to(tensor, torch.float32)


def check_rows(name: str, tensor: Tensor, source_lengths: Tensor | None) -> None:
    check_floating(name, tensor)
    if tensor.dim() not in (3, 4):
        raise ValueError(
            f"{name} must be (B, target, source) or (B, heads, target, source), got shape {tuple(tensor.shape)}"
        )
    if source_lengths is not None:
        check_indices("source_lengths", source_lengths, tensor.shape[:1], name, tensor)
