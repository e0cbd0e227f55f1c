"""Masks for batches of sequences that are padded at the end."""

import torch
from torch import Tensor


def padding_mask(lengths: Tensor, size: int) -> Tensor:
    """(B, size), true on padding."""
    return torch.arange(size, device=lengths.device) >= lengths[:, None]
