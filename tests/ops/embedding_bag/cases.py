"""Random embedding bag problems, and their comparison with the reference."""

from dataclasses import dataclass, field

import torch

from seqtrain.ops import embedding_bag
from seqtrain.ops.embedding_bag import reference
from tests.ops.comparison import assert_matches

# (mode, whether there are per-sample weights)
POOLINGS = [("sum", False), ("sum", True), ("mean", False), ("mean", True), ("max", False)]
MANY_LOOKUPS = 2**17  # enough that a GPU sorts them during the forward pass


@dataclass
class Problem:
    input: torch.Tensor
    table: torch.Tensor
    offsets: torch.Tensor | None
    weights: torch.Tensor | None
    options: dict = field(default_factory=dict)

    def bind(self, op, **extra):
        """`op` as a function of the table and the weights."""
        return lambda table, weights=None: op(
            self.input, table, self.offsets, per_sample_weights=weights, **self.options, **extra
        )

    @property
    def leaves(self):
        return [self.table, self.weights]

    @property
    def result_shape(self):
        if self.offsets is None:
            return len(self.input), self.table.shape[1]
        return len(self.offsets) - self.options.get("include_last_offset", False), self.table.shape[1]

    def check(self):
        return assert_matches(
            self.bind(embedding_bag), self.bind(reference.embedding_bag), self.leaves, self.result_shape
        )


def problem(device, sizes, rows, dim, pooling=("sum", True), dtype=torch.float32, *, skew=1, spare=0, **options):
    """`sizes` lists each bag's, or is the tuple (bags, size) of a 2-D input.

    A higher `skew` gives the first rows more of the lookups. `spare` invalid indices follow the last offset. The
    weights that count for nothing are NaN, and so is the padding row.
    """
    mode, weighted = pooling
    shape = sizes if isinstance(sizes, tuple) else (sum(sizes) + spare,)
    input = (rows * torch.rand(shape, dtype=torch.float64) ** skew).long()
    table, weights = torch.randn(rows, dim), torch.randn(shape)
    offsets = None if isinstance(sizes, tuple) else torch.tensor([0, *sizes]).cumsum(0).to(device)
    if spare:
        options["include_last_offset"] = True
        input[-spare:], weights[-spare:] = rows + 7, torch.nan
    if offsets is not None and not options.get("include_last_offset"):
        offsets = offsets[:-1]
    if (padding := options.get("padding_idx")) is not None:
        table[padding], weights[input == padding % rows] = torch.nan, torch.nan
    weights = weights.to(device, dtype) if weighted else None
    return Problem(input.to(device), table.to(device, dtype), offsets, weights, {"mode": mode, **options})
