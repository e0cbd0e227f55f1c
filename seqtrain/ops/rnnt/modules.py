"""The transducer losses as modules that hold their options."""

from collections.abc import Sequence

from torch import Tensor, nn

from seqtrain.ops.rnnt.joint import rnnt_joint_loss
from seqtrain.ops.rnnt.loss import rnnt_loss


class RNNTLoss(nn.Module):
    """`rnnt_loss` as a module, and a drop-in for `torchaudio.transforms.RNNTLoss`."""

    def __init__(
        self,
        blank: int = -1,
        clamp: float = -1.0,
        reduction: str = "mean",
        fused_log_softmax: bool = True,
        *,
        fastemit_lambda: float = 0.0,
        delay_penalty: float = 0.0,
        durations: Sequence[int] | None = None,
        sigma: float = 0.0,
        reuse_logits: bool = False,
    ) -> None:
        super().__init__()
        self.blank, self.clamp, self.reduction, self.fused_log_softmax = blank, clamp, reduction, fused_log_softmax
        self.fastemit_lambda, self.delay_penalty = fastemit_lambda, delay_penalty
        self.durations, self.sigma, self.reuse_logits = durations, sigma, reuse_logits

    def forward(self, logits: Tensor, targets: Tensor, logit_lengths: Tensor, target_lengths: Tensor) -> Tensor:
        return rnnt_loss(
            logits,
            targets,
            logit_lengths,
            target_lengths,
            self.blank,
            self.clamp,
            self.reduction,
            self.fused_log_softmax,
            fastemit_lambda=self.fastemit_lambda,
            delay_penalty=self.delay_penalty,
            durations=self.durations,
            sigma=self.sigma,
            reuse_logits=self.reuse_logits,
        )


class RNNTJointLoss(nn.Module):
    """`rnnt_joint_loss` as a module, with dropout in training mode only.

    It has no parameters: the output projection stays in the model, whose decoding needs it too.
    """

    def __init__(
        self,
        *,
        activation: str = "tanh",
        dropout: float = 0.0,
        blank: int = -1,
        reduction: str = "mean",
        clamp: float = -1.0,
        fastemit_lambda: float = 0.0,
        delay_penalty: float = 0.0,
        durations: Sequence[int] | None = None,
        sigma: float = 0.0,
    ) -> None:
        super().__init__()
        self.activation, self.dropout = activation, dropout
        self.blank, self.reduction, self.clamp = blank, reduction, clamp
        self.fastemit_lambda, self.delay_penalty = fastemit_lambda, delay_penalty
        self.durations, self.sigma = durations, sigma

    def forward(
        self,
        encoder: Tensor,
        predictor: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        logit_lengths: Tensor,
        target_lengths: Tensor,
    ) -> Tensor:
        return rnnt_joint_loss(
            encoder,
            predictor,
            weight,
            bias,
            targets,
            logit_lengths,
            target_lengths,
            activation=self.activation,
            dropout=self.dropout if self.training else 0.0,
            blank=self.blank,
            reduction=self.reduction,
            clamp=self.clamp,
            fastemit_lambda=self.fastemit_lambda,
            delay_penalty=self.delay_penalty,
            durations=self.durations,
            sigma=self.sigma,
        )
