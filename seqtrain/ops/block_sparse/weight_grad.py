"""The gradient of a block-sparse weight that was used several times, as in a recurrent network."""

from collections.abc import Sequence

import torch
from torch import Tensor

from seqtrain.ops.block_sparse.checks import check_features, check_gate, check_layout
from seqtrain.ops.block_sparse.layout import BlockLayout
from seqtrain.ops.checks import check_alike, check_device, check_floating, check_shape
from seqtrain.ops.extensions import block_sparse_kernels
from seqtrain.ops.precision import accumulation_dtype, allows_tf32, autocast_dtype, autocast_to
from seqtrain.ops.registry import define_op


def block_sparse_weight_grad(
    xs: Tensor | Sequence[Tensor],
    dys: Tensor | Sequence[Tensor],
    layout: BlockLayout,
    *,
    gate: Tensor | None = None,
    scale: float = 1.0,
    out: Tensor | None = None,
) -> Tensor:
    """`scale` times the weight gradient of `block_sparse_linear`, summed over pairs. It has no gradient of its own.

    Args:
        xs: the inputs, each (..., in_features), or a single one.
        dys: the gradient of each one's result, (..., out_features). Pairs may differ in their leading dimensions.
        layout: where the blocks lie.
        gate: (blocks,) factors, as in the forward pass.
        out: a (blocks, size, size) tensor to add to and return. It may be float32 for 16-bit inputs.
    """
    xs, dys = _as_list(xs), _as_list(dys)
    if not xs or len(xs) != len(dys):
        raise ValueError(f"xs and dys must hold equally many tensors, at least one, got {len(xs)} and {len(dys)}")
    check_floating("xs[0]", xs[0])
    if dtype := autocast_dtype(xs[0]):
        xs, dys = [autocast_to(x, dtype) for x in xs], [autocast_to(dy, dtype) for dy in dys]
    first = xs[0]
    _check_pairs(xs, dys, layout)
    if gate is not None:
        check_gate(gate, layout, "xs[0]", first)
    if out is not None:
        _check_out(out, layout, first)
    result = first.new_empty(layout.weight_shape) if out is None else out
    with torch.no_grad():
        _sum_op(result, xs, dys, gate, *layout.tables(first.device), scale, out is not None)
    return result


def _as_list(tensors: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _check_pairs(xs: list[Tensor], dys: list[Tensor], layout: BlockLayout) -> None:
    check_layout(layout)
    for index, (x, dy) in enumerate(zip(xs, dys, strict=True)):
        x_name, dy_name = f"xs[{index}]", f"dys[{index}]"
        check_alike(x_name, x, "xs[0]", xs[0])
        check_alike(dy_name, dy, x_name, x)
        check_features(x_name, x, layout.in_features)
        check_shape(dy_name, dy, (*x.shape[:-1], layout.out_features), x_name, x)


def _check_out(out: Tensor, layout: BlockLayout, first: Tensor) -> None:
    (check_device if out.dtype == accumulation_dtype(first) else check_alike)("out", out, "xs[0]", first)
    layout.check_weight("out", out)
    if out.requires_grad and torch.is_grad_enabled():
        raise ValueError("out requires a gradient, so it can be added to only under torch.no_grad()")


def _block_sparse_weight_grad(
    result: Tensor,
    xs: list[Tensor],
    dys: list[Tensor],
    gate: Tensor | None,
    counts: Tensor,
    tiles: Tensor,
    scale: float,
    accumulate: bool,
) -> None:
    kernels = block_sparse_kernels(xs[0])
    kernels.sum_weight_gradients.default(result, xs, dys, gate, counts, tiles, scale, accumulate, allows_tf32(xs[0]))


_sum_op = define_op(_block_sparse_weight_grad, lambda *_: None, mutates=("result",))
