"""Which blocks of a weight matrix are stored."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from seqtrain.ops.block_sparse.tables import gradient_tiles, summed_areas
from seqtrain.ops.checks import check_mask
from seqtrain.ops.device_tables import CPU, DeviceTables

BLOCK_SIZES = (8, 16, 32, 64, 128)

_LARGEST_COUNT = 2**30  # of features and of blocks, which the kernels number in 32 bits


@dataclass(frozen=True, init=False, eq=False)
class BlockLayout:
    """The places of a weight's blocks. It cannot be changed, so layers and devices may share one.

    Args:
        mask: bool (out_features / block_size, in_features / block_size), True where a block is stored.
        block_size: 8, 16, 32, 64 or 128.
    """

    out_features: int
    in_features: int
    block_size: int
    blocks: int
    _mask: Tensor = field(repr=False)
    _tables: DeviceTables = field(repr=False)

    def __init__(self, mask: Tensor, block_size: int) -> None:
        _check_block_size(block_size)
        check_mask(mask)
        if mask.dim() != 2 or mask.numel() == 0:
            raise ValueError(f"mask must be 2-D with at least one row and column, got shape {tuple(mask.shape)}")
        if max(mask.numel(), max(mask.shape) * block_size) > _LARGEST_COUNT:
            raise ValueError(
                f"mask may cover at most {_LARGEST_COUNT} blocks and features, "
                f"got shape {tuple(mask.shape)} with blocks of {block_size}"
            )
        with torch.inference_mode(False):
            own = mask.to(CPU, copy=True, memory_format=torch.contiguous_format)
            tables = DeviceTables(summed_areas(own), gradient_tiles(own, block_size))
        vars(self).update(
            out_features=own.shape[0] * block_size,
            in_features=own.shape[1] * block_size,
            block_size=block_size,
            blocks=int(own.sum()),
            _mask=own,
            _tables=tables,
        )

    @classmethod
    def random(
        cls, in_features: int, out_features: int, block_size: int, density: float, *, seed: int = 0
    ) -> "BlockLayout":
        """A share `density` of the blocks, but at least one in each row, drawn without the global generator."""
        rows, columns = mask_shape(in_features, out_features, block_size)
        generator = torch.Generator().manual_seed(seed)
        scores = torch.rand(rows, columns, generator=generator, device=CPU)
        scores.scatter_(1, scores.argmax(1, keepdim=True), torch.inf)
        return cls.of_highest(scores, block_size, density, at_least=rows)

    @classmethod
    def banded(cls, in_features: int, out_features: int, block_size: int, width: int) -> "BlockLayout":
        """`width` adjacent blocks in each row, centred on the corner-to-corner diagonal as far as the edges allow."""
        rows, columns = mask_shape(in_features, out_features, block_size)
        if not 1 <= width <= columns or width % 1:
            raise ValueError(f"width must be a whole number from 1 to {columns}, the blocks in a row, got {width}")
        centres = (torch.arange(rows, dtype=torch.float64, device=CPU) + 0.5) * columns / rows
        starts = (centres - (width - 1) / 2).floor().clamp(0, columns - width)
        offsets = torch.arange(columns, device=CPU) - starts[:, None]
        return cls((offsets >= 0) & (offsets < width), block_size)

    @classmethod
    def of_highest(cls, scores: Tensor, block_size: int, density: float, *, at_least: int = 0) -> "BlockLayout":
        """The share `density` of the blocks that score highest, or `at_least` of them. `scores` has a mask's shape."""
        if not 0 <= density <= 1:
            raise ValueError(f"density must be from 0 to 1, got {density}")
        count = max(round(density * scores.numel()), at_least)
        best = scores.flatten().argsort(descending=True, stable=True)[:count]
        return cls(
            scores.new_zeros(scores.numel(), dtype=torch.bool).index_fill(0, best, True).view_as(scores), block_size
        )

    @property
    def mask(self) -> Tensor:
        """A copy, on the CPU."""
        return self._mask.clone()

    @property
    def density(self) -> float:
        return self.blocks / self._mask.numel()

    @property
    def weight_shape(self) -> tuple[int, int, int]:
        return self.blocks, self.block_size, self.block_size

    def to_dense(self, weight: Tensor) -> Tensor:
        """The (out_features, in_features) matrix that holds the blocks of `weight`, and zeros elsewhere."""
        self.check_weight("weight", weight)
        grid = weight.new_zeros(*self._mask.shape, self.block_size, self.block_size)
        grid[self._mask] = weight
        return grid.transpose(1, 2).reshape(self.out_features, self.in_features)

    def from_dense(self, matrix: Tensor) -> Tensor:
        """The stored blocks of an (out_features, in_features) matrix."""
        self.check_shape("matrix", matrix, (self.out_features, self.in_features))
        return block_grid(matrix, self.block_size)[self._mask].contiguous()

    def check_weight(self, name: str, tensor: Tensor) -> None:
        self.check_shape(name, tensor, self.weight_shape)

    def check_shape(self, name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
        if tensor.shape != shape:
            raise ValueError(f"{name} must have shape {shape} to match the layout, got {tuple(tensor.shape)}")

    def tables(self, device: torch.device) -> tuple[Tensor, ...]:
        """What the kernels read. Only the first call for a device copies anything."""
        return self._tables.on(device)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BlockLayout) and self.block_size == other.block_size and self._mask.equal(other._mask)

    def __hash__(self) -> int:
        return hash((self.out_features, self.in_features, self.block_size, self.blocks))

    def __deepcopy__(self, _: Any) -> "BlockLayout":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._mask, self.block_size)


def mask_shape(in_features: int, out_features: int, block_size: int) -> tuple[int, int]:
    _check_block_size(block_size)
    for name, features in (("in_features", in_features), ("out_features", out_features)):
        if features <= 0 or features % block_size:
            raise ValueError(f"{name} must be a positive multiple of the block size, {block_size}, got {features}")
    return out_features // block_size, in_features // block_size


def block_grid(matrix: Tensor, block_size: int) -> Tensor:
    """A (rows, columns, block_size, block_size) view of an (out_features, in_features) matrix."""
    rows, columns = mask_shape(matrix.shape[1], matrix.shape[0], block_size)
    return matrix.view(rows, block_size, columns, block_size).transpose(1, 2)


def _check_block_size(block_size: int) -> None:
    if not isinstance(block_size, int) or block_size not in BLOCK_SIZES:
        raise ValueError(f"block_size must be 8, 16, 32, 64 or 128, got {block_size!r}")
