"""Registers Python functions as `torch.ops.seqtrain` operators, and calls them the short way when nothing watches.

A Python operator's trip through the dispatcher takes longer than a small problem's kernels. So only tracers, modes
and tensor subclasses get the operator; plain eager calls go straight to the binding, which attaches its own
backward rule (include/autograd.h).
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

_LIBRARY = torch.library.Library("seqtrain", "DEF")


def define_op(
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    save: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
    mutates: tuple[str, ...] = (),
) -> Callable[..., Any]:
    """Defines an operator with the name and signature of `kernel`, and returns the function to call it by.

    `kernel` serves the CPU and CUDA, takes a tensor first and changes only the arguments that `mutates` names. The
    other arguments are those of `torch.library.register_fake` and `register_autograd`.
    """
    name = kernel.__name__.lstrip("_")
    _LIBRARY.define(
        name + torch.library.infer_schema(kernel, mutates_args=mutates), tags=(torch.Tag.pt2_compliant_tag,)
    )
    for key in ("CPU", "CUDA"):
        _LIBRARY.impl(name, kernel, key)
    op = getattr(torch.ops.seqtrain, name).default
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    if backward:
        torch.library.register_autograd(op, _first_order_only(name, backward), setup_context=save, lib=_LIBRARY)

    def call(first: torch.Tensor, *others: Any) -> Any:
        return (op if _is_watched(first) else kernel)(first, *others)

    return call


def _is_watched(tensor: torch.Tensor) -> bool:
    return (
        torch.compiler.is_compiling()
        or type(tensor) not in (torch.Tensor, torch.nn.Parameter)
        or tensor.is_meta
        or is_in_torch_dispatch_mode()
        or torch._C._are_functorch_transforms_active()
    )


def _first_order_only(name: str, backward: Callable[..., Any]) -> Callable[..., Any]:
    """Autograd would otherwise take the gradient for a constant."""

    def guarded(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(f"{name} has no second derivative, so it cannot be used with create_graph=True")
        return backward(ctx, *gradients)

    return guarded


def shaped_like(tensor: torch.Tensor, *_: Any) -> torch.Tensor:
    """The fake of an operator that returns a contiguous tensor like its first argument."""
    return tensor.new_empty(tensor.shape)
