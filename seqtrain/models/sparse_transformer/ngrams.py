"""The model's input: a label's own vector, plus one for each n-gram that ends with it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seqtrain.models.checks import check_counts, check_rates
from seqtrain.ops import EmbeddingBag

# Every checkpoint's rows depend on these. Their product fits in 63 bits with room for a label.
_PRIME, _MULTIPLIER = 2**31 - 1, 1_583_458_089


class NgramEmbedding(nn.Module):
    """The `model.ngrams` settings. The n-grams of all `orders` are hashed into the same `buckets` rows, which follow
    the labels' own. Without any order, the table is a plain `nn.Embedding`.
    """

    def __init__(
        self,
        labels: int,
        dim: int,
        *,
        orders: Sequence[int] = (2, 3),
        buckets: int = 16384,
        dropout: float = 0.0,
        sparse: bool = False,
    ) -> None:
        super().__init__()
        check_counts(buckets=buckets)
        check_rates(dropout=dropout)
        if not isinstance(orders, Sequence) or not all(isinstance(order, int) and order > 1 for order in orders):
            raise ValueError(f"orders must be a list of whole numbers of at least 2, not {orders!r}")
        self.labels, self.orders, self.buckets, self.dropout = labels, sorted(set(orders)), buckets, dropout
        self.table = (
            EmbeddingBag(labels + buckets, dim, mode="sum", sparse=sparse)
            if orders
            else nn.Embedding(labels, dim, sparse=sparse)
        )
        nn.init.normal_(self.table.weight[:labels], std=dim**-0.5)
        nn.init.zeros_(self.table.weight[labels:])  # so that an n-gram that training never met adds nothing

    def rows(self, labels: Tensor) -> Tensor:
        """(B, T, 1 + orders): the table's rows for each position of (B, T) labels."""
        rows, code = [labels], torch.zeros_like(labels)
        for back in range(max(self.orders, default=0)):
            earlier = F.pad(labels + 2, (back, 0), value=1)[:, : labels.shape[1]]
            code = (code + earlier) * _MULTIPLIER % _PRIME
            if back + 1 in self.orders:
                rows.append(self.labels + code % self.buckets)
        return torch.stack(rows, dim=-1)

    def forward(self, labels: Tensor, start: int = 0) -> Tensor:
        """(B, T - start, dim): the vectors of the positions from `start` on."""
        if not self.orders:
            return self.table(labels[:, start:])
        rows, weights = self.rows(labels.long())[:, start:].flatten(0, 1), None
        if self.training and self.dropout:
            kept = F.dropout(self.table.weight.new_ones(len(rows), len(self.orders)), self.dropout)
            weights = F.pad(kept, (1, 0), value=1.0)
        return self.table(rows, per_sample_weights=weights).unflatten(0, (len(labels), -1))
