"""Every op, module and decoder at a tiny and a large odd size, beside what a user would call in its place."""

import functools
import sys
import traceback
from collections.abc import Callable, Container, Iterator
from dataclasses import replace

import attention
import block_sparse
import decoders
import embedding_bag
import greedy
import monotonic
import sparse_step
import torch
import torchaudio
import transducer
from harness import Case, Race, Step, measure
from torch import Tensor, nn

from seqtrain import ops
from seqtrain.ops.attention import reference as attention_reference
from seqtrain.ops.rnnt import reference as rnnt_reference

_ALLOWED_RATIO, _ALLOWED_MILLISECONDS = 1.1, 0.02


def _training(call: Callable[..., Tensor], *inputs: Tensor) -> Step:
    """With the gradients of a module's parameters, and of the inputs that ask for one."""
    leaves = [x for x in (*inputs, *(call.parameters() if isinstance(call, nn.Module) else ())) if x.requires_grad]
    upstream = torch.randn_like(call(*inputs))
    return lambda: torch.autograd.grad(call(*inputs), leaves, upstream)


class _Races:
    """Each method makes one row. Ops that have 16-bit kernels get bfloat16 on a GPU."""

    def __init__(self, device: torch.device, large: bool) -> None:
        self.device, self.dtype = device, torch.bfloat16 if device.type == "cuda" else torch.float32
        if large:
            self.lattice = transducer.Workload(7, (173, 119), (41, 29), 331, 200, dtype=self.dtype)
            self.grid = 77, 53, 771
            self.linear = block_sparse.Workload(32, 0.25, 3001, 47 * 32, 93 * 32, self.dtype)
            self.heads = attention.Workload("fixed", (96, 24), 3001, 3, 5, dtype=self.dtype)
            self.bags = embedding_bag.Workload(2**17, 77, 9001, 23)
        else:
            self.lattice = transducer.Workload(1, (7, 7), (3, 3), 11, 24, dtype=self.dtype)
            self.grid = 1, 3, 7
            self.linear = block_sparse.Workload(32, 0.25, 3, 3 * 32, 5 * 32, self.dtype)
            self.heads = attention.Workload("fixed", (96, 24), 19, 1, 1, dtype=self.dtype)
            self.bags = embedding_bag.Workload(2**6, 5, 3, 3)
        self.large = large

    def rows(self) -> dict[str, Callable[[], Case | Race]]:
        device, partial = self.device, functools.partial
        frames, beam, sentences, prompt = [
            [(1, 7), (1, 5, 2), (1, 2), (3, 5)],
            [(13, 37), (3, 19, 5), (23, 9), (701, 47)],
        ][self.large]
        return {
            "`rnnt_loss`": partial(transducer.loss_case, replace(self.lattice, hidden=0), device),
            "`RNNTLoss`": self.loss_module,
            "`rnnt_joint_loss`": partial(self.joint_loss, None),
            "`rnnt_joint_loss`, TDT": partial(self.joint_loss, transducer.TDT_DURATIONS),
            "`RNNTJointLoss`": self.joint_module,
            "`rnnt_lattice`": partial(self.lattice_view, ops.rnnt_lattice, torch.logsumexp),
            "`rnnt_align`": partial(self.lattice_view, ops.rnnt_align, torch.amax),
            "`rnnt_joint_align`": self.joint_align,
            "`monotonic_alignment`": partial(self.alignment, ops.monotonic_alignment),
            "`MonotonicAlignment`": partial(self.alignment, ops.MonotonicAlignment()),
            "`monotonic_soft_attention`": partial(self.soft_attention, None),
            "`monotonic_soft_attention`, chunks of 3": partial(self.soft_attention, 3),
            "`block_sparse_linear`": partial(self.sparse_product, pairs=0),
            "`block_sparse_weight_grad`": partial(self.sparse_product, pairs=3),
            "`BlockSparseLinear`": self.linear_module,
            "`block_sparse_attention`": lambda: next(attention.cases([self.heads], device, ["dense, masked"])),
            "`BlockSparseAttention`": self.attention_module,
            "`embedding_bag`": partial(embedding_bag.case_of, self.bags, device),
            "`EmbeddingBag`": self.bag_module,
            "`RowwiseAdamW`": partial(sparse_step.case_of, 2**19 if self.large else 2**6, False, device),
            "`clip_grad_norm_`": partial(self.clipping, ops.clip_grad_norm_, nn.utils.clip_grad_norm_),
            "`clip_grad_value_`": partial(self.clipping, ops.clip_grad_value_, nn.utils.clip_grad_value_),
            "Greedy search": partial(greedy.search_case, device, False, *frames),
            "Greedy search, TDT": partial(greedy.search_case, device, True, *frames),
            "Beam search": partial(decoders.transducer_beam_race, device, *beam),
            "Translation": partial(decoders.translation_race, device, *sentences, 1),
            "Translation, beam": partial(decoders.translation_race, device, *sentences, 3),
            "Generation": partial(decoders.generation_race, device, *prompt),
        }

    def _logits(self) -> tuple[str, tuple[Tensor, ...]]:
        load = replace(self.lattice, hidden=0)
        shape = load.batch, load.frames[0], load.labels[0] + 1, load.tokens
        logits = torch.randn(shape, device=self.device, requires_grad=True)
        return str(load), (logits, *transducer.transcripts(*load.lengths(), load.tokens, self.device))

    def loss_module(self) -> Race:
        label, inputs = self._logits()
        ours, theirs = (_training(kind(), *inputs) for kind in (ops.RNNTLoss, torchaudio.transforms.RNNTLoss))
        return Race(label, ours, {"torchaudio": theirs})

    def joint_loss(self, durations: tuple[int, ...] | None) -> Race:
        problem = transducer.JointProblem(replace(self.lattice, durations=durations), self.device)

        def unfused(inputs: list[Tensor], joint: tuple[bool, float], *rest: Tensor) -> Tensor:
            return ops.rnnt_loss(transducer.plain_joint(*inputs, *joint), *rest, durations=durations)

        peers = {"PyTorch joint + `rnnt_loss`": problem.unfused_step(unfused, self.dtype)}
        return Race(str(self.lattice), problem.step, peers)

    def joint_module(self) -> Race:
        problem = transducer.JointProblem(self.lattice, self.device)
        return self.joint_loss(None)._replace(ours=_training(ops.RNNTJointLoss(), *problem.inputs, *problem.rest))

    def lattice_view(self, op: Callable[..., object], combine: Callable[[Tensor, int], Tensor]) -> Race:
        label, (logits, targets, frames, labels) = self._logits()
        sizes = zip(logits.detach(), targets, frames.tolist(), labels.tolist(), strict=True)
        items = [(item[:count, : length + 1], row[:length]) for item, row, count, length in sizes]

        def forward_scores() -> list[Tensor]:
            return [rnnt_reference.alphas(rnnt_reference.item_arcs(*item), combine) for item in items]

        return Race(label, lambda: op(logits, targets, frames, labels), {"reference, alphas only": forward_scores})

    def joint_align(self) -> Race:
        problem = transducer.JointProblem(self.lattice, self.device)
        inputs, rest = [x.detach() for x in problem.inputs], problem.rest
        peers = {
            "PyTorch joint + `rnnt_align`": lambda: ops.rnnt_align(transducer.plain_joint(*inputs, False, 0), *rest)
        }
        return Race(str(self.lattice), lambda: ops.rnnt_joint_align(*inputs, *rest), peers)

    def alignment(self, op: Callable[[Tensor], Tensor]) -> Case:
        p_choose = monotonic.probabilities(self.grid, self.device)
        return monotonic.case_of(op, {"PyTorch loop": monotonic.alignment_loop}, [p_choose])

    def soft_attention(self, chunk_size: int | None) -> Case:
        alpha = ops.monotonic_alignment(monotonic.probabilities(self.grid, self.device))
        ours, theirs = (
            functools.partial(op, chunk_size=chunk_size)
            for op in (ops.monotonic_soft_attention, monotonic.cumsum_attention)
        )
        return monotonic.case_of(ours, {"cumsum formula": theirs}, [alpha, torch.randn_like(alpha)])

    def sparse_product(self, pairs: int) -> Case:
        return next(block_sparse.cases([replace(self.linear, pairs=pairs)], self.device, True, False))

    def linear_module(self) -> Race:
        load = self.linear
        dense = nn.Linear(load.in_features, load.out_features, device=self.device, dtype=self.dtype)
        sparse = ops.BlockSparseLinear.from_dense(dense, load.block, load.density)
        x = torch.randn(load.tokens, load.in_features, device=self.device, dtype=self.dtype, requires_grad=True)
        return Race(str(load), _training(sparse, x), {"`nn.Linear`": _training(dense, x)})

    def attention_module(self) -> Race:
        load = replace(self.heads, kind="window", sizes=(301,))
        shape, pattern = (load.batch, load.heads, load.length, load.depth), load.pattern()
        inputs = [torch.randn(shape, device=self.device, dtype=self.dtype, requires_grad=True) for _ in "qkv"]
        mask = attention_reference.visible(pattern, load.length, load.length, self.device).view(load.length, -1)
        dense = functools.partial(nn.functional.scaled_dot_product_attention, attn_mask=mask)
        ours, theirs = (_training(call, *inputs) for call in (ops.BlockSparseAttention(pattern), dense))
        return Race(str(load), ours, {"dense, masked": theirs})

    def bag_module(self) -> Race:
        load = replace(self.bags, mode="mean")
        indices = torch.randint(load.rows, (load.bags, load.size), device=self.device)
        layers = (kind(load.rows, load.dim, device=self.device) for kind in (ops.EmbeddingBag, nn.EmbeddingBag))
        ours, theirs = (_training(layer, indices) for layer in layers)
        return Race(str(load), ours, {"torch": theirs})

    def clipping(self, ours: Callable[..., object], theirs: Callable[..., object]) -> Race:
        count, size = (211, 50_021) if self.large else (3, 7)
        parameters = [torch.empty(size, device=self.device) for _ in range(count)]
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        return Race(f"{count} x {size}", lambda: ours(parameters, 1.0), {"torch": lambda: theirs(parameters, 1.0)})


