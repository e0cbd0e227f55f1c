"""torch's depthwise convolution, hidden from `torch.compile`, which would compile its gradient anew for each length."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seqtrain.ops.registry import define_op


def opaque_depthwise(layer: nn.Conv1d, x: Tensor) -> Tensor:
    """As `layer(x)`, in the type of `x`."""
    output = _convolve(x, layer.weight.to(x.dtype), layer.padding[0])
    return output if layer.bias is None else output + layer.bias.to(x.dtype)[:, None]


def _depthwise(x: Tensor, weight: Tensor, padding: int) -> Tensor:
    return F.conv1d(x, weight, padding=padding, groups=len(weight)).contiguous()


def _depthwise_backward(upstream: Tensor, x: Tensor, weight: Tensor, padding: int) -> tuple[Tensor, Tensor]:
    of_x, of_weight, _ = torch.ops.aten.convolution_backward(
        upstream, x, weight, None, [1], [padding], [1], False, [0], len(weight), [True, True, False]
    )
    return of_x.contiguous(), of_weight.contiguous()


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, int], output: Tensor) -> None:
    *tensors, ctx.padding = inputs
    ctx.save_for_backward(*tensors)


_gradients = define_op(
    _depthwise_backward, lambda _, x, weight, __: (x.new_empty(x.shape), weight.new_empty(weight.shape))
)
_convolve = define_op(
    _depthwise,
    lambda x, weight, padding: x.new_empty(*x.shape[:2], x.shape[2] + 2 * padding - weight.shape[2] + 1),
    save=_save,
    backward=lambda ctx, upstream: (*_gradients(upstream, *ctx.saved_tensors, ctx.padding), None),
)
