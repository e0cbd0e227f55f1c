"""`torch.nn.Linear` for a weight that is stored as blocks."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from seqtrain.ops.block_sparse.checks import check_layout
from seqtrain.ops.block_sparse.function import block_sparse_linear
from seqtrain.ops.block_sparse.layout import BlockLayout, block_grid
from seqtrain.ops.block_sparse.reference import gated as apply_gate
from seqtrain.ops.precision import accumulation_dtype


class BlockSparseLinear(nn.Module):
    """`block_sparse_linear` as a module. Its state dict holds the layout's `mask` beside the parameters.

    `compact`, and loading a state dict with another number of blocks, replace `weight` and `gate` by new parameters,
    so make the optimizer afterwards.
    """

    bias: nn.Parameter | None
    gate: nn.Parameter | None

    def __init__(
        self,
        layout: BlockLayout,
        bias: bool = True,
        *,
        gated: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_layout(layout)
        self.in_features, self.out_features = layout.in_features, layout.out_features
        self.weight = nn.Parameter(torch.empty(layout.weight_shape, device=device, dtype=dtype))
        self.register_parameter("bias", nn.Parameter(self.weight.new_empty(self.out_features)) if bias else None)
        self.register_parameter("gate", nn.Parameter(self.weight.new_empty(layout.blocks)) if gated else None)
        self._set_layout(layout)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """As `nn.Linear` does, but with the number of inputs that each row really has. Gates start at 1."""
        blocks_per_row, size = self.layout.mask.sum(1), self.layout.block_size
        bounds = (size * blocks_per_row).rsqrt().masked_fill(blocks_per_row == 0, 0)
        self.weight.uniform_(-1, 1).mul_(bounds.repeat_interleave(blocks_per_row).to(self.weight)[:, None, None])
        if self.bias is not None:
            self.bias.uniform_(-1, 1).mul_(bounds.repeat_interleave(size).to(self.bias))
        if self.gate is not None:
            self.gate.fill_(1)

    def forward(self, x: Tensor) -> Tensor:
        return block_sparse_linear(x, self.weight, self.layout, self.bias, gate=self.gate)

    @classmethod
    @torch.no_grad()
    def from_dense(cls, linear: nn.Linear, block_size: int, density: float, *, gated: bool = False) -> Self:
        """A copy of `linear` that keeps the share `density` of its blocks with the largest norms."""
        matrix = linear.weight
        layout = BlockLayout.of_highest(_norms(block_grid(matrix, block_size)), block_size, density)
        layer = cls(layout, linear.bias is not None, gated=gated, device=matrix.device, dtype=matrix.dtype)
        layer.weight.copy_(layout.from_dense(matrix))
        if layer.bias is not None:
            layer.bias.copy_(linear.bias)
        return layer

    @torch.no_grad()
    def to_dense(self) -> nn.Linear:
        """A new `nn.Linear` that computes the same."""
        linear = nn.Linear(self.in_features, self.out_features, self.bias is not None, device="meta")
        linear.weight = nn.Parameter(self.layout.to_dense(apply_gate(self.weight, self.gate).to(self.weight)))
        if self.bias is not None:
            linear.bias = nn.Parameter(self.bias.clone())
        return linear

    @torch.no_grad()
    def prune(self, density: float) -> None:
        """Zeroes the gates of the blocks of least gated norm, until a share `density` of the whole matrix is left."""
        gate, mask = self._required_gate("prune"), self.layout.mask
        norms = (_norms(self.weight) * gate.abs()).cpu()
        scores = norms.new_full(mask.shape, -1).masked_scatter(mask, norms)
        kept = BlockLayout.of_highest(scores, self.layout.block_size, density).mask[mask]
        gate.masked_fill_(~kept.to(gate.device), 0)

    @torch.no_grad()
    def compact(self) -> Tensor:
        """Drops the blocks whose gate is zero. Returns which of the old blocks remain, as a bool tensor."""
        kept, mask = self._required_gate("compact") != 0, self.layout.mask
        self._replace_blocks(lambda parameter: parameter[kept])
        self._set_layout(BlockLayout(mask.masked_scatter(mask, kept.cpu()), self.layout.block_size))
        return kept

    def extra_repr(self) -> str:
        return f"{self.layout}, bias={self.bias is not None}, gated={self.gate is not None}"

    def _required_gate(self, method: str) -> Tensor:
        if self.gate is None:
            raise ValueError(f"{method} needs a layer that was made with gated=True")
        return self.gate

    def _replace_blocks(self, replace: Callable[[Tensor], Tensor]) -> None:
        for name in ("weight", "gate"):
            if (parameter := getattr(self, name)) is not None:
                setattr(self, name, nn.Parameter(replace(parameter), parameter.requires_grad))

    def _set_layout(self, layout: BlockLayout) -> None:
        self.layout = layout
        layout.tables(self.weight.device)  # now, so that even the first call can be compiled or captured as it stands

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)
        self._set_layout(self.layout)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "mask"] = self.layout.mask

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        *_, missing_keys, _, errors = others
        layout = self.layout
        if (mask := state_dict.pop(prefix + "mask", None)) is None:
            missing_keys.append(prefix + "mask")
        else:
            try:
                layout = self._saved_layout(mask, state_dict, prefix)
            except (TypeError, ValueError) as error:
                errors.append(f"cannot load {prefix}mask: {error}")
                return
        if layout.weight_shape != self.weight.shape:
            # Ones are right for gates that the state dict lacks.
            self._replace_blocks(lambda parameter: parameter.new_ones(layout.weight_shape[: parameter.dim()]))
        super()._load_from_state_dict(state_dict, prefix, *others)
        self._set_layout(layout)

    def _saved_layout(self, mask: Tensor, state_dict: dict[str, Any], prefix: str) -> BlockLayout:
        weight = state_dict.get(prefix + "weight")
        layout = BlockLayout(mask, self.layout.block_size if weight is None else weight.shape[-1])
        if layout == self.layout:
            return self.layout  # whose tables a CUDA graph may be reading
        if (layout.in_features, layout.out_features) != (self.in_features, self.out_features):
            raise ValueError(f"it describes {layout}, whose features differ from those of {self.layout}")
        if weight is None:
            raise ValueError("it differs from the layer's, and comes without a weight")
        layout.check_weight("weight", weight)
        return layout


def _norms(blocks: Tensor) -> Tensor:
    return torch.linalg.vector_norm(blocks, dim=(-2, -1), dtype=accumulation_dtype(blocks))
