"""What the training loop needs from any task's data."""

import itertools
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, Dataset

from seqtrain.data.errors import InputError
from seqtrain.data.loader import Shares, Troubled, build_loader, deliver
from seqtrain.data.sampler import BatchPlan, LengthBatchSampler
from seqtrain.data.sets import check_weights, consecutive_ranges, mix
from seqtrain.data.skips import UNREADABLE_SHARE, Skips

T = TypeVar("T")


class Arrival(NamedTuple):
    """When a training batch came from the loader, and its size."""

    time: float
    real: float
    padded: float


class DataModule(LightningDataModule, ABC):
    """Serves the splits `train`, `val` and `test`, each a dataset of whole batches and the sampler that plans them.

    The first rank constructs it, and the others get a pickled copy.
    """

    batch_setting = "data.batch_tokens"
    """What to lower when memory runs out."""
    unit = "tokens"
    """Of `measure`."""
    last_arrival: Arrival

    def __init__(
        self, workers: int, weights: Mapping[str, float] | None = None, unreadable_share: float = UNREADABLE_SHARE
    ) -> None:
        super().__init__()
        if workers < 0:
            raise InputError(f"workers cannot be negative ({workers})")
        self.workers = min(workers, len(os.sched_getaffinity(0)))
        self.weights, self.unreadable_share = weights, unreadable_share
        self.sets: dict[str, dict[str, range]] = {}
        """For each split, where the items of each of its sets lie."""
        self.datasets: dict[str, Dataset[Any]] = {}
        self.samplers: dict[str, LengthBatchSampler] = {}
        self._done: dict[int, int] = {}
        self._skips: dict[str, Skips] = {}

    @property
    @abstractmethod
    def splits(self) -> list[str]:
        """Those that there is data for."""

    @abstractmethod
    def training_texts(self) -> Iterable[Any]:
        """The text from which to learn a tokenizer."""

    @abstractmethod
    def measure(self, batch: Any) -> tuple[float, float]:
        """A training batch's size, without and with its padding."""

    @property
    def digest(self) -> int:
        """Changes with the training items' number or lengths, and so with their order."""
        return self.samplers["train"].digest

    def item_name(self, split: str, index: int) -> str:
        """By which a user finds the item."""
        return f"item {index + 1}"

    def item_names(self, epoch: int, number: int) -> list[str]:
        """Of a training batch, counted from 0, with every rank's share."""
        plan = next(itertools.islice(self.samplers["train"].plans(epoch), number, None))
        return [self.item_name("train", index) for index in plan.indices]

    def resume_at(self, epoch: int, batches: int) -> None:
        """Start training in that epoch, after so many of its batches."""
        self._done = {epoch: batches}

    def largest_batches(self) -> Iterator[Any]:
        """This rank's shares of the training batches that need the most memory."""
        return self._read_here(map(self._shares("train").of, self.samplers["train"].largest()))

    def first_batches(self, count: int) -> Iterator[Any]:
        """Of training, and whole."""
        return self._read_here(itertools.islice(self.samplers["train"], count))

    def skipped(self, split: str) -> Skips:
        """The items that this rank could not read."""
        total = sum(map(len, self.sets[split].values()))
        return self._skips.setdefault(split, Skips(split, total, self.unreadable_share))

    def train_dataloader(self) -> DataLoader[Any]:
        return self._loader("train")

    def val_dataloader(self) -> DataLoader[Any]:
        return self._loader("val")

    def test_dataloader(self) -> DataLoader[Any]:
        return self._loader("test")

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        assert self.trainer is not None
        now = time.perf_counter()
        batch = self._unpack("train" if self.trainer.training else "test" if self.trainer.testing else "val", batch)
        if self.trainer.training:
            self.last_arrival = Arrival(now, *(self.measure(batch) if batch else (0, 0)))
        return batch

    def _read_here(self, plans: Iterable[BatchPlan]) -> Iterator[Any]:
        return filter(None, (self._unpack("train", deliver(self.datasets["train"], plan)) for plan in plans))

    def _unpack(self, split: str, delivery: Any) -> Any:
        if not isinstance(delivery, Troubled):
            return delivery
        if delivery.error:
            raise delivery.error
        for index, problem in delivery.unreadable.items():
            self.skipped(split).add(index, problem)
        return delivery.batch

    def _join(self, split: str, sets: Mapping[str, Sequence[T]]) -> list[T]:
        self.sets[split] = consecutive_ranges({name: len(items) for name, items in sets.items()})
        return [item for items in sets.values() for item in items]

    def _epoch_items(self, lengths: Sequence[float] | np.ndarray, usable: np.ndarray | None = None) -> np.ndarray:
        """The `usable` training items, by default all, with the repeats that `weights` ask for."""
        usable = np.arange(len(lengths)) if usable is None else usable
        if self.weights is None:
            return usable
        check_weights(self.weights, self.sets["train"])
        return mix(self.sets["train"], self.weights, np.asarray(lengths), usable)

    def _shares(self, split: str) -> Shares:
        rank, ranks = (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)
        return Shares(self.samplers[split], rank, ranks, self._done if split == "train" else {})

    def _loader(self, split: str) -> DataLoader[Any]:
        on_gpu = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        return build_loader(self.datasets[split], self._shares(split), self.workers, pin_memory=on_gpu)
