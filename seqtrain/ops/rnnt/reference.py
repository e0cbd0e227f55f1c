"""The definition of the transducer ops, in plain and slow PyTorch. Use float64."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Stands for log 0, whose sums would have NaN gradients.
IMPOSSIBLE = -1e30


class Arc(NamedTuple):
    """One kind of arc out of every cell: it advances by `frames` and `labels`, with (T, U+1) log-probabilities."""

    frames: int
    labels: int
    log_probs: Tensor


def item_arcs(
    logits: Tensor,
    labels: Tensor,
    blank: int = -1,
    *,
    fused_log_softmax: bool = True,
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
    durations: Sequence[int] | None = None,
    sigma: float = 0.0,
) -> list[Arc]:
    """The arcs of one item without padding: `logits` is (T, U+1, V) and `labels` is (U,)."""
    frames, positions, columns = logits.shape
    parts = logits.clamp(min=IMPOSSIBLE).tensor_split([columns - len(durations or ())], dim=-1)
    tokens, timing = (part.log_softmax(-1) if fused_log_softmax else part for part in parts)
    by_blank = tokens[..., blank] - sigma
    by_label = tokens[:, torch.arange(positions - 1), labels.long()] - sigma
    by_label = by_label + fastemit_lambda * (by_label - by_label.detach())
    by_label = by_label + delay_penalty * ((frames - 1) / 2 - torch.arange(frames).to(logits))[:, None]
    by_label = torch.nn.functional.pad(by_label, (0, 1), value=IMPOSSIBLE)
    if durations is None:
        return [Arc(1, 0, by_blank), Arc(0, 1, by_label)]
    blanks = [Arc(step, 0, by_blank + timing[..., k]) for k, step in enumerate(durations) if step > 0]
    return blanks + [Arc(step, 1, by_label + timing[..., k]) for k, step in enumerate(durations)]


def alphas(arcs: list[Arc], combine: Callable[[Tensor, int], Tensor] = torch.logsumexp) -> Tensor:
    """The (T, U+1) scores of reaching each cell from (0, 0), one diagonal t + u = n at a time."""
    frames, positions = arcs[0].log_probs.shape
    u = torch.arange(positions, device=arcs[0].log_probs.device)
    t = torch.arange(frames + positions - 1, device=u.device)[:, None] - u
    outside = (t < 0) | (t >= frames)
    by_diagonal = [arc.log_probs[t.clamp(0, frames - 1), u].masked_fill(outside, IMPOSSIBLE).unbind() for arc in arcs]
    nowhere = arcs[0].log_probs.new_full((positions,), IMPOSSIBLE)
    diagonals = [nowhere.masked_fill(u == 0, 0)]
    for n in range(1, len(t)):
        terms = [nowhere]
        for arc, log_probs in zip(arcs, by_diagonal, strict=True):
            if (source := n - arc.frames - arc.labels) >= 0:
                # What rolls round from the last position is IMPOSSIBLE, as no label leaves it.
                terms.append((diagonals[source] + log_probs[source]).roll(arc.labels))
        diagonals.append(combine(torch.stack(terms), 0))
    return torch.stack(diagonals)[torch.arange(frames, device=u.device)[:, None] + u, u]


def log_likelihood(arcs: list[Arc], combine: Callable[[Tensor, int], Tensor] = torch.logsumexp) -> Tensor:
    """A path ends with a blank that lands exactly on T, after all the labels. `torch.amax` scores the best one."""
    frames = len(arcs[0].log_probs)
    endings = [arc for arc in arcs if arc.labels == 0 and arc.frames <= frames]
    if endings:
        reach = alphas(arcs, combine)
        total = combine(torch.stack([(reach + arc.log_probs)[-arc.frames, -1] for arc in endings]), 0)
        if not total < IMPOSSIBLE / 2:
            return total
    return arcs[0].log_probs[:0].sum() - torch.inf


def rnnt_costs(
    logits: Tensor, targets: Tensor, logit_lengths: Tensor, target_lengths: Tensor, *, clamp: float = -1, **options: Any
) -> Tensor:
    """Each item's cost, in the shape of `target_lengths`. `options` are those of `item_arcs`."""
    if targets.dim() == 3:
        hypotheses = zip(logits.unbind(1), targets.unbind(1), target_lengths.unbind(1), strict=True)
        costs = [rnnt_costs(x, y, logit_lengths, lengths, clamp=clamp, **options) for x, y, lengths in hypotheses]
        return torch.stack(costs, dim=1)
    costs = []
    for padded, labels, frames, length in zip(logits, targets, logit_lengths, target_lengths, strict=True):
        item = padded[:frames, : length + 1]
        cost = -log_likelihood(item_arcs(item, labels[:length], **options))
        if clamp > 0 and item.requires_grad:
            gradient = torch.autograd.grad(cost, item)[0].clamp(-clamp, clamp)
            finite = item.clamp(min=IMPOSSIBLE)
            cost = cost.detach() + (gradient * (finite - finite.detach())).sum()
        costs.append(cost)
    return torch.stack(costs)


def joint_logits(
    encoder: Tensor,
    predictor: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    activation: str = "tanh",
    dropout: float = 0.0,
    seed: int = 0,
) -> Tensor:
    """The logits that `rnnt_joint_loss` never builds."""
    frames = encoder[:, None] if predictor.dim() == 4 else encoder
    hidden = {"tanh": torch.tanh, "relu": torch.relu}[activation](frames.unsqueeze(-2) + predictor.unsqueeze(-3))
    if dropout > 0:
        kept = dropout_mask(seed, dropout, hidden.flatten(0, -4).shape, hidden.device)
        hidden = hidden * kept.view_as(hidden) / (1 - dropout)
    return torch.nn.functional.linear(hidden, weight, bias)


def dropout_mask(seed: int, dropout: float, shape: Sequence[int], device: torch.device) -> Tensor:
    """Which of the (items, T, U+1, H) hidden units are kept. It does not depend on the padding."""
    word = 2**32 - 1

    def mix(x: Tensor) -> Tensor:
        x = x & word
        x = (x ^ x >> 16) * 0x85EBCA6B & word
        x = (x ^ x >> 13) * 0xC2B2AE35 & word
        return x ^ x >> 16

    def key(kind: int, item: Tensor, index: Tensor) -> Tensor:
        return mix(mix(mix(torch.full_like(item, (seed & word) + kind)) ^ ((seed >> 32) + item)) + index)

    item, t, u, unit = (
        torch.arange(size, device=device).view(-1, *[1] * (3 - axis)) for axis, size in enumerate(shape)
    )
    cell_key = (key(0, item, t) | 1) ^ (key(1, item, u) & ~1)
    product = cell_key * (key(2, torch.zeros_like(unit), unit // 2) | 1)
    bits = (product ^ product >> 32) >> 16 * (unit % 2) & 0x7FFF
    return bits >= int(dropout * 2**15 + 0.5)
