"""Checks of the block-sparse ops' tensors against their layout."""

from torch import Tensor

from seqtrain.ops.block_sparse.layout import BlockLayout
from seqtrain.ops.checks import check_device, check_floating


def check_layout(layout: BlockLayout) -> None:
    if not isinstance(layout, BlockLayout):
        raise TypeError(f"layout must be a BlockLayout, got {type(layout).__name__}")


def check_features(name: str, tensor: Tensor, features: int) -> None:
    if tensor.dim() == 0 or tensor.shape[-1] != features:
        raise ValueError(f"{name} must have shape (..., {features}) to match the layout, got {tuple(tensor.shape)}")


def check_gate(gate: Tensor, layout: BlockLayout, source_name: str, source: Tensor) -> None:
    check_floating("gate", gate)
    check_device("gate", gate, source_name, source)
    layout.check_shape("gate", gate, (layout.blocks,))
