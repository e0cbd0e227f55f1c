"""The transducer's builds: one for each device type and element type."""

from pathlib import Path
from typing import Any

import torch

from seqtrain.ops import jit

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

_CSRC = Path(__file__).parent / "csrc"
_SOURCES = {
    "cpu": ("binding.cpp", "cpu/kernels.cpp"),
    "cuda": ("binding.cpp", "cuda/joint.cu", "cuda/lattice.cu", "cuda/logits.cu"),
}


def _extension(device_type: str, dtype: torch.dtype) -> jit.Extension:
    name = str(dtype).removeprefix("torch.")
    return jit.Extension(
        f"rnnt_{device_type}_{name}",
        tuple(_CSRC / source for source in _SOURCES[device_type]),
        (f"SEQTRAIN_DTYPE={name}", f"SEQTRAIN_DTYPE_BITS={8 * dtype.itemsize}"),
    )


_EXTENSIONS = {(device_type, dtype): _extension(device_type, dtype) for device_type in _SOURCES for dtype in DTYPES}


def all_extensions(device_type: str) -> list[jit.Extension]:
    return [_EXTENSIONS[device_type, dtype] for dtype in DTYPES]


def kernels_for(tensor: torch.Tensor) -> Any:
    """The functions of csrc/binding.cpp, as built for this tensor's device and element type."""
    return jit.load(_EXTENSIONS["cuda" if tensor.is_cuda else "cpu", tensor.dtype], tensor.device)
