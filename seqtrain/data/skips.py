"""The rule for items that cannot be read: a few are named and skipped, and many are an error."""

import logging
import math
from collections.abc import Iterator, Sequence

from seqtrain.data.errors import InputError

log = logging.getLogger(__name__)

UNREADABLE_SHARE = 0.01


class Skips:
    """Of the `total` items of `name`, the `share` may be skipped, rounded up, but never all.

    `files` has each item's file, where items share them. One file may then cost up to half of the items.
    """

    def __init__(self, name: str, total: int, share: float = UNREADABLE_SHARE, files: Sequence[str] = ()) -> None:
        if not 0 <= share <= 1:
            raise InputError(f"data.unreadable_share must lie between 0 and 1, not {share}")
        self._name, self._total, self._files = name, total, files
        self._allowed = min(math.ceil(share * total), total - 1)
        self._allowed_in_one_file = max(self._allowed, total // 2) if share else 0
        self._items: set[int] = set()
        self._bad_files: set[str] = set()
        self._problems: set[str] = set()

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[int]:
        return iter(self._items)

    def add(self, item: int, problem: str) -> None:
        """An item counts once and a problem is logged once, however often they come up."""
        self._items.add(item)
        self._bad_files.update(self._files[item : item + 1])
        if len(self) > (self._allowed_in_one_file if len(self._bad_files) == 1 else self._allowed):
            raise InputError(
                f"{problem}\n{self._name}: {len(self):,} of {self._total:,} items cannot be read, which is too many to "
                "skip; mend them, or raise data.unreadable_share"
            )
        if problem not in self._problems:
            self._problems.add(problem)
            log.warning("%s: skipped %s", self._name, problem)
