"""The block-sparse linear layer's workloads, without a bias, beside the dense layer, torch's BSR and stk."""

import importlib.util
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from harness import Case, Step, relative_error
from torch import Tensor
from torch.nn import functional

from seqtrain.ops import BlockLayout, block_sparse_linear, block_sparse_weight_grad
from seqtrain.ops.block_sparse import reference

_CHECKED_TOKENS, _CHECKED_BLOCKS = 128, 32


@dataclass(frozen=True)
class Workload:
    block: int
    density: float
    tokens: int = 16384
    in_features: int = 4096
    out_features: int = 4096
    dtype: torch.dtype = torch.bfloat16
    features_first: bool = False
    uneven: bool = False  # the first rows are full, and the others hold one block each
    gate: str = ""  # or "fixed" or "trained", with half of the gates zero
    pairs: int = 0  # times block_sparse_weight_grad alone, on the tokens in this many pairs

    def __str__(self) -> str:
        notes = {
            str(self.dtype).removeprefix("torch."): self.dtype != torch.bfloat16,
            "features first": self.features_first,
            "uneven": self.uneven,
            f"{self.gate} gates, half zero": self.gate,
            f"weight gradient of {self.pairs} pairs": self.pairs,
        }
        shape = f"block {self.block}, {self.density:.0%}, {self.tokens} x {self.in_features} -> {self.out_features}"
        return ", ".join([shape, *filter(notes.get, notes)])


TUNED = [
    Workload(block, density)
    for block, density in [(128, 0.1), (128, 0.25), (128, 0.5), (64, 0.25), (32, 0.1), (32, 0.25), (16, 0.1)]
]
UNTUNED = [
    replace(Workload(block, 0.25), **changes)
    for changes in [
        *({"tokens": tokens} for tokens in (1, 16, 128, 512)),
        {"in_features": 512, "out_features": 2048},
        {"in_features": 2048, "out_features": 512},
        {"features_first": True},
        {"gate": "fixed"},
        {"uneven": True},
        {"dtype": torch.float32, "tokens": 4096},
        {"gate": "trained"},
        {"pairs": 8},
    ]
    for block in (128, 32)
]
# Time is close to linear in the density, so the break-even point lies between the rows whose speed-up passes 1.
BREAK_EVEN = [
    Workload(block, density)
    for block, densities in {
        128: (0.6, 0.8, 1),
        64: (0.4, 0.6, 0.8),
        32: (0.2, 0.4, 0.6),
        16: (0.1, 0.2, 0.4),
        8: (0.01, 0.03, 0.1),
    }.items()
    for density in densities
]
CPU = [
    Workload(32, 0.25, tokens, *features, dtype)
    for dtype in (torch.float32, torch.bfloat16)
    for features in [(4096, 4096), (512, 2048)]
    for tokens in (1, 4, 16, 128, 2048)
]


