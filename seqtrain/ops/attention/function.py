"""`scaled_dot_product_attention` for a sparse pattern."""

import math
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from seqtrain.ops.attention.pattern import KINDS, AttentionPattern, check_pattern
from seqtrain.ops.checks import check_alike, check_floating, check_indices, check_shape
from seqtrain.ops.extensions import attention_kernels
from seqtrain.ops.precision import accumulation_dtype, allows_tf32, autocast_dtype, autocast_to
from seqtrain.ops.registry import define_op

HEAD_SIZES = (32, 64, 128)
_LEAST_SCALE = 1e-20  # the kernels also divide by it, in float32


def block_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: AttentionPattern,
    *,
    lengths: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """softmax(scale * q k^T) v over the keys that each query sees. A query that sees none gets zeros.

    Args:
        q: (B, heads, queries, head_dim), with a head_dim of at most 128.
        k: (B, key_heads, keys, head_dim). Each key head serves heads / key_heads neighbouring query heads.
        v: of the shape of k.
        pattern: what each query sees.
        lengths: (B,) int32 or int64, the number of real keys. The rest of k and v may hold anything.
        scale: 1 / sqrt(head_dim) by default.
    """
    check_floating("q", q)
    if dtype := autocast_dtype(q):
        q, k, v = autocast_to(q, dtype), autocast_to(k, dtype), autocast_to(v, dtype)
    _check(q, k, v, pattern, lengths)
    head_dim = q.shape[3]
    if scale is None:
        scale = 1 / math.sqrt(head_dim)
    elif not isinstance(scale, int | float) or not -math.inf < scale < math.inf:
        raise ValueError(f"scale must be a finite number or None, got {scale!r}")
    elif abs(scale) < _LEAST_SCALE:
        q, scale = q * scale, 1.0
    elif scale < 0:  # the kernels look for the highest score before they scale it
        q, scale = -q, -scale
    if head_dim not in HEAD_SIZES:
        padding = 0, min(size for size in HEAD_SIZES if size > head_dim) - head_dim
        q, k, v = (functional.pad(tensor, padding) for tensor in (q, k, v))
        return block_sparse_attention(q, k, v, pattern, lengths=lengths, scale=scale)[..., :head_dim]
    by_position = 1 if pattern.describes_positions(q.shape[2], k.shape[2]) else 0
    rule = [KINDS.index(pattern.kind), pattern.size, pattern.summary, int(pattern.causal), by_position]
    return _attention_op(q, k, v, lengths, *pattern.tables(q.device), rule, float(scale))[0]


class BlockSparseAttention(nn.Module):
    """`block_sparse_attention` with one pattern. It has no parameters."""

    def __init__(self, pattern: AttentionPattern, *, scale: float | None = None) -> None:
        super().__init__()
        check_pattern(pattern)
        self.pattern, self.scale = pattern, scale

    def forward(self, q: Tensor, k: Tensor, v: Tensor, lengths: Tensor | None = None) -> Tensor:
        return block_sparse_attention(q, k, v, self.pattern, lengths=lengths, scale=self.scale)

    def extra_repr(self) -> str:
        return repr(self.pattern)


def _check(q: Tensor, k: Tensor, v: Tensor, pattern: AttentionPattern, lengths: Tensor | None) -> None:
    check_alike("k", k, "q", q)
    check_alike("v", v, "q", q)
    for name, tensor in (("q", q), ("k", k)):
        if tensor.dim() != 4 or tensor.shape[1] == 0:
            raise ValueError(
                f"{name} must be (B, heads, length, head_dim) with a head, got shape {tuple(tensor.shape)}"
            )
    batch, heads, queries, head_dim = q.shape
    _, key_heads, keys, _ = k.shape
    check_shape("k", k, (batch, key_heads, keys, head_dim), "q", q)
    check_shape("v", v, k.shape, "k", k)
    if heads % key_heads:
        raise ValueError(f"q has {heads} heads, which is not a multiple of the {key_heads} of k")
    if not 1 <= head_dim <= HEAD_SIZES[-1]:
        raise ValueError(f"the head_dim of q must be from 1 to {HEAD_SIZES[-1]}, got {head_dim}")
    check_pattern(pattern)
    pattern.check_fits(heads, queries, keys)
    if lengths is not None:
        check_indices("lengths", lengths, (batch,), "q", q)


def _block_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor | None,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    steps: Tensor | None,
    rule: list[int],
    scale: float,
) -> tuple[Tensor, Tensor]:
    """The output, and each query's logarithm of its softmax's denominator."""
    return attention_kernels(q).attend.default(
        q, k, v, lengths, query_starts, key_starts, steps, rule, scale, allows_tf32(q)
    )


def _block_sparse_attention_backward(
    gradient: Tensor,
    output: Tensor,
    log_totals: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor | None,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    steps: Tensor | None,
    rule: list[int],
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    return attention_kernels(q).gradients.default(
        gradient, output, log_totals, q, k, v, lengths, query_starts, key_starts, steps, rule, scale, allows_tf32(q)
    )


def _in_order_of(tensor: Tensor) -> Tensor:
    """The fake of the binding's function of this name."""
    if tensor.stride(1) < tensor.stride(2):
        return tensor.new_empty(tensor.transpose(1, 2).shape).transpose(1, 2)
    return tensor.new_empty(tensor.shape)


def _fake(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _in_order_of(q), q.new_empty(q.shape[:3], dtype=accumulation_dtype(q))


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(map(_in_order_of, arguments[3:6]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.options = inputs[7:]
    ctx.save_for_backward(*output, *inputs[:7])
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, gradient: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    return *_backward_op(gradient, *ctx.saved_tensors, *ctx.options), *[None] * 6


_backward_op = define_op(_block_sparse_attention_backward, _fake_backward)
_attention_op = define_op(_block_sparse_attention, _fake, save=_save, backward=_backward)
