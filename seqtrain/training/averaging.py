"""An exponential moving average of a model's weights."""

import math
import sys
from typing import Any

import torch
from torch import Tensor, nn

from seqtrain.ops.precision import accumulation_dtype
from seqtrain.ops.rowwise.tables import coalesced_gradient, sparse_tables


class WeightAverage:
    """Covers what trains, and floating-point buffers. An update is one fused call and never waits for the device.

    Updates pass over sparse tables. While a row stands still, its average closes in on it by the product of the decays,
    so one interpolation makes up for all that it missed. That is due before the row moves: call `before_step`.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.decay, self.is_swapped = decay, False
        self._log_decay = 0.0  # of the product of all decays so far, which itself would underflow
        self._marks: dict[Tensor, Tensor] = {}  # each row's `_log_decay` when its average was last up to date
        self._averages: dict[Tensor, Tensor] = {}  # by tensor, since a tied one has several names
        self.cover(model)

    def cover(self, model: nn.Module) -> None:
        """Take in the parameters that have been unfrozen. Having stood still, each is its own average."""
        self._live = {
            name: tensor
            for name, tensor in model.state_dict(keep_vars=True).items()
            if (tensor.requires_grad if isinstance(tensor, nn.Parameter) else tensor.is_floating_point())
        }
        tables = set(_lazy_tables(model))
        for live in self._live.values():
            if live in self._averages:
                continue
            if live in tables:
                self._marks[live] = live.new_full((len(live),), self._log_decay, dtype=torch.float64)
            self._averages[live] = live.detach().to(
                accumulation_dtype(live) if live in tables else live.dtype, copy=True
            )
        self._dense = [live for live in self._averages if live not in self._marks]
        self._dense_averages = [self._averages[live] for live in self._dense]

    @property
    def weights(self) -> dict[str, Tensor]:
        """The averages by name. Sparse tables are brought up to date in a copy, so that saving changes no rounding."""
        return {
            name: self._caught_up(self._averages[live].clone(), live, self._marks[live])
            if live in self._marks
            else self._averages[live]
            for name, live in self._live.items()
        }

    def state_dict(self) -> dict[str, Any]:
        tensors = {name: (self._averages[live], self._marks.get(live)) for name, live in self._live.items()}
        return {"log_decay": self._log_decay, "tensors": tensors}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._log_decay = state["log_decay"]
        for name, (average, marks) in state["tensors"].items():
            self._averages[self._live[name]].copy_(average)
            if marks is not None:
                self._marks[self._live[name]].copy_(marks)

    def before_step(self) -> None:
        """Bring up to date the rows that have a gradient, which the optimizer is about to move."""
        for table in self._marks:
            if (gradient := coalesced_gradient(table)) is not None:
                self._catch_up(table, gradient.indices()[0] if gradient.is_sparse else None)

    @torch.no_grad()
    def update(self, step: int) -> None:
        # Early on, the average spans the last ninth of the run, and so forgets the random start.
        decay = min(self.decay, (1 + step) / (10 + step))
        self._log_decay += math.log(max(decay, sys.float_info.min))
        if self._dense:
            torch._foreach_lerp_(self._dense_averages, self._dense, 1 - decay)

    @torch.no_grad()
    def swap(self) -> None:
        """Exchange the model's weights with the averaged ones; a second call undoes it."""
        self.is_swapped = not self.is_swapped
        for table in self._marks:
            self._catch_up(table, None)
        for live, average in self._averages.items():
            previous = live.clone()
            live.copy_(average)
            average.copy_(previous)

    @torch.no_grad()
    def _caught_up(self, average: Tensor, live: Tensor, marks: Tensor) -> Tensor:
        shares = (self._log_decay - marks).expm1_().neg_().to(average.dtype)
        return average.lerp_(live.to(average.dtype), shares.view(-1, *[1] * (live.ndim - 1)))

    @torch.no_grad()
    def _catch_up(self, table: Tensor, rows: Tensor | None) -> None:
        """None means every row."""
        wholes = self._averages[table], table, self._marks[table]
        average, live, marks = wholes if rows is None else (whole.index_select(0, rows) for whole in wholes)
        self._caught_up(average, live, marks)
        if rows is None:
            marks.fill_(self._log_decay)
        else:
            self._averages[table].index_copy_(0, rows, average)
            self._marks[table].index_fill_(0, rows, self._log_decay)


def _lazy_tables(model: nn.Module) -> list[nn.Parameter]:
    """`max_norm` moves rows in the forward pass, before any gradient names them, so such a table is averaged whole."""
    shrunk = {
        getattr(module, "weight", None) for module in model.modules() if getattr(module, "max_norm", None) is not None
    }
    return [table for table in sparse_tables(model) if table not in shrunk]