def _layout(load: Workload) -> BlockLayout:
    layout = BlockLayout.random(load.in_features, load.out_features, load.block, load.density)
    if not load.uneven:
        return layout
    mask = BlockLayout.banded(load.in_features, load.out_features, load.block, 1).mask
    mask[: (layout.blocks - len(mask)) // (mask.shape[1] - 1)] = True
    return BlockLayout(mask, load.block)


def _stk_linear(layout: BlockLayout, weight: Tensor) -> tuple[Callable[[Tensor], Tensor], Tensor]:
    """stk's product and the leaf that holds its blocks, which it takes as (in, out)."""
    import stk

    mask = layout.mask.T.to(weight.device)
    blocks = BlockLayout(mask, layout.block_size).from_dense(layout.to_dense(weight.detach()).T).requires_grad_()
    rows, columns = (indices.to(torch.int16).contiguous() for indices in mask.nonzero().T)
    offsets = functional.pad(mask.sum(1).cumsum(0), (1, 0)).int()
    matrix = stk.Matrix((layout.in_features, layout.out_features), blocks, rows, columns, offsets)
    return lambda x: stk.ops.dds(x, matrix), blocks


class _Problem:
    def __init__(self, load: Workload, device: torch.device, backward: bool) -> None:
        self.load, self.backward, self.layout = load, backward, _layout(load)
        self.x, self.dy = (
            torch.randn(width, load.tokens, device=device, dtype=load.dtype).T
            if load.features_first
            else torch.randn(load.tokens, width, device=device, dtype=load.dtype)
            for width in (load.in_features, load.out_features)
        )
        self.weight = torch.randn(self.layout.weight_shape, device=device, dtype=load.dtype)
        self.gate = (torch.randperm(self.layout.blocks, device=device) % 2).float() if load.gate else None

    def step(self, linear: Callable[[Tensor], Tensor], *parameters: Tensor) -> Step:
        leaves = [leaf.requires_grad_(self.backward) for leaf in (self.x.detach(), *parameters)]

        def run() -> list[Tensor]:
            y = linear(leaves[0])
            return [y, *torch.autograd.grad(y, leaves, self.dy)] if self.backward else [y]

        return run

    def ours(self) -> Step:
        if self.load.pairs:
            xs, dys = self.x.chunk(self.load.pairs), self.dy.chunk(self.load.pairs)
            return lambda: [block_sparse_weight_grad(xs, dys, self.layout)]
        weight, gate = self.weight.detach(), None if self.gate is None else self.gate.detach()
        parameters = [weight, gate] if self.load.gate == "trained" else [weight]
        return self.step(lambda x: block_sparse_linear(x, weight, self.layout, gate=gate), *parameters)

    def peers(self, sparse: bool) -> dict[str, Step]:
        if self.load.pairs:
            return {"dense": lambda: [self.dy.T @ self.x]}
        matrix = self.layout.to_dense(self.weight)
        peers = {"dense": self.step(lambda x: functional.linear(x, matrix), matrix)}
        if sparse and not self.backward:  # BSR has no weight gradient
            bsr = matrix.to_sparse_bsr(self.load.block)
            peers["torch BSR"] = self.step(lambda x: functional.linear(x, bsr))
        if sparse and self.load.block == 128 and self.x.is_cuda and importlib.util.find_spec("stk"):
            peers["stk"] = self.step(*_stk_linear(self.layout, self.weight))
        return peers

    def error(self) -> float:
        """Runs the whole problem, and checks a sample of the tokens and of the blocks in float64."""
        results = list(self.ours()())
        tokens = torch.randperm(self.load.tokens)[:_CHECKED_TOKENS]
        blocks = torch.randperm(self.layout.blocks)[:_CHECKED_BLOCKS]
        actual, expected = [], []
        if not self.load.pairs:
            matrix = self.layout.to_dense(reference.gated(self.weight.double(), self.gate))
            for source, factor in [(self.x, matrix.T), (self.dy, matrix)][: 1 + self.backward]:
                actual.append(results.pop(0)[tokens])
                expected.append(source[tokens].double() @ factor)
        if self.backward:
            rows, columns = self.layout.mask.nonzero()[blocks].T
            x, dy = (tensor.unflatten(1, (-1, self.load.block)) for tensor in (self.x, self.dy))
            ungated = torch.einsum("tbo,tbi->boi", dy[:, rows].double(), x[:, columns].double())
            d_weight = reference.gated(ungated, None if self.gate is None else self.gate[blocks])
            actual += [result[blocks] for result in results]
            expected += [d_weight, (ungated * self.weight[blocks]).sum((1, 2))][: len(results)]
        return relative_error(actual, expected)

    def case(self, sparse_peers: bool) -> Case:
        products = 3 if self.backward and not self.load.pairs else 1
        live = 0.5 if self.load.gate else 1
        operations = 2 * products * live * self.load.tokens * self.weight.numel()
        return Case(
            f"{self.load} ({operations / 1e9:,.4g} GFLOP)",
            self.ours(),
            self.error,
            1e-4 if self.load.dtype == torch.float32 else 1e-2,
            self.peers(sparse_peers),
            operations=operations,
            traffic=products * (self.x.nbytes + self.dy.nbytes + live * self.weight.nbytes),
        )


def cases(loads: Sequence[Workload], device: torch.device, backward: bool, sparse_peers: bool) -> Iterator[Case]:
    """A row's GFLOP, which count the blocks in use, over its milliseconds give TFLOP/s."""
    for load in loads:
        if backward or not (load.pairs or load.gate == "trained"):
            yield _Problem(load, device, backward).case(sparse_peers)


def tables() -> dict[str, Callable[[torch.device, object], Iterator[Case]]]:
    groups = {"": TUNED, "_peers": TUNED, "_untuned": UNTUNED, "_break_even": BREAK_EVEN, "_cpu": CPU}

    def table(group: str, backward: bool) -> Callable[[torch.device, object], Iterator[Case]]:
        return lambda device, _: cases(groups[group], device, backward, sparse_peers=group == "_peers")

    return {
        f"block_sparse{group}{suffix}": table(group, backward=not suffix)
        for group in groups
        for suffix in ("", "_forward")
    }
