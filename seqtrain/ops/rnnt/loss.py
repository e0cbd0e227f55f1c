"""The transducer loss on logits that the caller has built."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from seqtrain.ops.registry import define_op, differentiable, refuse_double_backward
from seqtrain.ops.rnnt.checks import check_logits, check_loss_options, resolve_columns
from seqtrain.ops.rnnt.extensions import kernels_for
from seqtrain.ops.rnnt.solution import fake_solution, needs_gradient, reduce_costs, save_solution


def rnnt_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    blank: int = -1,
    clamp: float = -1,
    reduction: str = "mean",
    fused_log_softmax: bool = True,
    *,
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
    durations: Sequence[int] | None = None,
    sigma: float = 0.0,
    reuse_logits: bool = False,
) -> Tensor:
    """The exact transducer loss: minus the log-probability of each transcript, summed over all alignments.

    Takes the arguments of `torchaudio.functional.rnnt_loss`. Costs are float32, or float64 for float64 logits. An
    item with no possible path costs +inf and gets zero gradient.

    Args:
        logits: (B, T, U+1, V), or (B, N, T, U+1, V) for N hypotheses per utterance. Padding may hold anything.
        targets: (B, U) or (B, N, U) labels, int32 or int64.
        logit_lengths: (B,) frames.
        target_lengths: (B,) or (B, N) labels.
        blank: the blank's column; a negative one counts back from the last token.
        clamp: if positive, bounds each element of the gradient of an item's cost.
        reduction: "mean" or "sum" over the items, or "none".
        fused_log_softmax: False if `logits` are log-probabilities already.
        fastemit_lambda: multiplies the gradient of each label's log-probability by 1 + this.
        delay_penalty: adds this times ((T - 1) / 2 - t) to each label's log-probability.
        durations: makes it a token-and-duration transducer, whose last `len(durations)` columns choose among these.
        sigma: with `durations`, is subtracted from each token's log-probability.
        reuse_logits: lets the backward pass overwrite contiguous `logits` with their gradient. Eager mode only.
    """
    check_logits(logits, targets, logit_lengths, target_lengths)
    check_loss_options(reduction, fastemit_lambda, delay_penalty)
    blank, steps = resolve_columns(logits.shape[-1], blank, durations, sigma)
    if reuse_logits and not logits.is_contiguous():
        raise ValueError(f"reuse_logits needs contiguous logits, got strides {logits.stride()}")
    differentiate = needs_gradient(logits)
    op = _overwriting_loss if reuse_logits and differentiate else loss_op
    return op(
        logits, targets, logit_lengths, target_lengths, blank, float(clamp), reduction, fused_log_softmax,
        float(fastemit_lambda), float(delay_penalty), steps, float(sigma), differentiate,
    )[0]  # fmt: skip


def _rnnt_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    blank: int,
    clamp: float,
    reduction: str,
    normalise: bool,
    fastemit_lambda: float,
    delay_penalty: float,
    durations: list[int],
    sigma: float,
    differentiate: bool,
) -> tuple[Tensor, Tensor]:
    kernels, transcripts = kernels_for(logits), (targets, logit_lengths, target_lengths)
    arcs = kernels.logit_arcs.default(logits, transcripts, blank, len(durations), normalise)
    costs, cell_gradients = kernels.costs.default(
        arcs, transcripts, logits.shape[-1], blank, durations, sigma, delay_penalty, fastemit_lambda, normalise,
        differentiate,
    )  # fmt: skip
    return reduce_costs(costs, reduction), cell_gradients


def _fake_loss(logits: Tensor, targets: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    *_, reduction, _, _, _, durations, _, differentiate = others
    return fake_solution(logits, targets, logits.shape[-3], durations, reduction, differentiate)


def _rnnt_loss_backward(
    gradient: Tensor,
    cell_gradients: Tensor,
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    blank: int,
    mean: bool,
    clamp: float,
) -> Tensor:
    return kernels_for(logits).logit_gradient.default(
        gradient, cell_gradients, logits, (targets, logit_lengths, target_lengths), blank, mean, clamp, False
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    logits, targets, logit_lengths, target_lengths, blank, clamp, reduction, *_ = inputs
    save_solution(ctx, output[1], logits, targets, logit_lengths, target_lengths)
    ctx.options = (blank, reduction == "mean", clamp)


_OTHER_INPUTS = (None,) * 12


def _backward(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    refuse_double_backward("rnnt_loss")
    return None if gradient is None else backward_op(gradient, *ctx.saved_tensors, *ctx.options), *_OTHER_INPUTS


def _overwriting_backward(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    refuse_double_backward("rnnt_loss")
    if gradient is None:
        return None, *_OTHER_INPUTS
    if getattr(ctx, "overwritten", False):
        raise RuntimeError("reuse_logits=True allows one backward pass, and the first has overwritten the logits")
    cell_gradients, logits, *transcripts = ctx.saved_tensors
    ctx.overwritten = True
    # Any other node that saved the logits now raises instead of reading the gradient in their place.
    torch.autograd.graph.increment_version(logits)
    kernels = kernels_for(logits)
    return kernels.logit_gradient(gradient, cell_gradients, logits, transcripts, *ctx.options, True), *_OTHER_INPUTS


backward_op = define_op(_rnnt_loss_backward, lambda _, __, logits, *others: logits.new_empty(logits.shape))
loss_op = define_op(_rnnt_loss, _fake_loss, save=_save, backward=_backward)
# An operator's backward rule may not mutate, so this one stays eager under torch.compile.
_overwriting_loss = differentiable(_rnnt_loss, _save, _overwriting_backward)
