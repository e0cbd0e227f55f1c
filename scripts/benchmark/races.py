"""Every op, module and decoder at given sizes, beside what a user would call in its place."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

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
from harness import Case, Race, Step
from torch import Tensor, nn

from seqtrain import ops
from seqtrain.ops.attention import reference as attention_reference
from seqtrain.ops.rnnt import reference as rnnt_reference


@dataclass(frozen=True)
class Sizes:
    """The defaults are large, and odd so that nothing was tuned for them."""

    batch: int = 7  # of a transducer's lattice
    frames: int = 173
    labels: int = 41
    classes: int = 331
    joint: int = 200
    grids: int = 77  # of monotonic attention
    target: int = 53
    source: int = 771
    tokens: int = 3001  # of a block-sparse product
    in_blocks: int = 47
    out_blocks: int = 93
    sequences: int = 3  # of attention
    heads: int = 5
    length: int = 3001
    rows: int = 2**17  # of an embedding bag
    dim: int = 77
    bags: int = 9001
    bag_size: int = 23
    optimized_rows: int = 2**19
    gradients: int = 211  # that are clipped
    gradient_size: int = 50_021
    greedy_batch: int = 13
    greedy_frames: int = 37
    beam_batch: int = 3
    beam_frames: int = 19
    beam: int = 5
    sentences: int = 23
    sentence_length: int = 9
    prompt: int = 701
    generated: int = 47


TINY = Sizes(
    batch=1,
    frames=7,
    labels=3,
    classes=11,
    joint=24,
    grids=1,
    target=3,
    source=7,
    tokens=3,
    in_blocks=3,
    out_blocks=5,
    sequences=1,
    heads=1,
    length=19,
    rows=2**6,
    dim=5,
    bags=3,
    bag_size=3,
    optimized_rows=2**6,
    gradients=3,
    gradient_size=7,
    greedy_batch=1,
    greedy_frames=7,
    beam_batch=1,
    beam_frames=5,
    beam=2,
    sentences=1,
    sentence_length=2,
    prompt=3,
    generated=5,
)


def _training(call: Callable[..., Tensor], *inputs: Tensor) -> Step:
    """With the gradients of a module's parameters, and of the inputs that ask for one."""
    leaves = [x for x in (*inputs, *(call.parameters() if isinstance(call, nn.Module) else ())) if x.requires_grad]
    upstream = torch.randn_like(call(*inputs))
    return lambda: torch.autograd.grad(call(*inputs), leaves, upstream)


class Races:
    """Each method makes one row. Ops that have 16-bit kernels get bfloat16 on a GPU."""

    def __init__(self, device: torch.device, sizes: Sizes) -> None:
        self.device, self.sizes = device, sizes
        self.dtype = dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        frames, labels = (sizes.frames, round(0.69 * sizes.frames)), (sizes.labels, round(0.7 * sizes.labels))
        self.lattice = transducer.Workload(sizes.batch, frames, labels, sizes.classes, sizes.joint, dtype=dtype)
        self.grid = sizes.grids, sizes.target, sizes.source
        self.linear = block_sparse.Workload(32, 0.25, sizes.tokens, 32 * sizes.in_blocks, 32 * sizes.out_blocks, dtype)
        self.heads = attention.Workload("fixed", (96, 24), sizes.length, sizes.sequences, sizes.heads, dtype=dtype)
        self.bags = embedding_bag.Workload(sizes.rows, sizes.dim, sizes.bags, sizes.bag_size)

    def rows(self) -> dict[str, Callable[[], Case | Race]]:
        device, sizes, partial = self.device, self.sizes, functools.partial
        frames, sentences = (sizes.greedy_batch, sizes.greedy_frames), (sizes.sentences, sizes.sentence_length)
        beam, prompt = (sizes.beam_batch, sizes.beam_frames, sizes.beam), (sizes.prompt, sizes.generated)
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
            "`RowwiseAdamW`": partial(sparse_step.case_of, sizes.optimized_rows, False, device),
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
        count, size = self.sizes.gradients, self.sizes.gradient_size
        parameters = [torch.empty(size, device=self.device) for _ in range(count)]
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        return Race(f"{count} x {size}", lambda: ours(parameters, 1.0), {"torch": lambda: theirs(parameters, 1.0)})
