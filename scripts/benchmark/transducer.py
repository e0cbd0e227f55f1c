"""The transducer losses' workloads and their peers."""

import functools
import importlib.util
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torchaudio
from harness import Case, Step, relative_error
from torch import Tensor

from seqtrain.ops import rnnt_joint_loss, rnnt_loss
from seqtrain.ops.rnnt import reference
from seqtrain.ops.rnnt.joint import draw_dropout_seed

Loss = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

TDT_DURATIONS = (0, 1, 2, 3, 4)


@dataclass(frozen=True)
class Workload:
    batch: int
    frames: tuple[int, int]  # lengths are spread evenly from the first to the second
    labels: tuple[int, int]
    tokens: int
    hidden: int = 0
    activation: str = "tanh"
    dropout: float = 0.0
    dtype: torch.dtype = torch.bfloat16
    durations: tuple[int, ...] | None = None
    weight_scale: float = 1.0

    def __str__(self) -> str:
        sizes = [self.batch, "{}-{}".format(*self.frames), "{}-{}".format(*self.labels), self.hidden, self.tokens]
        kind = [self.activation] if self.hidden else []
        return ", ".join(str(part) for part in [*sizes, *kind, self.dropout and f"dropout {self.dropout}"] if part)

    def lengths(self) -> tuple[Tensor, Tensor]:
        frames, labels = (torch.linspace(*ends, self.batch).round().int() for ends in (self.frames, self.labels))
        return frames, labels


JOINT_WORKLOADS = [
    Workload(30, (400, 280), (90, 63), 500, 512),
    Workload(32, (200, 140), (80, 56), 1024, 640, "relu", 0.1),
    Workload(128, (244, 227), (96, 40), 1024, 640, "relu", 0.1),
    Workload(32, (885, 851), (458, 325), 1024, 640, "relu", 0.1),
    Workload(16, (400, 280), (90, 63), 4096, 512),
    Workload(32, (200, 140), (80, 56), 8193, 640, "relu", 0.1),
    Workload(8, (60, 42), (12, 8), 64, 256),
]
LOSS_WORKLOADS = [
    Workload(16, (150, 105), (40, 28), 28),
    Workload(32, (150, 105), (20, 14), 5000),
    Workload(30, (400, 280), (90, 63), 500),
    Workload(32, (200, 140), (80, 56), 1024),
    Workload(8, (1500, 1050), (300, 210), 50),
]
CPU_LOSS_WORKLOADS = [LOSS_WORKLOADS[0], Workload(8, (200, 140), (50, 35), 500)]
CPU_JOINT_WORKLOADS = [
    Workload(16, (150, 105), (40, 28), 28, 256, dtype=torch.float32),
    Workload(8, (200, 140), (50, 35), 500, 512, dtype=torch.float32),
    Workload(8, (200, 140), (50, 35), 1024, 640, "relu", 0.1, torch.float32),
]


