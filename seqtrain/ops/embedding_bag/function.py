"""`torch.nn.functional.embedding_bag` on seqtrain's kernels."""

from typing import Any

import torch
from torch import Tensor

from seqtrain.ops.embedding_bag.checks import MODES, check_options, check_tensors, padding_row
from seqtrain.ops.extensions import embedding_bag_kernels
from seqtrain.ops.precision import autocast_dtype
from seqtrain.ops.registry import define_op


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """Pools each bag's rows of `weight` into one row of the (bags, dim) result. An empty bag gives zeros.

    Args:
        input: int32 or int64 row numbers: (bags, size), a jagged nested tensor, or 1-D with `offsets`.
        weight: the (rows, dim) table.
        offsets: where each bag of a 1-D `input` starts, rising from 0.
        max_norm: first shrinks, in place, each row looked up whose `norm_type`-norm is larger.
        scale_grad_by_freq: divides each row's gradient by the number of times that it is looked up.
        mode: "sum", "mean" or "max".
        sparse: makes the table's gradient a coalesced sparse tensor of the rows looked up.
        per_sample_weights: a factor for each index, in a sum or a mean. A mean still divides by the bag's size.
        include_last_offset: `offsets` ends with the end of the last bag, and indices past that are ignored.
        padding_idx: a row that is left out of every bag and its size, and gets no gradient.
    """
    if isinstance(input, Tensor) and input.is_nested:
        input, offsets, per_sample_weights = _unnest(input, offsets, per_sample_weights)
        include_last_offset = True
    if isinstance(per_sample_weights, Tensor) and per_sample_weights.dtype != weight.dtype and autocast_dtype(weight):
        per_sample_weights = per_sample_weights.to(weight.dtype)  # casting the table would cost more than the op
    check_tensors(input, weight, offsets, per_sample_weights, include_last_offset)
    check_options(mode, max_norm, scale_grad_by_freq, sparse, per_sample_weights is not None)
    options = MODES.index(mode), include_last_offset, padding_row(padding_idx, weight), scale_grad_by_freq, sparse
    if max_norm is not None:
        used = input[: int(offsets[-1])] if include_last_offset and offsets is not None else input
        torch.embedding_renorm_(weight.detach(), used.contiguous(), max_norm, norm_type)
    # A compiled graph cannot hold a sparse gradient.
    pool = torch.compiler.disable(_bag_op) if sparse and torch.compiler.is_compiling() else _bag_op
    return pool(input, weight, offsets, per_sample_weights, *options)[0]


def _unnest(input: Any, offsets: Tensor | None, weights: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    if input.layout != torch.jagged or input.dim() != 2 or not input.is_contiguous() or offsets is not None:
        raise ValueError("a nested input must be 2-D, jagged and contiguous, and takes no offsets")
    if weights is not None and not weights.is_nested:
        raise ValueError("per_sample_weights must be nested, as input is")
    return input.values(), input.offsets(), None if weights is None else weights.values()


def _embedding_bag(
    input: Tensor,
    table: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    mode: int,
    include_last_offset: bool,
    padding_row: int,
    by_frequency: bool,
    sparse: bool,
) -> list[Tensor]:
    """The result and, for a maximum, the position in `input` that won each of its elements."""
    options = mode, include_last_offset, padding_row, by_frequency, sparse
    return embedding_bag_kernels(table).pool.default(input, table, offsets, weights, *options)


def _fake(
    input: Tensor, table: Tensor, offsets: Tensor | None, _: Any, mode: int, include_last_offset: bool, *__: Any
) -> list[Tensor]:
    bags = input.shape[0] if offsets is None else offsets.shape[0] - int(include_last_offset)
    result = table.new_empty(bags, table.shape[1])
    return [result, torch.empty_like(result, dtype=torch.int32)] if MODES[mode] == "max" else [result]


def _embedding_bag_backward(
    gradient: Tensor,
    input: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    table: Tensor | None,
    winners: Tensor | None,
    wants_d_table: bool,
    rows: int,
    mode: int,
    include_last_offset: bool,
    padding_row: int,
    by_frequency: bool,
    sparse: bool,
) -> list[Tensor]:
    """The table's gradient if it is wanted, and then the weights' if `table` is given."""
    tensors = gradient, input, offsets, weights, table, winners
    options = wants_d_table, rows, mode, include_last_offset, padding_row, by_frequency, sparse
    gradients = embedding_bag_kernels(gradient).gradients.default(*tensors, *options)
    return [tensor for tensor in gradients if tensor is not None]


def _fake_backward(gradient: Tensor, input: Tensor, *others: Any) -> list[Tensor]:
    _, _, table, _, wants_d_table, rows, *_ = others
    d_table = [gradient.new_empty(rows, gradient.shape[1])] if wants_d_table else []
    return d_table if table is None else [*d_table, gradient.new_empty(input.shape)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    input, table, offsets, weights, *options = inputs
    ctx.options = table.requires_grad, table.shape[0], *options
    wants_d_weights = weights is not None and weights.requires_grad
    winners = output[1] if len(output) > 1 else None
    ctx.save_for_backward(input, offsets, weights, table if wants_d_weights else None, winners)


def _backward(ctx: Any, gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
    results = _backward_op(gradients[0], *ctx.saved_tensors, *ctx.options)
    return tuple(results.pop(0) if wanted else None for wanted in ctx.needs_input_grad)


_backward_op = define_op(_embedding_bag_backward, _fake_backward)
_bag_op = define_op(_embedding_bag, _fake, save=_save, backward=_backward)
