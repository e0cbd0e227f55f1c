"""The definition of the monotonic ops, in plain and slow PyTorch. Use float64."""

import torch
from torch import Tensor


def _lengths(tensor: Tensor, source_lengths: Tensor | None) -> tuple[Tensor, Tensor]:
    """Source positions and lengths, shaped to broadcast against `tensor`."""
    positions = torch.arange(tensor.shape[-1], device=tensor.device)
    lengths = positions.new_tensor(len(positions)) if source_lengths is None else source_lengths
    return positions, lengths.view(-1, *[1] * (tensor.dim() - 1))


def monotonic_alignment(
    p_choose: Tensor, source_lengths: Tensor | None = None, *, preserve_mass: bool = False
) -> Tensor:
    """q[i, j] = (1 - p[i, j-1]) * q[i, j-1] + alpha[i-1, j], and alpha = p * q."""
    positions, lengths = _lengths(p_choose, source_lengths)
    p_choose = p_choose.masked_fill(positions >= lengths, 0)
    if preserve_mass:
        p_choose = p_choose.masked_fill(positions == lengths - 1, 1)
    alpha, rows = (positions == 0).to(p_choose).expand_as(p_choose[..., 0, :]), []
    for p in p_choose.unbind(-2):
        # The recurrence by doubling: each round, q takes in what starts up to `distance` positions further back.
        q, passing, distance = alpha, _shifted(1 - p, 1), 1
        while distance < len(positions):
            q, passing = q + passing * _shifted(q, distance), passing * _shifted(passing, distance)
            distance *= 2
        rows.append(alpha := p * q)
    return torch.stack(rows, dim=-2)


def _shifted(row: Tensor, distance: int) -> Tensor:
    return torch.nn.functional.pad(row, (distance, 0))[..., :-distance]


def monotonic_soft_attention(
    alpha: Tensor, energy: Tensor, source_lengths: Tensor | None = None, *, chunk_size: int | None = None
) -> Tensor:
    """One softmax for each position k at which the head may stop."""
    positions, lengths = _lengths(alpha, source_lengths)
    alpha, energy = (tensor.masked_fill(positions >= lengths, 0) for tensor in (alpha, energy))
    behind = positions[:, None] - positions  # [k, j]
    unseen = (behind < 0) | (behind >= (chunk_size or len(positions))) | (energy == -torch.inf)[..., None, :]
    empty = unseen.all(-1, keepdim=True)
    weights = energy[..., None, :].masked_fill(unseen, -torch.inf).masked_fill(empty, 0).softmax(-1)
    return (alpha[..., None] * weights.masked_fill(empty, 0)).sum(-2)
