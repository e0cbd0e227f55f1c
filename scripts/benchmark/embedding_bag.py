"""The embedding bag's workloads beside torch's: unless a row says otherwise, a weighted sum with both gradients."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from harness import Case, Step, relative_error
from torch import Tensor
from torch.nn import functional

from seqtrain.ops import embedding_bag


@dataclass(frozen=True)
class Workload:
    rows: int
    dim: int
    bags: int
    size: int
    dtype: torch.dtype = torch.float32
    indices: str = "uniform"  # or "Zipf" or "equal"
    mode: str = "sum"  # the others take no weights, as torch's do not
    huge_bag: bool = False  # one bag takes half of every other's lookups
    frozen: bool = False
    sparse: bool = False

    def __str__(self) -> str:
        notes = {
            f"{self.indices} indices": self.indices != "uniform",
            self.mode: self.mode != "sum",
            "one huge bag": self.huge_bag,
            "frozen table": self.frozen,
            "sparse gradient": self.sparse,
        }
        shape = f"2^{self.rows.bit_length() - 1} x {self.dim}, {self.bags} x {self.size}"
        return ", ".join([shape, str(self.dtype).removeprefix("torch."), *filter(notes.get, notes)])


TUNED = [
    Workload(2**20, 64, 16384, 32),
    Workload(2**20, 128, 16384, 64),
    Workload(2**18, 1024, 16384, 32, torch.bfloat16),
    Workload(2**17, 512, 65536, 6),
]
UNTUNED = [
    *(replace(TUNED[0], dim=dim) for dim in (1, 50)),
    *(Workload(2**18, 300, 16384, 32, dtype) for dtype in (torch.float32, torch.bfloat16)),
    replace(TUNED[0], huge_bag=True),
    replace(TUNED[0], indices="equal"),
    Workload(2**14, 64, 128, 8),
    *(replace(TUNED[0], mode=mode) for mode in ("mean", "max")),
    replace(TUNED[0], frozen=True),
    replace(TUNED[0], sparse=True),
]


def _indices(load: Workload, device: torch.device) -> Tensor:
    count = load.bags * load.size
    if load.indices == "Zipf":  # the k-th most common row, which may lie anywhere, has a frequency of 1 / k
        ranks = torch.multinomial(1 / torch.arange(1, load.rows + 1, device=device), count, replacement=True)
        return torch.randperm(load.rows, device=device)[ranks]
    return torch.randint(load.rows if load.indices == "uniform" else 1, (count,), device=device)


def case_of(load: Workload, device: torch.device) -> Case:
    indices, offsets = _indices(load, device), torch.arange(load.bags, device=device) * load.size
    if load.huge_bag:
        offsets //= 2
        offsets[load.bags // 2 :] += len(indices) // 2
    table, weights, upstream = (
        torch.randn(shape, device=device, dtype=load.dtype)
        for shape in [(load.rows, load.dim), indices.shape, (load.bags, load.dim)]
    )

    def step(op: Callable[..., Tensor], dtype: torch.dtype, sparse: bool = load.sparse) -> Step:
        own_table, gradient = table.to(dtype).detach().requires_grad_(not load.frozen), upstream.to(dtype)
        own_weights = weights.to(dtype).detach().requires_grad_() if load.mode == "sum" else None
        leaves = [x for x in (own_table, own_weights) if x is not None and x.requires_grad]

        def run() -> list[Tensor]:
            result = op(indices, own_table, offsets, mode=load.mode, sparse=sparse, per_sample_weights=own_weights)
            return [result, *torch.autograd.grad(result, leaves, gradient)]

        return run

    def error() -> float:
        actual = [x.to_dense() for x in step(embedding_bag, load.dtype)()]
        return relative_error(actual, step(functional.embedding_bag, torch.float64, sparse=False)())

    # On a GPU, torch has no bfloat16 gradient for the weights.
    peer_dtype = torch.float16 if load.dtype == torch.bfloat16 and device.type == "cuda" else load.dtype
    used = len(indices.unique())
    rows_read = used * (2 if load.mode == "sum" else 1)
    rows_written = 0 if load.frozen else used if load.sparse else load.rows
    return Case(
        str(load),
        step(embedding_bag, load.dtype),
        error,
        1e-4 if load.dtype == torch.float32 else 1e-2,
        {"torch": step(functional.embedding_bag, peer_dtype)},
        traffic=(rows_read + rows_written) * table[0].nbytes + 2 * (upstream.nbytes + indices.nbytes),
    )


def tuned_cases(device: torch.device, indices: str) -> Iterator[Case]:
    return (case_of(replace(load, indices=indices), device) for load in TUNED)


def untuned_cases(device: torch.device) -> Iterator[Case]:
    return (case_of(load, device) for load in UNTUNED)
