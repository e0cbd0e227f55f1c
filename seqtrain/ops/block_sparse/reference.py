"""The definition of the block-sparse linear op, in plain PyTorch.

The kernels differ in one respect: they skip a block that is absent or has a gate of zero, where this multiplies by
zero and so spreads a NaN.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from seqtrain.ops.block_sparse.layout import BlockLayout


def block_sparse_linear(
    x: Tensor, weight: Tensor, layout: BlockLayout, bias: Tensor | None = None, *, gate: Tensor | None = None
) -> Tensor:
    return functional.linear(x, layout.to_dense(gated(weight, gate)), bias)


def block_sparse_weight_grad(
    xs: Sequence[Tensor], dys: Sequence[Tensor], layout: BlockLayout, *, gate: Tensor | None = None, scale: float = 1.0
) -> Tensor:
    x = torch.cat([x.reshape(-1, layout.in_features) for x in xs])
    dy = torch.cat([dy.reshape(-1, layout.out_features) for dy in dys])
    return scale * gated(layout.from_dense(dy.T @ x), gate)


def gated(weight: Tensor, gate: Tensor | None) -> Tensor:
    return weight if gate is None else gate[:, None, None] * weight
