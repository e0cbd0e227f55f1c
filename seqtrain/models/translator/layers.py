"""The translator's residual blocks. Each normalises its input and returns it with its own result added."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seqtrain.models.heads import attend, attend_causally, merge_heads, split_heads
from seqtrain.models.norms import unit_rms
from seqtrain.ops import monotonic_soft_attention


class KeysValues(NamedTuple):
    """Each is (B, heads, positions, head_dim)."""

    keys: Tensor
    values: Tensor

    def after(self, past: "KeysValues | None") -> "KeysValues":
        return self if past is None else KeysValues(*(torch.cat(pair, dim=2) for pair in zip(past, self, strict=True)))


def _projection(inputs: int, outputs: int, gain: float = 1.0) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.xavier_uniform_(layer.weight, gain)
    return layer


def _unit_heads(x: Tensor, heads: int) -> Tensor:
    """Queries and keys of unit RMS bound the energies, without which attention collapses at a high learning rate."""
    return unit_rms(x.unflatten(-1, (heads, -1))).transpose(1, 2)


class _Residual(nn.Module):
    def __init__(self, dim: int, inner_dim: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(dim, elementwise_affine=False)  # the projection that follows can scale it
        self.output = _projection(inner_dim, dim, gain=0.2)  # a block starts out near the identity
        self.dropout = nn.Dropout(dropout)

    def add(self, x: Tensor, result: Tensor) -> Tensor:
        return x + self.dropout(self.output(result))


class FeedForward(_Residual):
    def __init__(self, dim: int, inner_dim: int, dropout: float) -> None:
        super().__init__(dim, inner_dim, dropout)
        self.input = _projection(dim, inner_dim)

    def forward(self, x: Tensor) -> Tensor:
        return self.add(x, F.relu(self.input(self.norm(x))))


class CausalSelfAttention(_Residual):
    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__(dim, dim, dropout)
        self.heads = heads
        self.query_key_value = _projection(dim, 3 * dim)

    def forward(self, x: Tensor, past: KeysValues | None) -> tuple[Tensor, KeysValues]:
        """`x` holds the positions that follow `past`. Also returns the past for the positions after these."""
        query, keys, values = self.query_key_value(self.norm(x)).chunk(3, dim=-1)
        seen = KeysValues(_unit_heads(keys, self.heads), split_heads(values, self.heads)).after(past)
        return self.add(x, attend_causally(_unit_heads(query, self.heads), *seen)), seen


class CrossAttention(_Residual):
    """Attention over the last `window` source positions up to each head's stop, or with None over all up to it."""

    def __init__(self, dim: int, heads: int, dropout: float, window: int | None) -> None:
        super().__init__(dim, dim, dropout)
        self.heads, self.window = heads, window
        self.query = _projection(dim, dim)
        self.key_value = _projection(dim, 2 * dim)

    def remember(self, encoded: Tensor) -> KeysValues:
        keys, values = self.key_value(encoded).chunk(2, dim=-1)
        return KeysValues(_unit_heads(keys, self.heads), split_heads(values, self.heads))

    def forward(self, x: Tensor, normalized: Tensor, memory: KeysValues, stops: Tensor) -> Tensor:
        """`stops` is the positions, (B, groups, T), or their probabilities, (B, groups, T, S), of groups of heads."""
        query = _unit_heads(self.query(normalized), self.heads)
        if stops.is_floating_point():
            energy = (query * query.shape[-1] ** -0.5) @ memory.keys.mT
            weights = monotonic_soft_attention(self._by_head(stops), energy.to(stops), chunk_size=self.window)
            return self.add(x, merge_heads(weights.to(energy) @ memory.values))
        behind = self._by_head(stops[..., None] - torch.arange(memory.keys.shape[2], device=x.device))
        visible = behind >= 0 if self.window is None else (behind >= 0) & (behind < self.window)
        return self.add(x, attend(query, *memory, attn_mask=visible))

    def _by_head(self, groups: Tensor) -> Tensor:
        return groups[:, :, None].expand(-1, -1, self.heads // groups.shape[1], -1, -1).flatten(1, 2)
