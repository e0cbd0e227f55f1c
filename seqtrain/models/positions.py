"""Fixed encodings of position."""

import torch
from torch import Tensor


def sinusoids(positions: Tensor, dim: int) -> Tensor:
    """(len(positions), dim): interleaved sines and cosines at falling frequencies."""
    frequencies = torch.logspace(0, -(dim - 2) / dim, dim // 2, base=10000.0, device=positions.device)
    angles = positions[:, None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)


def rotations(positions: Tensor, head_dim: int) -> Tensor:
    """(2, len(positions), 1, 2, head_dim / 2): the factors of a head's two halves, and of the same swapped."""
    sines, cosines = sinusoids(positions, head_dim).unflatten(1, (1, -1, 2)).unbind(-1)
    return torch.stack([torch.stack([cosines, cosines], dim=2), torch.stack([-sines, sines], dim=2)])


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """Rotary positions (Su et al., 2021) for (B, T, heads, head_dim). Compiled, each direction is one kernel."""
    halves, (straight, crossed) = x.unflatten(-1, (2, -1)), rotation.to(x.dtype)
    return torch.addcmul(halves * straight, halves.flip(-2), crossed).flatten(-2)
