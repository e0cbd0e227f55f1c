"""Fixed encodings of position."""

import torch
from torch import Tensor


def sinusoids(positions: Tensor, dim: int) -> Tensor:
    """(len(positions), dim): interleaved sines and cosines at falling frequencies."""
    frequencies = torch.logspace(0, -(dim - 2) / dim, dim // 2, base=10000.0, device=positions.device)
    angles = positions[:, None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)
