"""Which element types the ops compute in."""

import torch
from torch import Tensor


def accumulation_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The type that autocast gives matrix products on this tensor's device, or None if it is off."""
    device_type = "cuda" if tensor.is_cuda else "cpu"
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def autocast_to(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Leaves float64 and integers alone, as autocast does."""
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor


def allows_tf32(tensor: Tensor) -> bool:
    """Call this inside an operator: torch 2.11's compiler cannot trace it."""
    return tensor.dtype == torch.float32 and tensor.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
