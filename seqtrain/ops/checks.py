"""Checks of tensor arguments that the ops share. Each error names the argument."""

import torch
from torch import Tensor

from seqtrain.ops.extensions import DTYPES


def check_tensor(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor)}")


def check_floating(name: str, tensor: Tensor) -> None:
    check_tensor(name, tensor)
    if tensor.dtype not in DTYPES:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, got {tensor.dtype}")
    if not (tensor.is_cuda or tensor.is_cpu or tensor.is_meta):
        raise ValueError(f"{name} must be on the CPU or a CUDA device, got {tensor.device}")


def check_alike(name: str, tensor: Tensor, source_name: str, source: Tensor) -> None:
    """The same device and element type."""
    check_device(name, tensor, source_name, source)
    if tensor.dtype != source.dtype:
        raise TypeError(f"{name} is {tensor.dtype}, but {source_name} is {source.dtype}")


def check_mask(mask: Tensor) -> None:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        raise TypeError(f"mask must be a bool tensor, got {getattr(mask, 'dtype', type(mask))}")


def check_indices(name: str, tensor: Tensor, shape: tuple[int, ...] | None, source_name: str, source: Tensor) -> None:
    """A shape of None allows any."""
    if not isinstance(tensor, Tensor) or tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be an int32 or int64 tensor, got {getattr(tensor, 'dtype', type(tensor))}")
    check_device(name, tensor, source_name, source)
    if shape is not None:
        check_shape(name, tensor, shape, source_name, source)


def check_shape(name: str, tensor: Tensor, shape: tuple[int, ...], source_name: str, source: Tensor) -> None:
    if tensor.shape != shape:
        raise ValueError(
            f"{name} must have shape {tuple(shape)} to match {source_name} of shape {tuple(source.shape)}, "
            f"got {tuple(tensor.shape)}"
        )


def check_device(name: str, tensor: Tensor, source_name: str, source: Tensor) -> None:
    check_tensor(name, tensor)
    if tensor.device != source.device:
        raise ValueError(f"{name} is on {tensor.device}, but {source_name} is on {source.device}")
