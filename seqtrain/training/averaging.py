"""An exponential moving average of a model's weights."""

import math
import sys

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
        self.decay = decay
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
        """The averages by name. Reading them walks the sparse tables."""
        self._catch_up_tables()
        return {name: self._averages[live] for name, live in self._live.items()}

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
        self._catch_up_tables()
        for live, average in self._averages.items():
            previous = live.clone()
            live.copy_(average)
            average.copy_(previous)

    def _catch_up_tables(self) -> None:
        for table in self._marks:
            self._catch_up(table, None)

    @torch.no_grad()
    def _catch_up(self, table: Tensor, rows: Tensor | None) -> None:
        """None means every row."""
        wholes = self._averages[table], table, self._marks[table]
        average, live, marks = wholes if rows is None else (whole.index_select(0, rows) for whole in wholes)
        shares = (self._log_decay - marks).expm1_().neg_().to(average.dtype)
        average.lerp_(live.to(average.dtype), shares.view(-1, *[1] * (table.ndim - 1)))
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
