"""The int32 tables by which the kernels know a mask of blocks. csrc/kernels.h defines them."""

import torch
from torch import Tensor
from torch.nn import functional

GROUP = 16
_GROUPS_PER_TILE, _NOWHERE = 4, 2**30


def step_tables(mask: Tensor, block_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """For a (heads, q_blocks, k_blocks) mask: where each query tile's steps start, each key tile's, and the steps."""
    query_starts, query_steps = _steps(mask, block_size)
    key_starts, key_steps = _steps(mask.mT, block_size)
    return query_starts.int(), (key_starts + len(query_steps)).int(), torch.cat([query_steps, key_steps]).int()


def _steps(mask: Tensor, block_size: int) -> tuple[Tensor, Tensor]:
    groups_per_block = block_size // GROUP
    by_group = mask.repeat_interleave(groups_per_block, 1)
    by_group = functional.pad(by_group, (0, 0, 0, -by_group.shape[1] % _GROUPS_PER_TILE))
    viewers = torch.zeros_like(by_group[:, ::_GROUPS_PER_TILE], dtype=torch.uint8)
    for group in range(_GROUPS_PER_TILE):
        viewers |= by_group[:, group::_GROUPS_PER_TILE].byte() << group

    heads, tiles, blocks = viewers.nonzero(as_tuple=True)
    within_block = torch.arange(0, block_size, GROUP, device=mask.device)
    entries = (blocks * block_size + viewers[heads, tiles, blocks])[:, None] + within_block

    counts = viewers.count_nonzero(2) * groups_per_block
    lengths = -(-counts // _GROUPS_PER_TILE)
    ends = lengths.flatten().cumsum(0).view_as(lengths)
    # Each tile's entries move on by the padding of the tiles before it.
    padding = (lengths * _GROUPS_PER_TILE - counts).flatten()
    shifts = (padding.cumsum(0) - padding).repeat_interleave(counts.flatten())
    steps = entries.new_full((int(ends[-1, -1]), _GROUPS_PER_TILE), _NOWHERE)
    steps.view(-1)[shifts + torch.arange(len(shifts), device=mask.device)] = entries.flatten()
    return torch.cat([ends[:, :1] - lengths[:, :1], ends], 1), steps
