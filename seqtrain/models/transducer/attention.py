"""Self-attention with Transformer-XL's relative positions (Dai et al., 2019)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from seqtrain.models.heads import attend, check_heads
from seqtrain.models.positions import sinusoids
from seqtrain.models.transducer.history import History


def relative_positions(frames: int, dim: int, device: torch.device, past: int = 0) -> Tensor:
    """(past + 2 * frames, dim): interleaved sines and cosines of query minus key position, from the largest down.

    There are `past` keys before the first query. The last row is spare: matrix products are slow on an odd size.
    """
    return sinusoids(torch.arange(past + frames - 1, -frames - 1, -1, device=device), dim)


class AttentionCache(NamedTuple):
    keys_and_values: History
    positions: Tensor
    """Projected once, for a whole chunk after a full history."""
    chunk: int


class RelativeSelfAttention(nn.Module):
    """score[i, j] = ((q[i] + u) . k[j] + (q[i] + v) . W r[i - j]) / sqrt(head_dim)"""

    def __init__(self, dim: int, heads: int, dropout: float, bias: bool) -> None:
        super().__init__()
        check_heads(dim, heads)
        self.heads, self.head_dim, self.dropout = heads, dim // heads, dropout
        self.query_key_value = nn.Linear(dim, 3 * dim, bias=bias)
        self.position = nn.Linear(dim, dim, bias=False)
        self.content_bias = nn.Parameter(torch.zeros(heads, 1, self.head_dim))  # u
        self.position_bias = nn.Parameter(torch.zeros(heads, 1, self.head_dim))  # v
        self.output = nn.Linear(dim, dim, bias=bias)

    def forward(self, x: Tensor, positions: Tensor, hidden: Tensor) -> Tensor:
        """`x` is (B, T, dim). `hidden` broadcasts to (B, heads, T, T) and is true where a query may not see a key."""
        q, k, v = self._project(x)
        return self._attend(q, k, v, self._project_positions(positions), hidden)

    def new_cache(self, chunk: int, past: int) -> AttentionCache:
        """For chunks of up to `chunk` frames that each see the `past` frames before them."""
        u = self.content_bias
        positions = relative_positions(chunk, self.heads * self.head_dim, u.device, past).to(u.dtype)
        return AttentionCache(History(past), self._project_positions(positions), chunk)

    def step(self, x: Tensor, cache: AttentionCache, hidden: Tensor) -> Tensor:
        """As `forward` for a stream's next chunk, whose keys follow those in `cache`."""
        projected = self._project(x)
        k, v = cache.keys_and_values.extend(projected[1:])
        queries, keys = x.shape[1], k.shape[2]
        r = cache.positions.narrow(-1, cache.keys_and_values.size + cache.chunk - keys, keys + queries)
        return self._attend(projected[0], k, v, r, hidden)

    def _project(self, x: Tensor) -> Tensor:
        """Queries, keys and values: (3, B, heads, T, head_dim)."""
        return self.query_key_value(x).unflatten(-1, (3, self.heads, self.head_dim)).permute(2, 0, 3, 1, 4)

    def _project_positions(self, positions: Tensor) -> Tensor:
        r = self.position(positions).unflatten(-1, (self.heads, self.head_dim)).permute(1, 2, 0)
        return r * self.head_dim**-0.5

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, r: Tensor, hidden: Tensor) -> Tensor:
        position_scores = _distances_to_keys((q + self.position_bias) @ r, k.shape[2])
        mask, dropout = position_scores.masked_fill(hidden, -torch.inf), self.dropout if self.training else 0.0
        return self.output(attend(q + self.content_bias, k, v, attn_mask=mask, dropout_p=dropout))


def _distances_to_keys(scores: Tensor, keys: int) -> Tensor:
    """(..., T, keys + T) by distance to (..., T, keys) by key: result[i, j] = scores[i, T - 1 - i + j]."""
    frames = scores.shape[-2]
    # Rereading the rows one element shorter shifts each one place further than the last, without a copy.
    shifted = scores.flatten(-2)[..., frames - 1 : -1].unflatten(-1, (frames, keys + frames - 1))
    return shifted[..., :keys]
