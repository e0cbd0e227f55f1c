"""Causal self-attention with rotary positions, over a sparse pattern or over every earlier position."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seqtrain.models.checks import check_counts
from seqtrain.models.heads import attend_causally, check_heads, merge_heads
from seqtrain.models.norms import unit_rms
from seqtrain.models.positions import rotate
from seqtrain.ops import AttentionPattern, block_sparse_attention
from seqtrain.ops.attention.function import HEAD_SIZES
from seqtrain.ops.attention.pattern import RULES

Pattern = AttentionPattern | Mapping[str, Any] | None
"""A mapping has a `kind` and that constructor's arguments. None, like the kind `dense`, is dense attention."""


class KeyValueCache:
    """One layer's keys and values, for up to `capacity` positions."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.length = capacity, 0
        self._stored: Tensor | None = None

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Add (B, T, heads, head_dim) of each, and return all so far."""
        start, stop = self.length, self.length + keys.shape[1]
        if stop > self.capacity:
            raise ValueError(f"the cache holds {self.capacity} positions, not {stop}")
        if self._stored is None:
            self._stored = keys.new_empty(2, len(keys), self.capacity, *keys.shape[2:])
        self._stored[0, :, start:stop], self._stored[1, :, start:stop], self.length = keys, values, stop
        return self._stored[0, :, :stop], self._stored[1, :, :stop]


class SelfAttention(nn.Module):
    """In three steps, of which only `attend` depends on the pattern: `project`, `attend` and `output`."""

    def __init__(self, dim: int, heads: int, key_heads: int, pattern: Pattern, normalize: bool) -> None:
        super().__init__()
        check_counts(dim=dim, heads=heads, key_heads=key_heads)
        check_heads(dim, heads)
        self.head_dim, self.pattern, self.normalize = dim // heads, _as_pattern(pattern), normalize
        if self.head_dim % 2 or self.head_dim > HEAD_SIZES[-1]:
            raise ValueError(f"dim / heads must be even and at most {HEAD_SIZES[-1]}, not {self.head_dim}")
        if heads % key_heads:
            raise ValueError(f"heads ({heads}) must be a multiple of key_heads ({key_heads})")
        # Joined in one layer, their gradients would need a copy that takes longer than the two further products.
        self.query, self.key, self.value = (
            nn.Linear(dim, count * self.head_dim, bias=False) for count in (heads, key_heads, key_heads)
        )
        self.output = nn.Linear(dim, dim, bias=False)

    def project(self, x: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, keys and values, each (B, T, its heads, head_dim)."""
        if torch.is_autocast_enabled(x.device.type):  # once, rather than for each projection
            x = x.to(torch.get_autocast_dtype(x.device.type))
        q, k, v = (layer(x).unflatten(-1, (-1, self.head_dim)) for layer in (self.query, self.key, self.value))
        if self.normalize:
            q, k = unit_rms(q), unit_rms(k)
        return rotate(q, rotation), rotate(k, rotation), v

    def attend(self, q: Tensor, k: Tensor, v: Tensor, cache: KeyValueCache | None) -> Tensor:
        """(B, T, dim)."""
        if cache is not None:
            k, v = cache.extend(k, v)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if self.pattern is not None:
            return merge_heads(block_sparse_attention(q, k, v, self.pattern))
        grouped = q.shape[1] != k.shape[1]
        if cache is not None:
            return attend_causally(q, k, v, enable_gqa=grouped)
        # Whole windows come in few shapes, so torch may choose cuDNN, which plans for each.
        return merge_heads(F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=grouped))

    def extra_repr(self) -> str:
        return repr(self.pattern or "dense")


def _as_pattern(pattern: Pattern) -> AttentionPattern | None:
    if pattern is None or pattern == {"kind": "dense"}:
        return None
    if isinstance(pattern, AttentionPattern):
        if not pattern.causal:
            raise ValueError(f"a pattern must be causal, and {pattern} is not")
        return pattern
    if not isinstance(pattern, Mapping) or pattern.get("kind") not in RULES:
        raise ValueError(
            f"a pattern is {{kind: dense}}, or has one of the kinds {', '.join(RULES)} and its sizes, "
            f"as in {{kind: window, size: 256}}; not {pattern!r}"
        )
    sizes = dict(pattern)
    return getattr(AttentionPattern, sizes.pop("kind"))(**sizes)
