"""Checks of the transducer ops' shapes, types and options. The kernels check the values."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from seqtrain.ops.checks import check_alike, check_floating, check_indices, check_shape

MAX_DURATIONS = 16


def check_logits(logits: Tensor, targets: Tensor, logit_lengths: Tensor, target_lengths: Tensor) -> None:
    check_floating("logits", logits)
    if logits.dim() not in (4, 5):
        raise ValueError(f"logits must be (B, T, U+1, V) or (B, N, T, U+1, V), got shape {tuple(logits.shape)}")
    _check_transcripts("logits", logits, logits.shape[:-3], targets, logit_lengths, target_lengths)


def check_joint(
    encoder: Tensor,
    predictor: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    activation: str,
    dropout: float,
) -> None:
    check_floating("encoder", encoder)
    for name, tensor in (("predictor", predictor), ("weight", weight), ("bias", bias)):
        if tensor is not None:
            check_alike(name, tensor, "encoder", encoder)
    if encoder.dim() != 3 or encoder.shape[2] == 0:
        raise ValueError(f"encoder must be (B, T, H) with H > 0, got shape {tuple(encoder.shape)}")
    batch, _, hidden = encoder.shape
    if predictor.dim() not in (3, 4) or predictor.shape[0] != batch or predictor.shape[-1] != hidden:
        raise ValueError(
            f"predictor must be ({batch}, U+1, {hidden}) or ({batch}, N, U+1, {hidden}) to match encoder of shape "
            f"{tuple(encoder.shape)}, got {tuple(predictor.shape)}"
        )
    if weight.dim() != 2 or weight.shape[1] != hidden:
        raise ValueError(
            f"weight must be (V, {hidden}) to match encoder of shape {tuple(encoder.shape)}, got {tuple(weight.shape)}"
        )
    if bias is not None:
        check_shape("bias", bias, weight.shape[:1], "weight", weight)
    _check_transcripts("predictor", predictor, predictor.shape[:-2], targets, logit_lengths, target_lengths)
    if activation not in ("tanh", "relu"):
        raise ValueError(f"activation must be 'tanh' or 'relu', got {activation!r}")
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, got {dropout}")


def check_loss_options(reduction: str, fastemit_lambda: float, delay_penalty: float) -> None:
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"reduction must be 'none', 'mean' or 'sum', got {reduction!r}")
    if not 0 <= fastemit_lambda < math.inf:
        raise ValueError(f"fastemit_lambda must be finite and at least 0, got {fastemit_lambda}")
    if not -math.inf < delay_penalty < math.inf:
        raise ValueError(f"delay_penalty must be finite, got {delay_penalty}")


def resolve_columns(columns: int, blank: int, durations: Sequence[int] | None, sigma: float) -> tuple[int, list[int]]:
    """The blank's column counted from the front, and the durations as a list that is empty for plain RNN-T."""
    steps = [] if durations is None else list(durations)
    if durations is None:
        if sigma != 0:
            raise ValueError(f"sigma applies only with durations, got sigma={sigma} and durations=None")
    elif not all(isinstance(step, int) and step >= 0 for step in steps) or len(set(steps)) != len(steps):
        raise ValueError(f"durations must be distinct integers of at least 0, got {steps}")
    elif not any(steps):
        raise ValueError(f"durations must include one above 0, or no blank could advance, got {steps}")
    elif len(steps) > MAX_DURATIONS:
        raise ValueError(f"durations has {len(steps)} entries, but at most {MAX_DURATIONS} are supported")
    elif not -math.inf < sigma < math.inf:
        raise ValueError(f"sigma must be finite, got {sigma}")
    tokens = columns - len(steps)
    if tokens < 1:
        raise ValueError(f"the {columns} output columns leave no tokens beside the {len(steps)} durations")
    if not -tokens <= blank < tokens:
        raise ValueError(f"blank is {blank}, outside the vocabulary of {tokens}")
    return (blank + tokens if blank < 0 else blank), steps


def _check_transcripts(
    source_name: str, source: Tensor, items: torch.Size, targets: Tensor, logit_lengths: Tensor, target_lengths: Tensor
) -> None:
    """`source` is the logits or the predictor, which both have U+1 as their last dimension but one."""
    if source.shape[-2] == 0:
        raise ValueError(f"{source_name} must have U+1 >= 1 label positions, got shape {tuple(source.shape)}")
    check_indices("targets", targets, (*items, source.shape[-2] - 1), source_name, source)
    check_indices("logit_lengths", logit_lengths, items[:1], source_name, source)
    check_indices("target_lengths", target_lengths, items, source_name, source)
