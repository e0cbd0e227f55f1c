"""One layer of the sparse Transformer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from seqtrain.models.checks import check_rates
from seqtrain.models.compilation import compiled
from seqtrain.models.norms import unit_rms
from seqtrain.models.positions import rotations
from seqtrain.models.sparse_transformer.attention import KeyValueCache, Pattern, SelfAttention
from seqtrain.models.sparse_transformer.feed_forward import FeedForward
from seqtrain.models.sparse_transformer.memory import ProductKeyMemory

_OUTPUT_GAIN = 0.2  # a block starts out near the identity


class SparseTransformerBlock(nn.Module):
    """Causal attention, a feed-forward layer and perhaps a memory. Each reads the normalised input and adds to it.

    Args:
        pattern: what a position attends to. None is dense attention.
        key_heads: by default as many as `heads`.
        query_key_norm: gives queries and keys unit RMS, which bounds the scores.
        feed_forward: the keyword arguments of `FeedForward`.
        memory: those of `ProductKeyMemory`, or None for no memory.
        dropout: of what each part adds.
    """

    compiles_training = False
    """Whether training runs the steps before and after the attention under `torch.compile`. They know nothing of the
    pattern or the memory, so all the blocks of a model share the same two graphs."""

    def __init__(
        self,
        dim: int,
        heads: int,
        pattern: Pattern = None,
        *,
        key_heads: int | None = None,
        query_key_norm: bool = False,
        feed_forward: Mapping[str, Any] | None = None,
        memory: Mapping[str, Any] | None = None,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        check_rates(dropout=dropout)
        self.attention = SelfAttention(dim, heads, heads if key_heads is None else key_heads, pattern, query_key_norm)
        self.feed_forward = FeedForward(dim, **feed_forward or {})
        self.memory = None if memory is None else ProductKeyMemory(dim, **memory)
        self.dropout = nn.Dropout(dropout)
        with torch.no_grad():
            self.attention.output.weight.mul_(_OUTPUT_GAIN)
            self.feed_forward.output.weight.mul_(_OUTPUT_GAIN)

    def forward(self, x: Tensor, cache: KeyValueCache | None = None, rotation: Tensor | None = None) -> Tensor:
        """`x` is (B, T, dim), and follows the positions in `cache`. Blocks may share one block's `rotation`."""
        if x.dim() != 3 or x.shape[2] != self.attention.output.in_features:
            raise ValueError(f"x must be (B, T, {self.attention.output.in_features}), got shape {tuple(x.shape)}")
        if not isinstance(cache, KeyValueCache | None):
            raise TypeError(f"cache must be a KeyValueCache or None, got {type(cache)}; a block takes no mask")
        before, after = _before_attention, _after_attention
        if self.compiles_training and self.training and cache is None:
            before, after = compiled(before), compiled(after)
        queries, keys, values = before(self, x, self.rotation(x, cache) if rotation is None else rotation)
        x = after(self, x, self.attention.attend(queries, keys, values, cache))
        return x if self.memory is None else x + self.dropout(self.memory(unit_rms(x)))

    def rotation(self, x: Tensor, cache: KeyValueCache | None = None) -> Tensor:
        start = 0 if cache is None else cache.length
        return rotations(torch.arange(start, start + x.shape[1], device=x.device), self.attention.head_dim)


def _before_attention(block: SparseTransformerBlock, x: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return block.attention.project(unit_rms(x), rotation)


def _after_attention(block: SparseTransformerBlock, x: Tensor, attended: Tensor) -> Tensor:
    x = x + block.dropout(block.attention.output(attended))
    return x + block.dropout(block.feed_forward(unit_rms(x)))
