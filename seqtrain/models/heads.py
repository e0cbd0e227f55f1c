"""The parts that every multi-head attention has."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

# cuDNN's attention builds a plan for each new shape, and batches of speech or sentences come in many. Flash
# attention's large tiles take twice as long on sentences, but it is the CPU's fast kernel.
_BACKENDS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]


def check_heads(dim: int, heads: int) -> None:
    if min(dim, heads) < 1 or dim % heads or dim % 2:
        raise ValueError(f"dim ({dim}) must be positive, even and a multiple of heads ({heads})")


def split_heads(x: Tensor, heads: int) -> Tensor:
    """(B, T, dim) to (B, heads, T, dim / heads)."""
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def attend(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """`scaled_dot_product_attention`, with the heads merged."""
    with sdpa_kernel(_BACKENDS, set_priority=True):
        return merge_heads(F.scaled_dot_product_attention(query, key, value, **options))


def attend_causally(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """With fewer queries than keys, the queries are the last positions."""
    new, total = query.shape[2], key.shape[2]
    mask = query.new_ones(new, total, dtype=torch.bool).tril(total - new) if 1 < new < total else None
    return attend(query, key, value, attn_mask=mask, is_causal=new == total, **options)
