"""Block-sparse attention's workloads, beside dense causal attention, FlexAttention and attention under a mask."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from harness import Case, Step, relative_error
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from seqtrain.ops import AttentionPattern, block_sparse_attention
from seqtrain.ops.attention import reference

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

_CHECKED_AT_ONCE = 512  # queries
_CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


@dataclass(frozen=True)
class Workload:
    kind: str  # of pattern; "blocks" is a random tenth of them and the diagonal, causal
    sizes: tuple[int, ...]
    length: int = 12288
    batch: int = 4
    heads: int = 8
    sharers: int = 1  # the query heads of a key head
    depth: int = 64
    dtype: torch.dtype = torch.bfloat16
    padded: bool = False  # lengths are spread evenly from the whole to a half
    one_query: bool = False
    backward: bool = True

    def __str__(self) -> str:
        notes = {
            str(self.dtype).removeprefix("torch."): self.dtype != torch.bfloat16,
            f"{self.heads // self.sharers} key heads": self.sharers > 1,
            f"lengths {self.length}-{self.length // 2}": self.padded,
            "one query": self.one_query,
            "forward only": not self.backward,
        }
        pattern = f"{self.kind}({', '.join(map(str, self.sizes))})"
        shape = f"{self.batch} x {self.heads} x {self.length} x {self.depth}"
        return ", ".join([pattern, shape, *filter(notes.get, notes)])

    def pattern(self) -> AttentionPattern:
        if self.kind != "blocks":
            return getattr(AttentionPattern, self.kind)(*self.sizes)
        count = -(-self.length // self.sizes[0])
        mask = (torch.rand(count, count) < 0.1) | torch.eye(count, dtype=torch.bool)
        return AttentionPattern.from_blocks(mask, *self.sizes, causal=True)


TUNED = [
    Workload("fixed", (128, 32)),
    Workload("fixed", (128, 8)),
    Workload("strided", (128,)),
    Workload("window", (512,)),
    Workload("blocks", (64,)),
]
_FIXED, _, _STRIDED, _WINDOW, _BLOCKS = TUNED
UNTUNED = [
    *(
        replace(load, **changes)
        for changes in [{"length": 1000}, {"length": 65536, "batch": 1}, {"depth": 128}]
        for load in (_FIXED, _STRIDED, _WINDOW)
    ),
    replace(_FIXED, depth=32),
    replace(_FIXED, sharers=4),
    replace(_FIXED, padded=True),
    *(replace(_BLOCKS, sizes=(size,)) for size in (16, 32, 128)),
    replace(_WINDOW, sizes=(12288,)),
    replace(_FIXED, dtype=torch.float32, length=4096),
    replace(_FIXED, length=128, batch=1),
    *(replace(load, one_query=True, backward=False) for load in (_FIXED, _STRIDED)),
    *(replace(load, backward=False) for load in (_FIXED, _STRIDED)),
]
CPU = [
    replace(load, **{"length": 4096, "batch": 1, "dtype": torch.float32} | changes)
    for load, changes in [
        *((load, {}) for load in TUNED),
        (_BLOCKS, {"sizes": (16,)}),
        (_WINDOW, {"sizes": (4096,)}),
        (_FIXED, {"heads": 1}),
        (_FIXED, {"depth": 128}),
        (_FIXED, {"sizes": (32, 8), "length": 256, "batch": 16, "heads": 4, "depth": 32}),
        (_FIXED, {"dtype": torch.bfloat16}),
        (_FIXED, {"backward": False}),
        (_FIXED, {"one_query": True, "backward": False}),
        (_WINDOW, {"sizes": (4096,), "one_query": True, "backward": False}),
    ]
]


@functools.cache
def _autotuned(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(function, mode="max-autotune-no-cudagraphs", dynamic=False)


def _flex(pattern: AttentionPattern, length: int, device: torch.device) -> Attend:
    size, summary = pattern.size, torch.tensor(pattern.summary, device=device)  # a tensor, so that it compiles once
    rule = {
        "fixed": lambda _, __, i, j: (j <= i) & ((i // size == j // size) | (j % size >= size - summary)),
        "strided": lambda _, __, i, j: (j <= i) & ((i - j < size) | ((i - j) % size == 0)),
        "window": lambda _, __, i, j: (j <= i) & (i - j < size),
        "blocks": lambda _, __, i, j: j <= i,
    }[pattern.kind]
    if pattern.kind == "blocks":  # the lists of blocks say all but causality
        blocks = pattern.blocks[0].tril().to(device)
        mask = create_block_mask(
            lambda _, __, i, j: (j <= i) & blocks[i // size, j // size], None, None, length, length, device, size
        )
        mask.mask_mod = rule
    else:
        mask = create_block_mask(rule, None, None, length, length, device)
    return functools.partial(_autotuned(flex_attention), block_mask=mask)


def _flex_with_summaries(q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, size: int, summary: int) -> Tensor:
    k, v = (torch.cat([x, x.unflatten(2, (-1, size))[:, :, :, -summary:].flatten(2, 3)], 2) for x in (k, v))
    return flex_attention(q, k, v, block_mask=mask)


def _gathered_flex(pattern: AttentionPattern, length: int, device: torch.device) -> Attend:
    """The fixed pattern, with a copy of the summary keys after the others, which fills FlexAttention's tiles."""
    size, summary = pattern.size, pattern.summary

    def rule(_: Tensor, __: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return ((j <= i) & (i // size == j // size)) | ((j >= length) & (j - length < i // size * summary))

    mask = create_block_mask(rule, None, None, length, length + length // size * summary, device)
    return functools.partial(_autotuned(_flex_with_summaries), mask=mask, size=size, summary=summary)


class _Problem:
    def __init__(self, load: Workload, device: torch.device) -> None:
        self.load, self.device, self.pattern = load, device, load.pattern()
        self.queries = 1 if load.one_query else load.length
        self.q, self.upstream, self.k, self.v = (
            torch.randn(load.batch, heads, length, load.depth, device=device, dtype=load.dtype)
            for heads, length in [(load.heads, self.queries)] * 2 + [(load.heads // load.sharers, load.length)] * 2
        )
        lengths = torch.linspace(load.length, load.length // 2, load.batch, device=device).long()
        self.lengths = lengths if load.padded else None
        self.ours = self.step(lambda q, k, v: block_sparse_attention(q, k, v, self.pattern, lengths=self.lengths))

    def step(self, attend: Attend) -> Step:
        leaves = [x.detach().requires_grad_(self.load.backward) for x in (self.q, self.k, self.v)]

        def run() -> list[Tensor]:
            output = attend(*leaves)
            return [output, *torch.autograd.grad(output, leaves, self.upstream)] if self.load.backward else [output]

        return run

    def stretches(self) -> Iterator[tuple[slice, int]]:
        """Some queries at a time, and how many keys there are up to the last of them."""
        for start in range(0, self.queries, _CHECKED_AT_ONCE):
            end = min(start + _CHECKED_AT_ONCE, self.queries)
            yield slice(start, end), end + self.load.length - self.queries

    def error(self, step: Step) -> float:
        """Runs the whole problem, and checks the last item's last key head, with its queries, in float64."""

        def sample(x: Tensor) -> Tensor:
            return x[-1:, -(x.shape[1] // self.k.shape[1]) :].double()

        q, k, v = leaves = [sample(x).requires_grad_() for x in (self.q, self.k, self.v)]
        lengths, outputs = None if self.lengths is None else self.lengths[-1:], []
        for rows, keys in self.stretches():
            output = reference.block_sparse_attention(
                q[:, :, rows], k[:, :, :keys], v[:, :, :keys], self.pattern, lengths=lengths
            )
            output.backward(sample(self.upstream[:, :, rows]))
            outputs.append(output.detach())
        actual = [sample(x) for x in step()]
        return relative_error(actual, [torch.cat(outputs, 2), *(x.grad for x in leaves)][: len(actual)])

    def viewers(self) -> Tensor:
        """(B, keys): how many of a head's queries see each key."""
        counts = torch.zeros(self.load.batch, self.load.length, device=self.device, dtype=torch.int64)
        for rows, keys in self.stretches():
            counts[:, :keys] += reference.visible(self.pattern, rows.stop - rows.start, keys, self.device).sum(-2)
        if self.lengths is not None:
            counts *= torch.arange(self.load.length, device=self.device) < self.lengths[:, None]
        return counts

    def peer(self, name: str) -> Attend | None:
        dense = functools.partial(scaled_dot_product_attention, enable_gqa=self.load.sharers > 1)
        if name == "dense causal":
            return functools.partial(dense, is_causal=self.queries > 1)
        if name == "dense, masked":
            mask = reference.visible(self.pattern, self.queries, self.load.length, self.device)
            return functools.partial(dense, attn_mask=mask.view(mask.shape[-2:]))
        if name == "FlexAttention":
            return _flex(self.pattern, self.load.length, self.device)
        return _gathered_flex(self.pattern, self.load.length, self.device) if self.load.kind == "fixed" else None

    def case(self, peer_names: Sequence[str]) -> Case:
        load, viewers = self.load, self.viewers()
        operations = 2 * (7 if load.backward else 2) * int(viewers.sum()) * load.heads * load.depth
        keys_read = self.k.nbytes * float(viewers.count_nonzero() / viewers.numel())
        return Case(
            f"{load} ({operations / 1e9:,.4g} GFLOP)",
            self.ours,
            lambda: self.error(self.ours),
            1e-4 if load.dtype == torch.float32 else 1e-2,
            {name: self.step(attend) for name in peer_names if (attend := self.peer(name))},
            operations=operations,
            traffic=(6 if load.backward else 2) * (self.q.nbytes + keys_read),
        )


def cases(loads: Sequence[Workload], device: torch.device, peer_names: Sequence[str]) -> Iterator[Case]:
    """A row's GFLOP count the pairs attended, in two products forward and five backward."""
    for load in loads:
        # cuDNN is the fastest dense kernel for all but small problems. The choice holds while the row is timed.
        is_large = device.type == "cuda" and load.length >= 1000 and not load.one_query
        with sdpa_kernel(_CUDNN_FIRST, set_priority=True) if is_large else contextlib.nullcontext():
            yield _Problem(load, device).case(peer_names)


def tables() -> dict[str, Callable[[torch.device, object], Iterator[Case]]]:
    return {
        "attention": lambda device, _: cases(TUNED, device, ["dense causal"]),
        "attention_flex": lambda device, _: cases(TUNED, device, ["FlexAttention", "FlexAttention, gathered"]),
        "attention_untuned": lambda device, _: cases(UNTUNED, device, ["dense causal"]),
        "attention_cpu": lambda device, _: cases(CPU, device, ["dense causal", "dense, masked"]),
    }
