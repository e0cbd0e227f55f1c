"""Every op's builds: one for each device type and element type."""

from pathlib import Path
from typing import Any

import torch

from seqtrain.ops import jit

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Kernels:
    """The builds of `ops/<op>/csrc`: `binding.cpp` with `cpu/kernels.cpp`, or with the named files of `cuda/`."""

    def __init__(self, op: str, cuda_sources: tuple[str, ...]) -> None:
        csrc = Path(__file__).parent / op / "csrc"
        sources = {"cpu": [csrc / "cpu/kernels.cpp"], "cuda": [csrc / "cuda" / name for name in cuda_sources]}
        self.extensions = {
            (device_type, dtype): jit.Extension(
                f"{op}_{device_type}_{name}",
                (jit.INCLUDE_FOLDER / "autograd.cpp", csrc / "binding.cpp", *sources[device_type]),
                (f"SEQTRAIN_DTYPE={name}", f"SEQTRAIN_DTYPE_BITS={8 * dtype.itemsize}"),
            )
            for device_type in sources
            for dtype, name in ((dtype, str(dtype).removeprefix("torch.")) for dtype in DTYPES)
        }

    def __call__(self, tensor: torch.Tensor) -> Any:
        """The binding's functions, as built for this tensor's device and element type."""
        return jit.load(self.extensions["cuda" if tensor.is_cuda else "cpu", tensor.dtype], tensor.device)


rnnt_kernels = Kernels("rnnt", ("joint.cu", "lattice.cu", "logits.cu"))
monotonic_kernels = Kernels("monotonic", ("alignment.cu", "chunkwise.cu", "lookback.cu"))
embedding_bag_kernels = Kernels("embedding_bag", ("reduce.cu", "sort.cu", "terms.cu"))
block_sparse_kernels = Kernels("block_sparse", ("gradient_hopper.cu", "plain.cu", "product_hopper.cu"))
attention_kernels = Kernels("attention", ("backward.cu", "forward.cu"))


def all_extensions(device_type: str) -> list[jit.Extension]:
    every_op = (rnnt_kernels, monotonic_kernels, embedding_bag_kernels, block_sparse_kernels, attention_kernels)
    return [kernels.extensions[device_type, dtype] for kernels in every_op for dtype in DTYPES]
