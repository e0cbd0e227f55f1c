"""Views into the transducer lattice: its forward and backward scores, and its best path. None has a gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from seqtrain.ops.extensions import rnnt_kernels
from seqtrain.ops.precision import accumulation_dtype, allows_tf32
from seqtrain.ops.registry import define_op
from seqtrain.ops.rnnt.checks import check_logits, resolve_columns
from seqtrain.ops.rnnt.joint import prepare_joint


def rnnt_lattice(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    blank: int = -1,
    *,
    durations: Sequence[int] | None = None,
    sigma: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Log alphas and log betas, each (B, T, U+1) or (B, N, T, U+1), and -inf in the padding.

    Alpha scores reaching a cell and beta finishing from it, so `-betas[..., 0, 0]` is the cost. The arguments are
    those of `rnnt_loss`.
    """
    check_logits(logits, targets, logit_lengths, target_lengths)
    blank, steps = resolve_columns(logits.shape[-1], blank, durations, sigma)
    return lattice_op(logits.detach(), targets, logit_lengths, target_lengths, blank, steps, float(sigma))


def rnnt_align(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    blank: int = -1,
    *,
    durations: Sequence[int] | None = None,
    sigma: float = 0.0,
) -> Tensor:
    """The frame at which the most probable path emits each label, as int64 in the shape of `targets`.

    It is -1 in the padding and for items with no path. The arguments are those of `rnnt_loss`.
    """
    check_logits(logits, targets, logit_lengths, target_lengths)
    blank, steps = resolve_columns(logits.shape[-1], blank, durations, sigma)
    return align_op(logits.detach(), targets, logit_lengths, target_lengths, blank, steps, float(sigma))


def rnnt_joint_align(
    encoder: Tensor,
    predictor: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    *,
    activation: str = "tanh",
    blank: int = -1,
    durations: Sequence[int] | None = None,
    sigma: float = 0.0,
) -> Tensor:
    """`rnnt_align` from the arguments of `rnnt_joint_loss`, without building the logits."""
    with torch.no_grad():
        inputs = prepare_joint(encoder, predictor, weight, bias, targets, logit_lengths, target_lengths, activation, 0)
        blank, steps = resolve_columns(weight.shape[0], blank, durations, sigma)
        return joint_align_op(
            *inputs, targets, logit_lengths, target_lengths, activation == "relu", blank, steps, float(sigma)
        )


def _rnnt_lattice(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    blank: int,
    durations: list[int],
    sigma: float,
) -> tuple[Tensor, Tensor]:
    kernels, transcripts = rnnt_kernels(logits), (targets, logit_lengths, target_lengths)
    arcs = kernels.logit_arcs.default(logits, transcripts, blank, len(durations), True)
    skewed = kernels.skewed_scores.default(arcs, transcripts, logits.shape[-1], blank, durations, sigma)
    frames, positions = (torch.arange(size, device=logits.device) for size in logits.shape[-3:-1])
    rows = (frames[:, None] + positions) % len(frames)
    alphas, betas = (scores.gather(1, rows.expand_as(scores)).to(arcs.dtype) for scores in skewed)
    return alphas.view(logits.shape[:-1]), betas.view(logits.shape[:-1])


def _rnnt_align(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    blank: int,
    durations: list[int],
    sigma: float,
) -> Tensor:
    kernels, transcripts = rnnt_kernels(logits), (targets, logit_lengths, target_lengths)
    arcs = kernels.logit_arcs.default(logits, transcripts, blank, len(durations), True)
    return kernels.best_paths.default(arcs, transcripts, logits.shape[-1], blank, durations, sigma)


def _rnnt_joint_align(
    encoder: Tensor,
    predictor: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    relu: bool,
    blank: int,
    durations: list[int],
    sigma: float,
) -> Tensor:
    kernels, transcripts = rnnt_kernels(encoder), (targets, logit_lengths, target_lengths)
    arcs = kernels.joint_arcs.default(
        (encoder, predictor, weight), bias, None, transcripts, blank, len(durations), relu, 0.0, allows_tf32(weight)
    )
    return kernels.best_paths.default(arcs, transcripts, weight.shape[0], blank, durations, sigma)


def _fake_lattice(logits: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    alphas = logits.new_empty(logits.shape[:-1], dtype=accumulation_dtype(logits))
    return alphas, torch.empty_like(alphas)


def _fake_path(targets: Tensor) -> Tensor:
    return targets.new_empty(targets.shape, dtype=torch.int64)


lattice_op = define_op(_rnnt_lattice, _fake_lattice)
align_op = define_op(_rnnt_align, lambda logits, targets, *_: _fake_path(targets))
joint_align_op = define_op(_rnnt_joint_align, lambda encoder, predictor, weight, bias, targets, *_: _fake_path(targets))
