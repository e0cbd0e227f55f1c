"""The int32 tables by which the kernels know a mask of blocks. csrc/kernels.h defines them."""

import torch
from torch import Tensor
from torch.nn import functional

GROUP = 16
_GROUPS_PER_TILE, _NOWHERE = 4, 2**30


def step_tables(mask: Tensor, block_size: int, lower_half: bool) -> tuple[Tensor, Tensor, Tensor]:
    """For a (heads, q_blocks, k_blocks) mask: where each query tile's steps start, each key tile's, and the steps.

    With `lower_half`, the groups above the diagonal are left out, which saves the kernels a search for it.
    """
    query_starts, query_steps = _steps(mask, block_size, -1 if lower_half else 0)
    key_starts, key_steps = _steps(mask.mT, block_size, 1 if lower_half else 0)
    return query_starts.int(), (key_starts + len(query_steps)).int(), torch.cat([query_steps, key_steps]).int()


def _steps(mask: Tensor, block_size: int, side: int) -> tuple[Tensor, Tensor]:
    """A `side` of -1 keeps the columns up to a tile's last row, 1 those from its first, and 0 all."""
    by_group = mask.repeat_interleave(block_size // GROUP, 1)
    by_group = functional.pad(by_group, (0, 0, 0, -by_group.shape[1] % _GROUPS_PER_TILE))
    viewers = torch.zeros_like(by_group[:, ::_GROUPS_PER_TILE], dtype=torch.uint8)
    for group in range(_GROUPS_PER_TILE):
        viewers |= by_group[:, group::_GROUPS_PER_TILE].byte() << group

    heads, tiles, blocks = (indices[:, None] for indices in viewers.nonzero(as_tuple=True))
    starts = blocks * block_size + torch.arange(0, block_size, GROUP, device=mask.device)
    kept = side * (starts // (GROUP * _GROUPS_PER_TILE) - tiles) >= 0
    entries = (starts + viewers[heads, tiles, blocks])[kept]

    owners = (heads * viewers.shape[1] + tiles).expand_as(kept)[kept]
    counts = owners.bincount(minlength=viewers.shape[:2].numel()).view(viewers.shape[:2])
    lengths = -(-counts // _GROUPS_PER_TILE)
    ends = lengths.flatten().cumsum(0).view_as(lengths)
    # Each tile's entries move on by the padding of the tiles before it.
    padding = (lengths * _GROUPS_PER_TILE - counts).flatten()
    shifts = (padding.cumsum(0) - padding)[owners]
    steps = entries.new_full((int(ends[-1, -1]), _GROUPS_PER_TILE), _NOWHERE)
    steps.view(-1)[shifts + torch.arange(len(shifts), device=mask.device)] = entries
    return torch.cat([ends[:, :1] - lengths[:, :1], ends], 1), steps
