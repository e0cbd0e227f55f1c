"""A product-key memory (Lample et al., 2019): many values, of which each position reads a few."""

import torch
from torch import Tensor, nn

from seqtrain.models.checks import check_counts
from seqtrain.models.norms import unit_rms
from seqtrain.ops import EmbeddingBag


class ProductKeyMemory(nn.Module):
    """Holds `keys` ** 2 values. A value's score is the sum of a row key's and a column key's, so only 2 * `keys` are
    computed, and each head mixes its `top_k` best values. With `sparse`, the values' gradient is sparse.
    """

    def __init__(
        self, dim: int, *, keys: int = 128, heads: int = 4, top_k: int = 16, key_dim: int = 64, sparse: bool = False
    ) -> None:
        super().__init__()
        check_counts(keys=keys, heads=heads, top_k=top_k, key_dim=key_dim)
        if top_k > keys:
            raise ValueError(f"a memory's top_k ({top_k}) cannot exceed its keys ({keys})")
        self.top_k = top_k
        self.query = nn.Linear(dim, heads * 2 * key_dim, bias=False)
        self.keys = nn.Parameter(torch.randn(heads, 2, keys, key_dim) * key_dim**-0.5)
        self.values = EmbeddingBag(keys**2, dim, mode="sum", sparse=sparse)
        nn.init.normal_(self.values.weight, std=dim**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        heads, _, keys, key_dim = self.keys.shape
        # The paper's batch normalisation would let later positions affect earlier ones.
        queries = unit_rms(self.query(x).view(-1, heads, 2, key_dim))
        half_scores, halves = torch.einsum("nhsd,hskd->nhsk", queries, self.keys).topk(self.top_k)
        # The best sums are among the pairs of the best terms.
        scores, pairs = (half_scores[:, :, 0, :, None] + half_scores[:, :, 1, None, :]).flatten(2).topk(self.top_k)
        slots = halves[:, :, 0].gather(2, pairs // self.top_k) * keys + halves[:, :, 1].gather(2, pairs % self.top_k)
        return self.values(slots.flatten(1), per_sample_weights=scores.softmax(-1).flatten(1)).view_as(x)
