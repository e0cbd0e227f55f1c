"""Which keys each query attends to."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from seqtrain.ops.attention.tables import GROUP, step_tables
from seqtrain.ops.checks import check_mask
from seqtrain.ops.device_tables import CPU, DeviceTables

RULES = ("fixed", "strided", "window")  # the kinds that sizes alone describe
KINDS = (*RULES, "blocks")  # as csrc/kernels.h numbers them
LONGEST = 2**28  # the kernels count positions in 32 bits


@dataclass(frozen=True, eq=False, repr=False)
class AttentionPattern:
    """Made by `fixed`, `strided`, `window` or `from_blocks`. It cannot be changed, so layers may share one.

    In a causal pattern a query sees no later position, and the last query has the last key's position.
    """

    kind: str
    size: int
    """The block, the stride or the window."""
    summary: int = 0
    causal: bool = True
    _blocks: Tensor | None = None
    _tables: DeviceTables | None = None

    def __post_init__(self) -> None:
        is_rule = self.kind in RULES and self.causal and self._tables is None
        if not is_rule and (self.kind != "blocks" or self._tables is None):
            raise ValueError("make an AttentionPattern with its method fixed, strided, window or from_blocks")
        _check_size({"fixed": "block", "strided": "stride"}.get(self.kind, "size"), self.size)
        _check_size("summary", self.summary, 0, self.size)

    @classmethod
    def fixed(cls, block: int = 128, summary: int = 32) -> "AttentionPattern":
        """The query's own block, and the last `summary` positions of every earlier block."""
        return cls("fixed", block, summary)

    @classmethod
    def strided(cls, stride: int = 128) -> "AttentionPattern":
        """The last `stride` positions, the query's own among them, and every position a multiple of `stride` back."""
        return cls("strided", stride)

    @classmethod
    def window(cls, size: int) -> "AttentionPattern":
        """The last `size` positions, the query's own among them."""
        return cls("window", size)

    @classmethod
    def from_blocks(cls, mask: Tensor, block_size: int, causal: bool = False) -> "AttentionPattern":
        """Any layout of square blocks.

        Args:
            mask: bool ([heads,] q_blocks, k_blocks), True where a block of queries sees a block of keys. It has a row
                and a column for each block of the inputs, of which the last may be partial. A square, causal mask
                describes positions instead, so it also serves shorter sequences and cached decoding.
            block_size: a multiple of 16.
            causal: whether later positions are hidden too.
        """
        check_mask(mask)
        if mask.dim() not in (2, 3) or mask.numel() == 0:
            raise ValueError(f"mask must be ([heads,] q_blocks, k_blocks) and not empty, got shape {tuple(mask.shape)}")
        _check_size("block_size", block_size, GROUP, LONGEST // max(mask.shape[-2:]))
        if block_size % GROUP:
            raise ValueError(f"block_size must be a multiple of {GROUP}, got {block_size}")
        with torch.inference_mode(False):
            own = mask.to(CPU, copy=True).reshape(-1, *mask.shape[-2:])
            tables = DeviceTables(*step_tables(own, block_size, bool(causal) and own.shape[1] == own.shape[2]))
        return cls("blocks", block_size, 0, bool(causal), own, tables)

    @property
    def blocks(self) -> Tensor:
        """A (heads or 1, q_blocks, k_blocks) copy of the mask that `from_blocks` was given, on the CPU."""
        if self._blocks is None:
            raise AttributeError(f"{self} has no mask of blocks")
        return self._blocks.clone()

    def describes_positions(self, queries: int, keys: int) -> bool:
        """Whether a query's position picks its row of the mask of blocks, rather than its number among the queries."""
        is_square = self._blocks is not None and self._blocks.shape[1] == self._blocks.shape[2]
        return is_square and self.causal and queries <= keys

    def check_fits(self, heads: int, queries: int, keys: int) -> None:
        if max(queries, keys) > LONGEST:
            raise ValueError(f"q and k may have at most {LONGEST} positions, got {queries} and {keys}")
        if self._blocks is None:
            return
        own_heads, rows, columns = self._blocks.shape
        if own_heads != 1 and own_heads != heads:
            raise ValueError(f"pattern has a mask for {own_heads} heads, but q has {heads}")
        needed = (queries + self.size - 1) // self.size, (keys + self.size - 1) // self.size
        if not (needed[1] <= columns if self.describes_positions(queries, keys) else needed == (rows, columns)):
            raise ValueError(
                f"pattern has {rows} x {columns} blocks of {self.size}, "
                f"but {queries} queries and {keys} keys need {needed[0]} x {needed[1]}"
            )

    def tables(self, device: torch.device) -> tuple[Tensor | None, ...]:
        """What the kernels read of a mask of blocks. Only the first call for a device copies anything."""
        return (None, None, None) if self._tables is None else self._tables.on(device)

    def _recipe(self) -> tuple[str, tuple[Any, ...]]:
        if self._blocks is not None:
            return "from_blocks", (self._blocks, self.size, self.causal)
        return self.kind, (self.size, self.summary) if self.kind == "fixed" else (self.size,)

    def __repr__(self) -> str:
        name, arguments = self._recipe()
        shown = (f"<mask {tuple(value.shape)}>" if isinstance(value, Tensor) else str(value) for value in arguments)
        return f"AttentionPattern.{name}({', '.join(shown)})"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, AttentionPattern) or repr(self) != repr(other):
            return False
        return self._blocks is None or self._blocks.equal(other.blocks)

    def __hash__(self) -> int:
        return hash((self.kind, self.size, self.summary, self.causal))

    def __deepcopy__(self, _: Any) -> "AttentionPattern":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        name, arguments = self._recipe()
        return getattr(type(self), name), arguments


def check_pattern(pattern: AttentionPattern) -> None:
    if not isinstance(pattern, AttentionPattern):
        raise TypeError(f"pattern must be an AttentionPattern, got {type(pattern)}")


def _check_size(name: str, value: int, lowest: int = 1, highest: int = LONGEST) -> None:
    if not isinstance(value, int) or not lowest <= value <= highest:
        raise ValueError(f"{name} must be an integer from {lowest} to {highest}, got {value!r}")
