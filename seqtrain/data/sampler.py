"""Batches of items of similar length, for any task."""

import math
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch.utils.data import Sampler

from seqtrain.data.errors import InputError


class BatchPlan(NamedTuple):
    indices: list[int]
    seed: int
    """For the batch's augmentation, which then does not depend on which worker builds it."""


class LengthBatchSampler(Sampler[BatchPlan]):
    """Batches whose size times longest length is within `budget`, of up to `most_items`; a longer item is alone.

    Items fall into at most `buckets` ranges of length, each with its own batch size. An epoch holds every item
    `repeat` times and always has the same number of batches. With a `seed` it is shuffled, as a function of the seed
    and the epoch alone, so any position in a run can be found again. `among` lists the items to use, and may
    repeat some.
    """

    def __init__(
        self,
        lengths: Sequence[float] | np.ndarray,
        budget: float,
        *,
        most_items: float = math.inf,
        among: np.ndarray | None = None,
        buckets: int = 30,
        repeat: int = 1,
        seed: int | None = None,
    ) -> None:
        sizes_asked = {"the batch size": min(budget, most_items), "buckets": buckets, "repeat": repeat}
        for name, value in sizes_asked.items():
            if not value > 0:
                raise InputError(f"{name} must be positive, not {value}")
        if seed is not None and seed < 0:
            raise InputError(f"the data's seed cannot be negative ({seed})")
        self.repeat, self.seed = repeat, seed
        sizes = np.asarray(lengths, dtype=np.float64)
        among = np.arange(len(sizes)) if among is None else among
        order = among[np.argsort(sizes[among], kind="stable")]
        # Buckets hold equal shares of the total length, and no less than about a batch each.
        total = sizes[order].sum()
        buckets = min(buckets, math.ceil(repeat * max(total / budget, len(order) / most_items)))
        edges = np.searchsorted(sizes[order].cumsum(), np.linspace(0, total, buckets + 1)[1:-1], side="right")
        self._buckets = [members for members in np.split(order, edges) if len(members)]
        self._batch_counts = [
            math.ceil(repeat * len(members) / min(most_items, max(1, budget // max(sizes[members[-1]], 1e-9))))
            for members in self._buckets
        ]
        self._longest = sizes[[members[-1] for members in self._buckets]]
        self.digest = zlib.crc32(sizes[order].tobytes() + order.tobytes())
        """Of the items and their lengths."""

    def __len__(self) -> int:
        return sum(self._batch_counts)

    def __iter__(self) -> Iterator[BatchPlan]:
        return self.plans(0)

    def plans(self, epoch: int) -> Iterator[BatchPlan]:
        rng = np.random.default_rng([self.seed or 0, epoch])

        def arrange(items: np.ndarray) -> np.ndarray:
            return items if self.seed is None else rng.permutation(items)

        batches = []
        for members, count in zip(self._buckets, self._batch_counts, strict=True):
            batches += np.array_split(np.concatenate([arrange(members) for _ in range(self.repeat)]), count)
        for position in arrange(np.arange(len(batches))):
            yield BatchPlan(batches[position].tolist(), int(rng.integers(1 << 63)))

    @property
    def batch_sizes(self) -> np.ndarray:
        """The most items in a batch of each bucket."""
        return -(-self.repeat * np.array(list(map(len, self._buckets))) // self._batch_counts)

    def largest(self) -> list[BatchPlan]:
        """The worst cases for memory: the longest items that can share a batch, and the batch of most padded length."""
        sizes = self.batch_sizes
        buckets = dict.fromkeys([len(sizes) - 1, int(np.argmax(sizes * self._longest))])
        return [BatchPlan(np.resize(self._buckets[bucket][::-1], sizes[bucket]).tolist(), 0) for bucket in buckets]
