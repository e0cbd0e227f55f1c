"""What the training loop needs from any task's data."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, Dataset

from seqtrain.data.errors import InputError
from seqtrain.data.sampler import BatchPlan, LengthBatchSampler
from seqtrain.data.sets import check_weights, consecutive_ranges, mix
from seqtrain.data.skips import UNREADABLE_SHARE

T = TypeVar("T")


class DataModule(LightningDataModule, ABC):
    """Serves the splits `train`, `val` and `test`, each a dataset of whole batches and the sampler that plans them."""

    batch_setting = "data.batch_tokens"
    """What to lower when memory runs out."""

    def __init__(
        self, workers: int, weights: Mapping[str, float] | None = None, unreadable_share: float = UNREADABLE_SHARE
    ) -> None:
        super().__init__()
        if workers < 0:
            raise InputError(f"workers cannot be negative ({workers})")
        self.workers, self.weights, self.unreadable_share = workers, weights, unreadable_share
        self.sets: dict[str, dict[str, range]] = {}
        """For each split, where the items of each of its sets lie."""
        self.datasets: dict[str, Dataset[Any]] = {}
        self.samplers: dict[str, LengthBatchSampler] = {}

    @property
    @abstractmethod
    def splits(self) -> list[str]:
        """Those that there is data for."""

    @abstractmethod
    def training_texts(self) -> Iterable[Any]:
        """The text from which to learn a tokenizer."""

    def item_name(self, split: str, index: int) -> str:
        """By which a user finds the item."""
        return f"item {index + 1}"

    def train_dataloader(self) -> DataLoader[Any]:
        return self._loader("train")

    def val_dataloader(self) -> DataLoader[Any]:
        return self._loader("val")

    def test_dataloader(self) -> DataLoader[Any]:
        return self._loader("test")

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if isinstance(batch, InputError):
            raise batch
        return batch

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

    def _loader(self, split: str) -> DataLoader[Any]:
        workers = min(self.workers, len(self.samplers[split]))
        return DataLoader(
            _ErrorsAsValues(self.datasets[split]),
            sampler=self.samplers[split],  # Lightning's set_epoch would never reach a batch_sampler
            batch_size=None,
            num_workers=workers,
            generator=torch.Generator(),  # or each pass draws from the generator that dropout uses
            persistent_workers=workers > 0,
            pin_memory=self.trainer is not None and self.trainer.strategy.root_device.type == "cuda",
        )


class _ErrorsAsValues(Dataset[Any]):
    """A DataLoader would paste a worker's traceback into the message of an error that it raises."""

    def __init__(self, dataset: Dataset[Any]) -> None:
        self.dataset = dataset

    def __getitem__(self, plan: BatchPlan) -> Any:
        try:
            return self.dataset[plan]
        except InputError as error:
            return error
