"""The joint network and the transducer loss in one op, which never holds the logits or the activations."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from seqtrain.ops.extensions import rnnt_kernels
from seqtrain.ops.precision import allows_tf32, autocast_dtype, autocast_to
from seqtrain.ops.registry import define_op
from seqtrain.ops.rnnt.checks import check_joint, check_loss_options, resolve_columns
from seqtrain.ops.rnnt.solution import fake_solution, needs_gradient, save_solution

# The backward pass skips a cell whose gradient is below this share of its item's gradient per step of a path.
SKIP_TOLERANCE = 2.0**-20
FLOAT64_SKIP_TOLERANCE = 2.0**-50

_CUDA_HIDDEN_MULTIPLE = 8


def rnnt_joint_loss(
    encoder: Tensor,
    predictor: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    *,
    activation: str = "tanh",
    dropout: float = 0.0,
    blank: int = -1,
    reduction: str = "mean",
    clamp: float = -1,
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
    durations: Sequence[int] | None = None,
    sigma: float = 0.0,
) -> Tensor:
    """`rnnt_loss(linear(dropout(activation(encoder[:, :, None] + predictor[:, None])), weight, bias), ...)`, fused.

    Under autocast it computes in the autocast type, as `linear` would. See `rnnt_loss` for the other arguments.

    Args:
        encoder: (B, T, H).
        predictor: (B, U+1, H), or (B, N, U+1, H) for N hypotheses per utterance.
        weight: (V, H), where V counts any duration columns.
        bias: (V,) or None.
        activation: "tanh" or "relu".
        dropout: the share of hidden units to drop; pass 0 in evaluation. The mask follows `torch.manual_seed`.
    """
    inputs = prepare_joint(
        encoder, predictor, weight, bias, targets, logit_lengths, target_lengths, activation, dropout
    )
    check_loss_options(reduction, fastemit_lambda, delay_penalty)
    blank, steps = resolve_columns(weight.shape[0], blank, durations, sigma)
    seed = draw_dropout_seed(encoder.device) if dropout > 0 else None
    return joint_loss_op(
        *inputs, seed, targets, logit_lengths, target_lengths, blank, activation == "relu", float(dropout),
        float(clamp), reduction, float(fastemit_lambda), float(delay_penalty), steps, float(sigma),
        needs_gradient(*inputs),
    )[0]  # fmt: skip


def draw_dropout_seed(device: torch.device) -> Tensor:
    """Stays on the device, so that nothing waits for it and each replay of a CUDA graph draws anew."""
    return torch.randint(2**62, (), device=device)


def prepare_joint(
    encoder: Tensor,
    predictor: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    activation: str,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The joint's four inputs, checked and as the kernels take them."""
    if (dtype := autocast_dtype(encoder)) is not None:
        encoder, predictor, weight = (autocast_to(tensor, dtype) for tensor in (encoder, predictor, weight))
        bias = None if bias is None else autocast_to(bias, dtype)
    check_joint(encoder, predictor, weight, bias, targets, logit_lengths, target_lengths, activation, dropout)
    if encoder.is_cuda and encoder.shape[2] % _CUDA_HIDDEN_MULTIPLE:
        padding = (0, -encoder.shape[2] % _CUDA_HIDDEN_MULTIPLE)
        encoder, predictor, weight = pad(encoder, padding), pad(predictor, padding), pad(weight, padding)
    return encoder, predictor, weight, bias


def _skip_tolerance(tensor: Tensor) -> float:
    return FLOAT64_SKIP_TOLERANCE if tensor.dtype == torch.float64 else SKIP_TOLERANCE


def _rnnt_joint_loss(
    encoder: Tensor,
    predictor: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seed: Tensor | None,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    blank: int,
    relu: bool,
    dropout: float,
    clamp: float,
    reduction: str,
    fastemit_lambda: float,
    delay_penalty: float,
    durations: list[int],
    sigma: float,
    differentiate: bool,
) -> tuple[Tensor, Tensor]:
    return rnnt_kernels(encoder).joint_loss.default(
        (encoder, predictor, weight), bias, seed, (targets, logit_lengths, target_lengths), blank, relu, dropout, clamp,
        reduction, fastemit_lambda, delay_penalty, durations, sigma, differentiate, allows_tf32(weight),
        _skip_tolerance(weight),
    )  # fmt: skip


def _fake_loss(encoder: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    _, _, _, _, targets, *_, reduction, _, _, durations, _, differentiate = others
    return fake_solution(encoder, targets, encoder.shape[1], durations, reduction, differentiate)


def _rnnt_joint_loss_backward(
    gradient: Tensor,
    cell_gradients: Tensor,
    encoder: Tensor,
    predictor: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seed: Tensor | None,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    blank: int,
    relu: bool,
    dropout: float,
    clamp: float,
    mean: bool,
    for_inputs: bool,
    for_parameters: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return rnnt_kernels(encoder).joint_gradients.default(
        gradient, cell_gradients, (encoder, predictor, weight), bias, seed, (targets, logit_lengths, target_lengths),
        blank, relu, dropout, allows_tf32(weight), mean, clamp, _skip_tolerance(weight), for_inputs, for_parameters,
    )  # fmt: skip


def _fake_gradients(
    gradient: Tensor, cell_gradients: Tensor, encoder: Tensor, predictor: Tensor, weight: Tensor, *others: Any
) -> tuple[Tensor, ...]:
    *_, for_inputs, for_parameters = others
    inputs = (encoder.shape, predictor.shape) if for_inputs else ((0,), (0,))
    parameters = (weight.shape, weight.shape[:1]) if for_parameters else ((0,), (0,))
    return tuple(weight.new_empty(shape) for shape in (*inputs, *parameters))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    save_solution(ctx, output[1], *inputs[:8])
    blank, relu, dropout, clamp, reduction = inputs[8:13]
    ctx.options = (blank, relu, dropout, clamp, reduction == "mean")


def _backward(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    wanted = ctx.needs_input_grad
    if gradient is None:
        return (None,) * len(wanted)
    gradients = backward_op(gradient, *ctx.saved_tensors, *ctx.options, any(wanted[:2]), any(wanted[2:4]))
    return tuple(gradients[index] if needed else None for index, needed in enumerate(wanted))


backward_op = define_op(_rnnt_joint_loss_backward, _fake_gradients)
joint_loss_op = define_op(_rnnt_joint_loss, _fake_loss, save=_save, backward=_backward)
