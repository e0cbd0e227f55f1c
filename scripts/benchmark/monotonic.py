"""The monotonic ops' workloads, beside the inexact formulas that are usual in PyTorch."""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from harness import Case, Step, relative_error
from torch import Tensor
from torch.nn.functional import pad

from seqtrain.ops import monotonic_alignment, monotonic_soft_attention

SHAPES = [(1024, 32, 32), (512, 64, 64), (256, 128, 128), (64, 128, 1024), (16, 512, 4096)]
EPSILON = 1e-6


def alignment_loop(p_choose: Tensor) -> Tensor:
    passing = pad(1 - p_choose[..., :-1], (1, 0), value=1.0).clamp(min=EPSILON).log().cumsum(-1).exp()
    alpha = torch.zeros_like(p_choose[:, 0])
    alpha[:, 0] = 1
    rows = []
    for stopping, divisor in zip((p_choose * passing).unbind(1), passing.clamp(min=EPSILON).unbind(1), strict=True):
        alpha = (stopping * (alpha / divisor).cumsum(-1)).clamp(0, 1)
        rows.append(alpha)
    return torch.stack(rows, dim=1)


def cumsum_attention(alpha: Tensor, energy: Tensor, chunk_size: int | None) -> Tensor:
    def window_sums(values: Tensor) -> Tensor:
        sums = values.cumsum(-1)
        return sums if chunk_size is None else sums - pad(sums[..., :-chunk_size], (chunk_size, 0))

    weights = (energy - energy.amax(-1, keepdim=True).detach()).exp() + EPSILON
    return weights * window_sums((alpha / window_sums(weights)).flip(-1)).flip(-1)


def case_of(op: Callable[..., Tensor], peers: dict[str, Callable[..., Tensor]], inputs: Sequence[Tensor]) -> Case:
    upstream = torch.randn_like(inputs[0])

    def step(function: Callable[..., Tensor], dtype: torch.dtype = torch.float32) -> Step:
        leaves, gradient = [x.to(dtype).detach().requires_grad_() for x in inputs], upstream.to(dtype)

        def run() -> list[Tensor]:
            result = function(*leaves)
            return [result, *torch.autograd.grad(result, leaves, gradient)]

        return run

    return Case(
        ", ".join(map(str, upstream.shape)),
        step(op),
        lambda: relative_error(step(op)(), step(op, torch.float64)()),
        1e-4,
        {name: step(peer) for name, peer in peers.items()},
        traffic=(3 * len(inputs) + 2) * upstream.nbytes,
    )


def probabilities(shape: tuple[int, int, int], device: torch.device) -> Tensor:
    return torch.sigmoid(2 * torch.randn(shape, device=device))


def alignment_cases(device: torch.device) -> Iterator[Case]:
    for shape in SHAPES:
        yield case_of(monotonic_alignment, {"PyTorch loop": alignment_loop}, [probabilities(shape, device)])


def attention_cases(device: torch.device, chunk_size: int | None) -> Iterator[Case]:
    for shape in SHAPES:
        torch.compiler.reset()
        formula = functools.partial(cumsum_attention, chunk_size=chunk_size)
        peers: dict[str, Callable[..., Tensor]] = {"Cumsum formula": formula}
        if device.type == "cuda":
            peers = {"Compiled cumsum formula": torch.compile(formula, dynamic=False)}
        p_choose = probabilities(shape, device)
        inputs = [monotonic_alignment(p_choose), torch.randn(shape, device=device)]
        case = case_of(functools.partial(monotonic_soft_attention, chunk_size=chunk_size), peers, inputs)
        if device.type == "cpu":
            case.peers["PyTorch alignment loop"] = case_of(alignment_loop, {}, [p_choose]).ours
        yield case
