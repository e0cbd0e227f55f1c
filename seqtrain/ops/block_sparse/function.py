"""`torch.nn.functional.linear` for a weight that is stored as blocks."""

from typing import Any

from torch import Tensor

from seqtrain.ops.block_sparse.checks import check_features, check_gate, check_layout
from seqtrain.ops.block_sparse.layout import BlockLayout
from seqtrain.ops.checks import check_alike, check_floating
from seqtrain.ops.extensions import block_sparse_kernels
from seqtrain.ops.precision import allows_tf32, autocast_dtype, autocast_to
from seqtrain.ops.registry import define_op


def block_sparse_linear(
    x: Tensor, weight: Tensor, layout: BlockLayout, bias: Tensor | None = None, *, gate: Tensor | None = None
) -> Tensor:
    """`linear(x, layout.to_dense(gate[:, None, None] * weight), bias)`, at the cost of the stored blocks alone.

    Args:
        x: (..., in_features). A transposed view, whose features come first in memory, is read in place.
        weight: (blocks, size, size) in the mask's row-major order, each block (out, in) as in `nn.Linear`.
        layout: where the blocks lie.
        bias: (out_features,).
        gate: (blocks,) factors of any floating type. A block whose gate is zero is skipped.
    """
    check_floating("x", x)
    if dtype := autocast_dtype(x):
        x, weight = autocast_to(x, dtype), autocast_to(weight, dtype)
        bias = None if bias is None else autocast_to(bias, dtype)
    check_layout(layout)
    check_features("x", x, layout.in_features)
    check_alike("weight", weight, "x", x)
    layout.check_weight("weight", weight)
    if bias is not None:
        check_alike("bias", bias, "x", x)
        layout.check_shape("bias", bias, (layout.out_features,))
    if gate is not None:
        check_gate(gate, layout, "x", x)
    return _linear_op(x, weight, bias, gate, *layout.tables(x.device))


def _block_sparse_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, gate: Tensor | None, counts: Tensor, tiles: Tensor
) -> Tensor:
    return block_sparse_kernels(x).linear.default(x, weight, bias, gate, counts, tiles, allows_tf32(x))


def _fake(x: Tensor, weight: Tensor, bias: Any, gate: Any, counts: Tensor, *_: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], (counts.shape[0] - 1) * weight.shape[1])


def _block_sparse_linear_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    gate: Tensor | None,
    counts: Tensor,
    tiles: Tensor,
    wanted: list[bool],
) -> list[Tensor]:
    """Those of the gradients of x, the weight, the bias and the gate that are wanted."""
    gradients = block_sparse_kernels(dy).gradients.default(dy, x, weight, gate, counts, tiles, wanted, allows_tf32(dy))
    return [tensor for tensor in gradients if tensor is not None]


def _fake_backward(
    dy: Tensor, x: Tensor, weight: Tensor, gate: Any, counts: Any, tiles: Any, wanted: list[bool]
) -> list[Tensor]:
    sources = x, weight, dy.new_empty(dy.shape[-1]), gate
    return [source.new_empty(source.shape) for source, wants in zip(sources, wanted, strict=True) if wants]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, gate, counts, tiles = inputs
    ctx.save_for_backward(x, weight, gate, counts, tiles)


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    results = _backward_op(dy, *ctx.saved_tensors, list(ctx.needs_input_grad[:4]))
    return tuple(results.pop(0) if wanted else None for wanted in ctx.needs_input_grad)


_backward_op = define_op(_block_sparse_linear_backward, _fake_backward)
_linear_op = define_op(_block_sparse_linear, _fake, save=_save, backward=_backward)
