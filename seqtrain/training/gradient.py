"""A step's gradient: summed over batches and ranks, divided by all their tokens, checked and clipped."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed, nn

from seqtrain.ops import average_sparse_gradients, sparse_tables
from seqtrain.ops.rowwise.clipping import gradient_values
from seqtrain.training.cluster import ranks

Costs = tuple[dict[str, Tensor], Tensor]
"""Named costs summed over a batch, of which `loss` is minimised, and the number of tokens that they cover."""

_ALIGNMENT = 64  # elements; fused optimizers are slow on a misaligned tensor
_ROW = 4096  # a norm of rows' norms keeps float32 sums short


def backpropagate(task: nn.Module, batch: Any, scale: Callable[[Tensor], Tensor] | None = None) -> Costs:
    """Add the gradient of a batch's summed loss to the parameters'."""
    costs, tokens = task(batch)
    with torch.autocast(tokens.device.type, enabled=False):
        (scale(costs["loss"]) if scale else costs["loss"]).backward()
    return {name: cost.detach() for name, cost in costs.items()}, tokens


class StepGradient:
    """The dense gradients are views of one buffer, which ends in the step's loss and its number of tokens.

    So one collective exchanges them all, a CUDA graph can add to them, and only sparse tables wait for the device.
    """

    def __init__(self, model: nn.Module) -> None:
        self._tables = sparse_tables(model)
        tables = set(self._tables)
        dense = [parameter for parameter in model.parameters() if parameter.requires_grad and parameter not in tables]
        sizes = (parameter.numel() + -parameter.numel() % _ALIGNMENT for parameter in dense)
        *starts, size = itertools.accumulate(sizes, initial=0)
        self._buffer = (dense or self._tables)[0].new_zeros(size + -size % _ROW + 2)
        self._dense, self._totals = self._buffer[:-2], self._buffer[-2:]
        self._views = {
            parameter: self._buffer.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride(), at)
            for parameter, at in zip(dense, starts, strict=True)
        }
        model.zero_grad()  # some may still be views of an earlier buffer
        self.clear()

    @property
    def loss(self) -> Tensor:
        """Summed over the step."""
        return self._totals[0]

    def clear(self) -> None:
        self._buffer.zero_()
        for table in self._tables:
            table.grad = None
        if next(iter(self._views), self._buffer).grad is None:  # `zero_grad` has dropped them all
            for parameter, view in self._views.items():
                parameter.grad = view

    def count(self, loss: Tensor, tokens: Tensor) -> None:
        """Take note of a batch whose gradient has been added."""
        self._totals += torch.stack([loss, tokens])

    def finish(self, scale: float = 1.0) -> None:
        """Make it the gradient of the mean loss, times `scale`. A loss that is not finite makes it NaN."""
        if ranks.are_connected():
            distributed.all_reduce(self._buffer)
            average_sparse_gradients(self._tables)
        loss, tokens = self._totals
        factor = scale / tokens.clamp(min=1) + 0 * loss
        self._dense.mul_(factor)
        for values in self._table_values():
            values.mul_(factor * ranks.count())

    def clip(self, limit: float, by_value: bool = False) -> Tensor:
        """Returns the norm before clipping. A limit of 0 is none."""
        tables = self._table_values()
        norms = [torch.linalg.vector_norm(part, dim=-1).flatten() for part in (self._dense.view(-1, _ROW), *tables)]
        norm = torch.linalg.vector_norm(torch.cat(norms))
        for part in (self._dense, *tables) if limit > 0 else ():
            part.clamp_(-limit, limit) if by_value else part.mul_((limit / (norm + 1e-6)).clamp_(max=1))
        return norm

    def _table_values(self) -> list[Tensor]:
        return list(itertools.chain(*gradient_values(self._tables)))


class RunningStatistics:
    """A batch norm's statistics move in the forward pass: each rank's differently, and in a bad step too."""

    def __init__(self, model: nn.Module) -> None:
        self._live = [
            buffer for name, buffer in model.named_buffers() if name.endswith(("running_mean", "running_var"))
        ]
        if self._live:
            self._settled = torch.cat(self._live)
            self._parts = self._settled.split(list(map(len, self._live)))

    def settle(self, is_good: Tensor) -> None:
        """Keep the ranks' mean change, or none if the step is skipped."""
        if not self._live:
            return
        change = torch.cat(self._live) - self._settled
        if ranks.are_connected():
            distributed.all_reduce(change)
        self._settled.add_(change.where(is_good & change.isfinite(), 0), alpha=1 / ranks.count())
        torch._foreach_copy_(self._live, self._parts)
