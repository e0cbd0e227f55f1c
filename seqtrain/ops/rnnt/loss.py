"""The transducer loss on logits that the caller has built."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from seqtrain.ops.extensions import rnnt_kernels
from seqtrain.ops.registry import define_op, shaped_like
from seqtrain.ops.rnnt.checks import check_logits, check_loss_options, resolve_columns
from seqtrain.ops.rnnt.solution import fake_solution, needs_gradient, save_solution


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
        reuse_logits: lets the backward pass overwrite contiguous `logits` with their gradient, after which a second
            backward pass raises. `torch.compile` ignores it.
    """
    check_logits(logits, targets, logit_lengths, target_lengths)
    check_loss_options(reduction, fastemit_lambda, delay_penalty)
    blank, steps = resolve_columns(logits.shape[-1], blank, durations, sigma)
    if reuse_logits and not logits.is_contiguous():
        raise ValueError(f"reuse_logits needs contiguous logits, got strides {logits.stride()}")
    return loss_op(
        logits, targets, logit_lengths, target_lengths, blank, float(clamp), reduction, fused_log_softmax,
        float(fastemit_lambda), float(delay_penalty), steps, float(sigma), needs_gradient(logits), reuse_logits,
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
    reuse_logits: bool,
) -> tuple[Tensor, Tensor]:
    return rnnt_kernels(logits).loss.default(
        logits, (targets, logit_lengths, target_lengths), blank, clamp, reduction, normalise, fastemit_lambda,
        delay_penalty, durations, sigma, differentiate, reuse_logits,
    )  # fmt: skip


def _fake_loss(logits: Tensor, targets: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    *_, reduction, _, _, _, durations, _, differentiate, _ = others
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
    return rnnt_kernels(logits).logit_gradient.default(
        gradient, cell_gradients, logits, (targets, logit_lengths, target_lengths), blank, mean, clamp, False
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    logits, targets, logit_lengths, target_lengths, blank, clamp, reduction, *_ = inputs
    save_solution(ctx, output[1], logits, targets, logit_lengths, target_lengths)
    ctx.options = (blank, reduction == "mean", clamp)


def _backward(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    """Ignores `reuse_logits`, because an operator's backward rule may not mutate."""
    result = None if gradient is None else backward_op(gradient, *ctx.saved_tensors, *ctx.options)
    return result, *(None for _ in ctx.needs_input_grad[1:])


backward_op = define_op(_rnnt_loss_backward, lambda _, __, logits, *others: shaped_like(logits))
loss_op = define_op(_rnnt_loss, _fake_loss, save=_save, backward=_backward)