def _rows(device: torch.device) -> Iterator[tuple[str, Callable[[], Case | Race]]]:
    tiny, large = (_Races(device, large).rows() for large in (False, True))
    return ((name, rows[name]) for name in tiny for rows in (tiny, large))


def _cells(race: Case | Race, device: torch.device) -> list[str]:
    ours = measure(race.ours, device).milliseconds
    theirs, peer = min((measure(step, device).milliseconds, name) for name, step in race.peers.items())
    is_slower = ours > max(_ALLOWED_RATIO * theirs, theirs + _ALLOWED_MILLISECONDS)
    verdict = f"{theirs / ours:.2f}x" + " SLOWER" * is_slower
    return [race.label.split(" (")[0], f"{ours:,.3f} ms", f"{theirs:,.3f} ms, {peer}", verdict]


def print_sweep(device: torch.device, chosen: Container[int] | None) -> None:
    """Results are not checked here. A row that fails is reported, and the rest still run."""
    print("| Row | Call | Size | seqtrain | Fastest peer | Speed-up |\n" + "|---" * 6 + "|")
    failed = []
    for number, (name, make) in enumerate(_rows(device), start=1):
        if chosen and number not in chosen:
            continue
        torch.manual_seed(0)
        try:
            cells = _cells(make(), device)
        except Exception as error:
            traceback.print_exc(limit=-3)
            cells = ["", "", "", f"FAILED: {type(error).__name__}"]
            failed.append(number)
        print(f"| {number} | {name} | {' | '.join(cells)} |", flush=True)
    if failed:
        sys.exit(f"these rows failed: {failed}")
