"""Two matrices around a GELU, of which only some blocks may be stored."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seqtrain.models.checks import check_counts, check_rates
from seqtrain.ops import BlockLayout, BlockSparseLinear
from seqtrain.ops.block_sparse.layout import mask_shape


class FeedForward(nn.Module):
    """The `model.feed_forward` settings. At a `density` of 1 its layers are `nn.Linear`."""

    input: nn.Linear | BlockSparseLinear
    output: nn.Linear | BlockSparseLinear

    def __init__(
        self, dim: int, *, expansion: int = 4, density: float = 0.25, block_size: int = 32, dropout: float = 0.0
    ) -> None:
        super().__init__()
        check_counts(expansion=expansion)
        check_rates(dropout=dropout)
        self.dropout = nn.Dropout(dropout)
        if density == 1:
            self.input, self.output = nn.Linear(dim, expansion * dim, False), nn.Linear(expansion * dim, dim, False)
        else:
            layouts = _layouts(dim, expansion * dim, block_size, density)
            self.input, self.output = (BlockSparseLinear(layout, bias=False) for layout in layouts)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.dropout(F.gelu(self.input(x))))


def _layouts(dim: int, hidden_dim: int, block_size: int, density: float) -> tuple[BlockLayout, BlockLayout]:
    """Each hidden block reads a run of blocks and writes another, so paired that features mix across the width.

    Random layouts would leave some hidden blocks without an output, and differ in the shapes that a compiler sees.
    """
    rows, columns = mask_shape(dim, hidden_dim, block_size)
    if not 1 <= density * columns <= columns:
        raise ValueError(
            f"with dim {dim} and block_size {block_size}, density must lie between 1/{columns} and 1, not {density}; "
            "smaller blocks allow a lower one"
        )
    hidden, features = torch.arange(rows, device="cpu")[:, None], torch.arange(columns, device="cpu")
    reads = BlockLayout.of_highest(-((features - hidden * columns // rows) % columns), block_size, density)
    writes = BlockLayout.of_highest(-((features - hidden) % columns), block_size, density)
    return reads, BlockLayout(writes.mask.T, block_size)
