"""The joint network. Training and alignment go through the fused ops, so only search ever sees logits."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from seqtrain import ops
from seqtrain.models.checks import check_counts, check_rates

_ACTIVATIONS = {"tanh": torch.tanh, "relu": torch.relu}


class Joint(nn.Module):
    """logits = output(activation(encoder + predictor)): the labels, the blank, then any TDT durations.

    Every method takes inputs that went through `encoder_projection` and `predictor_projection`.
    """

    def __init__(
        self,
        encoder_dim: int,
        predictor_dim: int,
        blank: int,
        *,
        dim: int,
        activation: Literal["tanh", "relu"] = "tanh",
        dropout: float = 0.0,
        durations: Sequence[int] | None = None,
        sigma: float = 0.0,
    ) -> None:
        super().__init__()
        check_counts(dim=dim)
        if activation not in _ACTIVATIONS:
            raise ValueError(f"the joint's activation must be tanh or relu, not {activation!r}")
        check_rates(**{"joint.dropout": dropout})
        if durations and (list(durations) != sorted(set(durations)) or durations[0] < 0 or durations[-1] < 1):
            raise ValueError(f"durations must rise from 0 or more to at least 1, as [0,1,2,3,4] does, not {durations}")
        if sigma and not durations:
            raise ValueError("sigma belongs to token-and-duration transducers: set durations too")
        self.blank, self.activation, self.dropout, self.sigma = blank, activation, dropout, sigma
        self.durations = tuple(durations) if durations else None
        self.encoder_projection = nn.Linear(encoder_dim, dim)
        self.predictor_projection = nn.Linear(predictor_dim, dim)
        self.output = nn.Linear(dim, blank + 1 + len(durations or ()))

    def forward(self, encoder: Tensor, predictor: Tensor) -> tuple[Tensor, Tensor]:
        """Token logits and duration logits (none for an RNN-T) of inputs that broadcast, without dropout."""
        logits = self.output(_ACTIVATIONS[self.activation](encoder + predictor))
        return logits[..., : self.blank + 1], logits[..., self.blank + 1 :]

    def costs(
        self,
        encoder: Tensor,
        predictor: Tensor,
        targets: Tensor,
        frame_counts: Tensor,
        target_lengths: Tensor,
        *,
        fastemit_lambda: float = 0.0,
        delay_penalty: float = 0.0,
    ) -> Tensor:
        """Each transcript's negative log-likelihood: (B,), or (B, N) for targets (B, N, U)."""
        return ops.rnnt_joint_loss(
            encoder,
            predictor,
            self.output.weight,
            self.output.bias,
            targets,
            frame_counts,
            target_lengths,
            activation=self.activation,
            dropout=self.dropout if self.training else 0.0,
            reduction="none",
            fastemit_lambda=fastemit_lambda,
            delay_penalty=delay_penalty,
            durations=self.durations,
            sigma=self.sigma,
        )

    def align(
        self, encoder: Tensor, predictor: Tensor, targets: Tensor, frame_counts: Tensor, target_lengths: Tensor
    ) -> Tensor:
        """Each label's frame on the best path, (B, U); -1 on padding and where there is no path."""
        inputs = (encoder, predictor, self.output.weight, self.output.bias, targets, frame_counts, target_lengths)
        return ops.rnnt_joint_align(*inputs, activation=self.activation, durations=self.durations, sigma=self.sigma)
