"""The definition of block-sparse attention, in plain PyTorch."""

import torch
from torch import Tensor

from seqtrain.ops.attention.pattern import AttentionPattern


def visible(pattern: AttentionPattern, queries: int, keys: int, device: torch.device | None = None) -> Tensor:
    """Bool ([heads or 1,] queries, keys): whether each query sees each key."""
    query, key = torch.arange(queries, device=device)[:, None], torch.arange(keys, device=device)
    position, size = query + keys - queries, pattern.size
    distance = position - key
    if pattern.kind == "fixed":
        chosen = (position // size == key // size) | (key % size >= size - pattern.summary)
    elif pattern.kind == "strided":
        chosen = (distance < size) | (distance % size == 0)
    elif pattern.kind == "window":
        chosen = distance < size
    else:
        row = position if pattern.describes_positions(queries, keys) else query
        chosen = pattern.blocks.to(key.device)[:, row // size, key // size]
    return chosen & (distance >= 0) if pattern.causal else chosen


def block_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: AttentionPattern,
    *,
    lengths: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    seen = visible(pattern, q.shape[2], k.shape[2], q.device)
    if lengths is not None:
        real = torch.arange(k.shape[2], device=k.device) < lengths[:, None, None, None]
        seen, k, v = seen & real, k.where(real.mT, 0), v.where(real.mT, 0)
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    scores = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    sees_nothing = ~seen.any(-1, keepdim=True)
    return scores.where(seen | sees_nothing, -torch.inf).softmax(-1).where(seen, 0) @ v
