"""The expected soft attention over what a monotonic head has read: MoChA's chunks, or infinite lookback."""

from typing import Any

from torch import Tensor

from seqtrain.ops.checks import check_alike, check_shape
from seqtrain.ops.extensions import monotonic_kernels
from seqtrain.ops.monotonic.checks import check_rows, in_working_precision
from seqtrain.ops.registry import define_op, shaped_like


def monotonic_soft_attention(
    alpha: Tensor, energy: Tensor, source_lengths: Tensor | None = None, *, chunk_size: int | None = None
) -> Tensor:
    """beta[i, j] = sum over k of alpha[i, k] * softmax(energy[i] over the window that ends at k)[j].

    Args:
        alpha: (B, [heads,] target, source), from `monotonic_alignment`. Padding may hold anything.
        energy: of the same shape. A window whose energies are all -inf adds nothing.
        source_lengths: (B,) int32 or int64. The result is zero in the padding.
        chunk_size: the window is the last this many positions, or with None everything so far.
    """
    alpha, energy = in_working_precision(alpha), in_working_precision(energy)
    check_rows("alpha", alpha, source_lengths)
    check_alike("energy", energy, "alpha", alpha)
    check_shape("energy", energy, alpha.shape, "alpha", alpha)
    if chunk_size is not None and (not isinstance(chunk_size, int) or chunk_size < 1):
        raise ValueError(f"chunk_size must be None or an integer of at least 1, got {chunk_size!r}")
    return _attention_op(alpha, energy, source_lengths, chunk_size)


def _monotonic_soft_attention(
    alpha: Tensor, energy: Tensor, source_lengths: Tensor | None, chunk_size: int | None
) -> Tensor:
    return monotonic_kernels(alpha).soft_attention.default(alpha, energy, source_lengths, chunk_size)


def _monotonic_soft_attention_backward(
    gradient: Tensor, alpha: Tensor, energy: Tensor, source_lengths: Tensor | None, chunk_size: int | None
) -> tuple[Tensor, Tensor]:
    return monotonic_kernels(alpha).soft_attention_gradients.default(
        gradient, alpha, energy, source_lengths, chunk_size
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.chunk_size = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward_op(gradient, *ctx.saved_tensors, ctx.chunk_size), None, None


_backward_op = define_op(
    _monotonic_soft_attention_backward, lambda gradient, *_: (shaped_like(gradient), shaped_like(gradient))
)
_attention_op = define_op(_monotonic_soft_attention, shaped_like, save=_save, backward=_backward)
