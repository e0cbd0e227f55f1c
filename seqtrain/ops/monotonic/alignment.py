"""The expected alignment of hard monotonic attention (Raffel et al., 2017)."""

from typing import Any

from torch import Tensor, nn

from seqtrain.ops.extensions import monotonic_kernels
from seqtrain.ops.monotonic.checks import check_rows, in_working_precision
from seqtrain.ops.registry import define_op, shaped_like


def monotonic_alignment(
    p_choose: Tensor, source_lengths: Tensor | None = None, *, preserve_mass: bool = False
) -> Tensor:
    """alpha[i, j]: the probability that target step i stops at source position j, exactly and in linear time.

    Each step starts where the one before stopped, the first at position 0, and moves on until it chooses to stop.

    Args:
        p_choose: (B, [heads,] target, source) probabilities of stopping. Padding may hold anything.
        source_lengths: (B,) int32 or int64. The result is zero in the padding.
        preserve_mass: puts what would run off the end on the last real position, so that each row sums to 1.
    """
    p_choose = in_working_precision(p_choose)
    check_rows("p_choose", p_choose, source_lengths)
    return _alignment_op(p_choose, source_lengths, preserve_mass)


class MonotonicAlignment(nn.Module):
    """`monotonic_alignment` as a module."""

    def __init__(self, *, preserve_mass: bool = False) -> None:
        super().__init__()
        self.preserve_mass = preserve_mass

    def forward(self, p_choose: Tensor, source_lengths: Tensor | None = None) -> Tensor:
        return monotonic_alignment(p_choose, source_lengths, preserve_mass=self.preserve_mass)


def _monotonic_alignment(p_choose: Tensor, source_lengths: Tensor | None, preserve_mass: bool) -> Tensor:
    return monotonic_kernels(p_choose).alignment.default(p_choose, source_lengths, preserve_mass)


def _monotonic_alignment_backward(
    gradient: Tensor, p_choose: Tensor, alpha: Tensor, source_lengths: Tensor | None, preserve_mass: bool
) -> Tensor:
    kernels = monotonic_kernels(p_choose)
    return kernels.alignment_gradient.default(gradient, p_choose, alpha, source_lengths, preserve_mass)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    p_choose, source_lengths, ctx.preserve_mass = inputs
    ctx.save_for_backward(p_choose, output, source_lengths)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
    return _backward_op(gradient, *ctx.saved_tensors, ctx.preserve_mass), None, None


_backward_op = define_op(_monotonic_alignment_backward, shaped_like)
_alignment_op = define_op(_monotonic_alignment, shaped_like, save=_save, backward=_backward)
