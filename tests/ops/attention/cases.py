"""Random attention problems, and their comparison with the reference."""

from dataclasses import dataclass, field

import pytest
import torch

from seqtrain.ops import AttentionPattern, block_sparse_attention
from seqtrain.ops.attention import reference
from tests.ops.block_sparse.cases import widened
from tests.ops.comparison import BOUNDS, DTYPES, is_padding, relative_error, result_and_gradients

fixed, strided, window = AttentionPattern.fixed, AttentionPattern.strided, AttentionPattern.window

EVERY_DTYPE = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))
# One type for each family of GPU kernels.
TWO_DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])


def random_blocks(size, queries, keys, *, heads=(), causal=False, density=0.5):
    return AttentionPattern.from_blocks(
        torch.rand(*heads, -(-queries // size), -(-keys // size)) < density, size, causal
    )


def one_of_each_kind(queries, keys):
    return [fixed(48, 10), strided(24), window(70), random_blocks(32, queries, keys, causal=True, density=0.7)]


@dataclass
class Problem:
    pattern: AttentionPattern
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    upstream: torch.Tensor
    options: dict = field(default_factory=dict)

    def __str__(self):
        return f"{self.pattern}, q {tuple(self.q.shape)}, k {tuple(self.k.shape)}, {self.q.dtype}, {self.options}"

    @property
    def leaves(self):
        return [self.q, self.k, self.v]

    def bind(self, op=block_sparse_attention):
        """`op` as a function of the leaves."""
        return lambda q, k, v: op(q, k, v, self.pattern, **self.options)

    def run(self, op=block_sparse_attention):
        return result_and_gradients(self.bind(op), self.leaves, self.upstream)

    def seen(self):
        """Bool (B, heads, queries, keys)."""
        keys = self.k.shape[2]
        seen = reference.visible(self.pattern, self.q.shape[2], keys, self.q.device)
        if self.options.get("lengths") is not None:
            seen = seen & ~is_padding(self.options["lengths"], keys)[:, None, None]
        return seen.expand(*self.q.shape[:3], keys)

    def check(self, bound=None):
        """Compares the output and the gradients, and requires exact zeros of the rows that are in no pair."""
        bound, actual = bound or BOUNDS[self.q.dtype], self.run()
        expected = result_and_gradients(
            self.bind(reference.block_sparse_attention), map(widened, self.leaves), self.upstream
        )
        seen = self.seen()
        idle_queries, idle_keys = ~seen.any(3), ~seen.any(2).unflatten(1, (self.k.shape[1], -1)).any(2)
        idle_rows = {"output": idle_queries, "dq": idle_queries, "dk": idle_keys, "dv": idle_keys}
        for (name, idle), ours, theirs in zip(idle_rows.items(), actual, expected, strict=True):
            label = f"{name} of {self}"
            assert (ours.dtype, ours.shape) == (self.q.dtype, theirs.shape), label
            assert not ours[idle].any(), label
            if theirs.any():
                error = relative_error(ours, theirs)
                assert error < bound, f"{error:.1e} in {label}"
            else:  # with one key a query, terms of the size of dv cancel in dq and dk
                assert ours.double().norm() <= bound * expected[3].norm(), label
        return actual


def problem(device, pattern, queries, keys=None, dtype=torch.float32, *, batch=2, heads=(2, 2), depth=32, **options):
    """`heads` counts those of the queries and of the keys. Keys and values past `lengths` are NaN."""
    keys = queries if keys is None else keys
    q, upstream = (torch.randn(batch, heads[0], queries, depth, device=device, dtype=dtype) for _ in range(2))
    k, v = (torch.randn(batch, heads[1], keys, depth, device=device, dtype=dtype) for _ in range(2))
    if options.get("lengths") is not None:
        options["lengths"] = torch.as_tensor(options["lengths"], device=device)
        padding = is_padding(options["lengths"], keys)[:, None, :, None]
        k, v = k.masked_fill(padding, torch.nan), v.masked_fill(padding, torch.nan)
    return Problem(pattern, q, k, v, upstream, options)
