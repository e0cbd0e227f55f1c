"""Self-attention with Transformer-XL's relative positions (Dai et al., 2019)."""

import torch
from torch import Tensor, nn

from seqtrain.models.heads import attend, check_heads
from seqtrain.models.positions import sinusoids


def relative_positions(frames: int, dim: int, device: torch.device) -> Tensor:
    """(2 * frames - 1, dim): interleaved sines and cosines of query minus key position, from frames - 1 down."""
    return sinusoids(torch.arange(frames - 1, -frames, -1, device=device), dim)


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
        q, k, v = self.query_key_value(x).unflatten(-1, (3, self.heads, self.head_dim)).permute(2, 0, 3, 1, 4)
        r = self.position(positions).unflatten(-1, (self.heads, self.head_dim)).permute(1, 2, 0)
        position_scores = _distances_to_keys((q + self.position_bias) @ (r * self.head_dim**-0.5))
        mask, dropout = position_scores.masked_fill(hidden, -torch.inf), self.dropout if self.training else 0.0
        return self.output(attend(q + self.content_bias, k, v, attn_mask=mask, dropout_p=dropout))


def _distances_to_keys(scores: Tensor) -> Tensor:
    """(..., T, 2T - 1) by distance to (..., T, T) by key: result[i, j] = scores[i, T - 1 - i + j]."""
    frames = scores.shape[-2]
    if frames == 1:
        return scores
    # Rereading the rows one element shorter shifts each one place further than the last, without a copy.
    shifted = scores.flatten(-2)[..., frames - 1 : -1].unflatten(-1, (frames, 2 * frames - 2))
    return shifted[..., :frames]
