"""`torch.compile` for a step that many layers share."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


@functools.cache
def compiled(step: Callable[..., Any]) -> Any:
    """Once for each shape, apart from the dimensions that `varying` has marked."""
    return torch.compile(step, fullgraph=True, dynamic=False)


def varying(tensor: Tensor, *dims: int) -> Tensor:
    for dim in dims:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)
    return tensor
