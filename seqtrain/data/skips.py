"""The rule for items that cannot be read: a few are named and skipped, and many are an error."""

import logging
import math
from collections.abc import Hashable, Iterator

from seqtrain.data.errors import InputError

log = logging.getLogger(__name__)

UNREADABLE_SHARE = 0.01


class Skips:
    """Of the `total` items of `name`, the `share` may be skipped, rounded up, but never all."""

    def __init__(self, name: str, total: int, share: float = UNREADABLE_SHARE) -> None:
        if not 0 <= share <= 1:
            raise InputError(f"data.unreadable_share must lie between 0 and 1, not {share}")
        self._name, self._total = name, total
        self._allowed = min(math.ceil(share * total), total - 1)
        self._items: set[Hashable] = set()

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._items)

    def add(self, item: Hashable, problem: str) -> None:
        """An item counts once, however often it comes up."""
        if item in self._items:
            return
        self._items.add(item)
        if len(self) > self._allowed:
            raise InputError(
                f"{problem}\n{self._name}: {len(self):,} of {self._total:,} items cannot be read, which is too many to "
                "skip; mend them, or raise data.unreadable_share"
            )
        log.warning("%s: skipped %s", self._name, problem)