def transcripts(frames: Tensor, labels: Tensor, tokens: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    targets = torch.randint(tokens - 1, (len(labels), int(labels.max())), dtype=torch.int32)
    return targets.to(device), frames.to(device), labels.to(device)


def with_gradients(loss: Callable[..., Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    value = loss(*inputs)
    return [value, *torch.autograd.grad(value, inputs)]


def torchaudio_loss(logits: Tensor, *rest: Tensor) -> Tensor:
    return torchaudio.functional.rnnt_loss(logits, *rest, reduction="sum")


def warp_loss(logits: Tensor, *rest: Tensor) -> Tensor:
    import warp_rnnt

    log_probs = logits.log_softmax(-1, dtype=torch.float32)
    return warp_rnnt.rnnt_loss(log_probs, *rest, reduction="sum", blank=logits.shape[-1] - 1, gather=True)


def has_warp(device: torch.device) -> bool:
    return device.type == "cuda" and importlib.util.find_spec("warp_rnnt") is not None


def loss_case(workload: Workload, device: torch.device) -> Case:
    frames, labels = workload.lengths()
    rest = transcripts(frames, labels, workload.tokens, device)
    shape = (workload.batch, workload.frames[0], workload.labels[0] + 1, workload.tokens)
    logits = torch.randn(shape, device=device, requires_grad=True)

    def step(loss: Loss, leaf: Tensor = logits) -> Step:
        return lambda: with_gradients(lambda x: loss(x, *rest), [leaf])

    ours = step(rnnt_loss)
    peers = {"torchaudio": step(torchaudio_loss)} | ({"warp-rnnt": step(warp_loss)} if has_warp(device) else {})
    real_cells = int((frames * (labels + 1)).sum())
    return Case(
        str(workload),
        ours,
        lambda: relative_error(ours(), step(rnnt_loss, logits.detach().double().requires_grad_())()),
        1e-4,
        peers,
        traffic=4 * real_cells * workload.tokens + logits.nbytes,
    )


def plain_joint(encoder: Tensor, predictor: Tensor, weight: Tensor, bias: Tensor, relu: bool, dropout: float) -> Tensor:
    total = encoder[:, :, None] + predictor[:, None]
    hidden = torch.nn.functional.dropout(total.relu() if relu else total.tanh(), dropout)
    return torch.nn.functional.linear(hidden, weight, bias)


def joint_then_warp(inputs: Sequence[Tensor], targets: Tensor, relu: bool, dropout: float) -> Tensor:
    """The two log-probabilities per cell that warp-rnnt needs, so that the compiler can fuse the softmax."""
    log_probs = plain_joint(*inputs, relu, dropout).log_softmax(-1, dtype=torch.float32)
    blank = log_probs.shape[-1] - 1
    labels = torch.nn.functional.pad(targets.long(), (0, 1), value=blank)
    columns = torch.stack([torch.full_like(labels, blank), labels], dim=-1)
    return log_probs.gather(-1, columns[:, None].expand(-1, log_probs.shape[1], -1, -1))


class JointProblem:
    def __init__(self, workload: Workload, device: torch.device, lengths: tuple[Tensor, Tensor] | None = None) -> None:
        self.workload, self.device = workload, device
        frames, labels = lengths or workload.lengths()
        self.real_cells = int((frames * (labels + 1)).sum())
        self.rest = transcripts(frames, labels, workload.tokens, device)
        layer = torch.nn.Linear(workload.hidden, workload.tokens + len(workload.durations or ()), device=device)
        sizes = int(frames.max()), int(labels.max()) + 1
        encoder, predictor = (torch.randn(len(frames), size, workload.hidden, device=device) for size in sizes)
        tensors = encoder, predictor, layer.weight * workload.weight_scale, layer.bias * workload.weight_scale
        self.inputs = [x.detach().to(workload.dtype).requires_grad_() for x in tensors]

    def fused(self, *inputs: Tensor, reduction: str = "mean") -> Tensor:
        joint = self.workload
        return rnnt_joint_loss(
            *inputs,
            *self.rest,
            activation=joint.activation,
            dropout=joint.dropout,
            durations=joint.durations,
            reduction=reduction,
        )

    def step(self) -> list[Tensor]:
        return with_gradients(self.fused, self.inputs)

    def error(self) -> float:
        """Of the first item's cost, from a run of the whole batch, against a float64 joint and `rnnt_loss`."""
        torch.manual_seed(0)
        actual = with_gradients(lambda *inputs: self.fused(*inputs, reduction="none")[0], self.inputs)
        torch.manual_seed(0)
        joint, seed = self.workload, int(draw_dropout_seed(self.device))

        def first_cost(encoder: Tensor, predictor: Tensor, *layer: Tensor) -> Tensor:
            logits = reference.joint_logits(
                encoder[:1], predictor[:1], *layer, activation=joint.activation, dropout=joint.dropout, seed=seed
            )
            return rnnt_loss(logits, *(x[:1] for x in self.rest), durations=joint.durations)

        wide = [x.detach().double().requires_grad_() for x in self.inputs]
        return relative_error(actual, with_gradients(first_cost, wide))

    def unfused_step(self, loss: Callable[..., Tensor], dtype: torch.dtype, trim: bool = False) -> Step:
        """Splits the batch where its logits would pass 2^31 elements, which the peers cannot index."""
        encoder, predictor, weight, bias = (x.detach().to(dtype).requires_grad_() for x in self.inputs)
        batch = len(encoder)
        fitting = (2**31 - 1) // (encoder.shape[1] * predictor.shape[1] * len(weight))
        size = max(size for size in range(1, min(fitting, batch) + 1) if batch % size == 0)
        parts = []
        for first in range(0, batch, size):
            targets, frames, labels = (x[first : first + size] for x in self.rest)
            longest = (int(frames.max()), int(labels.max())) if trim else (encoder.shape[1], targets.shape[1])
            pair = encoder[first : first + size, : longest[0]], predictor[first : first + size, : longest[1] + 1]
            inputs = [*(x.detach().contiguous().requires_grad_() for x in pair), weight, bias]
            parts.append((inputs, (targets[:, : longest[1]].contiguous(), frames, labels)))
        joint = self.workload.activation == "relu", self.workload.dropout

        def step() -> list[Tensor]:
            results = []
            for inputs, rest in parts:
                results += with_gradients(lambda *x, rest=rest: loss(x, joint, *rest), inputs)
            return results

        return step

    def peers(self) -> dict[str, Step]:
        dtype = self.workload.dtype
        if self.device.type != "cuda":
            ours = self.unfused_step(lambda x, joint, *rest: rnnt_loss(plain_joint(*x, *joint), *rest), dtype)
            return {"PyTorch joint + `rnnt_loss`": ours}
        torch.compiler.reset()
        compiled = torch.compile(plain_joint, dynamic=False)
        peers = {
            # torchaudio has no bfloat16, and allows no padding beyond the longest item.
            "torchaudio": self.unfused_step(
                lambda x, joint, *rest: torchaudio_loss(plain_joint(*x, *joint), *rest), torch.float16, trim=True
            ),
            # The compiler may pad the rows of its output.
            "Compiled joint + `rnnt_loss`": self.unfused_step(
                lambda x, joint, *rest: rnnt_loss(compiled(*x, *joint).contiguous(), *rest, reuse_logits=True), dtype
            ),
        }
        if has_warp(self.device):
            import warp_rnnt

            gather = torch.compile(joint_then_warp, dynamic=False)
            peers["Compiled joint + warp-rnnt"] = self.unfused_step(
                lambda x, joint, *rest: warp_rnnt.RNNTLoss.apply(
                    gather(x, rest[0], *joint).contiguous(), *rest, -1
                ).sum(),
                dtype,
            )
        return peers

    def case(self, label: str, peers: dict[str, Step]) -> Case:
        bound = 1e-4 if self.workload.dtype == torch.float32 else 1e-2
        return Case(label, self.step, self.error, bound, peers, 2 * self.real_cells * self.inputs[2].numel())


def joint_cases(device: torch.device) -> Iterator[Case]:
    for workload in JOINT_WORKLOADS if device.type == "cuda" else CPU_JOINT_WORKLOADS:
        problem = JointProblem(workload, device)
        yield problem.case(str(workload), problem.peers())


def loss_cases(device: torch.device) -> Iterator[Case]:
    for workload in LOSS_WORKLOADS if device.type == "cuda" else CPU_LOSS_WORKLOADS:
        yield loss_case(workload, device)


def tdt_cases(device: torch.device) -> Iterator[Case]:
    for workload in JOINT_WORKLOADS if device.type == "cuda" else CPU_JOINT_WORKLOADS:
        timed = JointProblem(replace(workload, durations=TDT_DURATIONS), device)
        yield timed.case(str(workload), {"As plain RNN-T": JointProblem(workload, device).step})


def untuned_cases(device: torch.device, lengths_file: Path | None) -> Iterator[Case]:
    base = JOINT_WORKLOADS[0]
    variants = {
        "float16": replace(base, dtype=torch.float16),
        "float32": replace(base, dtype=torch.float32),
        "uniform logits": replace(base, weight_scale=1e-3),
        "batch of 1": replace(base, batch=1),
        "H=300, V=29": replace(base, hidden=300, tokens=29),
        "H=1000, V=1025": replace(base, hidden=1000, tokens=1025),
        "B=2, V=50,000": replace(base, batch=2, frames=(200, 140), tokens=50_000),
        "B=512, T=50, U=10": replace(base, batch=512, frames=(50, 35), labels=(10, 7)),
    }

    def eager(problem: JointProblem) -> Step:
        return problem.unfused_step(
            lambda x, joint, *rest: rnnt_loss(plain_joint(*x, *joint), *rest), problem.workload.dtype
        )

    peer = "PyTorch joint + `rnnt_loss`"
    for label, workload in variants.items():
        problem = JointProblem(workload, device)
        yield problem.case(label, {peer: eager(problem)})
    if lengths_file:
        pairs = [[int(field) for field in line.split()] for line in lengths_file.read_text().splitlines()[1:]]
        draw = functools.partial(random.Random(0).sample, pairs, base.batch)
        problems = [JointProblem(base, device, torch.tensor(draw()).int().T.contiguous().unbind()) for _ in range(40)]
        ours, theirs = itertools.cycle(problems), itertools.cycle([eager(problem) for problem in problems])
        cases = [
            problem.case("real lengths, a new shape each call", {peer: lambda: next(theirs)()}) for problem in problems
        ]
        yield replace(
            cases[0], ours=lambda: next(ours).step(), operations=sum(c.operations for c in cases) / len(cases)
        )
