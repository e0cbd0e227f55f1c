"""Registers Python functions as `torch.ops.seqtrain` operators.

`torch.library.custom_op` would do the same, but adds tens of microseconds to every call and imports Dynamo on the
first, which the small shapes would feel.
"""

from collections.abc import Callable
from typing import Any

import torch

_LIBRARY = torch.library.Library("seqtrain", "DEF")


def define_op(
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    save: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> Any:
    """An operator with the name and signature of `kernel`, which serves the CPU and CUDA and mutates nothing."""
    name = kernel.__name__.lstrip("_")
    _LIBRARY.define(name + torch.library.infer_schema(kernel, mutates_args=()), tags=(torch.Tag.pt2_compliant_tag,))
    for key in ("CPU", "CUDA"):
        _LIBRARY.impl(name, kernel, key)
    op = getattr(torch.ops.seqtrain, name).default
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    if backward is not None:
        torch.library.register_autograd(op, backward, setup_context=save, lib=_LIBRARY)
    return op


def refuse_double_backward(name: str) -> None:
    """For a backward rule to call. Autograd would otherwise take the gradient for a constant."""
    if torch.is_grad_enabled():
        raise RuntimeError(f"{name} has no second derivative, so it cannot be used with create_graph=True")


def accumulation_dtype(tensor: torch.Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32
