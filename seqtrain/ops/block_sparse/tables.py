"""The two int32 tables by which the kernels know a layout. csrc/kernels.h defines them."""

import torch
from torch import Tensor
from torch.nn import functional

_ABSENT, _TILE_ROWS, _STRIPS, _STRIP_WIDTH = -1, 128, 8, 32


def summed_areas(mask: Tensor) -> Tensor:
    """(rows + 1, columns + 1): the number of blocks above each row and left of each column."""
    return functional.pad(mask.cumsum(0).cumsum(1), (1, 0, 1, 0)).int()


def gradient_tiles(mask: Tensor, block_size: int) -> Tensor:
    """(tiles, 1 + strips): each tile's first output feature, and the first input feature of each of its strips."""
    used = _regrouped(_regrouped(mask, block_size, _TILE_ROWS).T, block_size, _STRIP_WIDTH).T
    bands, strips = used.nonzero(as_tuple=True)
    slots = (used.cumsum(1)[used] - 1) % _STRIPS
    opens_a_tile = slots == 0
    tiles = mask.new_full((int(opens_a_tile.sum()), 1 + _STRIPS), _ABSENT, dtype=torch.int64)
    tiles[:, 0] = bands[opens_a_tile] * _TILE_ROWS
    tiles[opens_a_tile.cumsum(0) - 1, 1 + slots] = strips * _STRIP_WIDTH
    return tiles.int()


def _regrouped(mask: Tensor, block_size: int, span: int) -> Tensor:
    """The mask with a row for every `span` features, True where that meets a block."""
    if block_size >= span:
        return mask.repeat_interleave(block_size // span, 0)
    group = span // block_size
    return functional.pad(mask, (0, 0, 0, -len(mask) % group)).unflatten(0, (-1, group)).any(1)
