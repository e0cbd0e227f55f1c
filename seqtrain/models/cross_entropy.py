"""The cost of predicted labels, summed over a batch."""

import torch
from torch import Tensor


def cross_entropies(
    logits: Tensor, labels: Tensor, real: Tensor, smoothing: float, consistency_weight: float
) -> tuple[Tensor, Tensor]:
    """The negative log-likelihood, and the cross-entropy against smoothed labels.

    With a `consistency_weight` the batch holds each sequence twice, in its two halves, and each copy's target also has
    that much of the other's prediction. To first order this is the gradient of R-Drop (Liang et al., 2021).
    """
    # Log-probabilities lose no more in 16 bits than the logits have, and passes over them are much of a step.
    with torch.autocast(logits.device.type, enabled=False):
        log_probabilities = logits.log_softmax(-1)
    wide = torch.promote_types(logits.dtype, torch.float32)
    with torch.no_grad():
        uniform = smoothing / logits.shape[-1]
        if consistency_weight:
            wanted = torch.empty_like(logits)
            for own, other in zip(wanted.chunk(2), reversed(log_probabilities.chunk(2)), strict=True):
                torch.exp(other, out=own)
            torch.add(torch.tensor(uniform), wanted, alpha=consistency_weight, out=wanted)
        else:
            wanted = torch.full_like(logits, uniform)
        wanted.scatter_(-1, labels[..., None], wanted.gather(-1, labels[..., None]) + (1 - smoothing))
        likelihood = (log_probabilities.gather(-1, labels[..., None])[..., 0].to(wide) * real).sum()
    return -likelihood, -((wanted * log_probabilities).sum(-1).to(wide) * real).sum()


def padded_classes(vocab_size: int) -> int:
    """The width of the logits of the labels and one more, which tensor cores need to be a multiple of 8."""
    return vocab_size + 8 - vocab_size % 8
