"""Gives each rank its share of every batch, read by worker processes."""

import itertools
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from seqtrain.data.errors import InputError, UnreadableItem
from seqtrain.data.sampler import BatchPlan, LengthBatchSampler

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
NO_ITEMS = ()
"""The share of a rank for which a batch has nothing."""


class Troubled(NamedTuple):
    """Errors travel as values, since a DataLoader would paste a worker's traceback into their messages."""

    batch: Any
    unreadable: dict[int, str]
    error: InputError | None = None


def deliver(dataset: Dataset[Any], plan: BatchPlan) -> Any:
    """The batch, or else a `Troubled` one, without the items that cannot be read."""
    unreadable: dict[int, str] = {}
    while True:
        indices = [index for index in plan.indices if index not in unreadable]
        try:
            batch = dataset[plan._replace(indices=indices)] if indices else NO_ITEMS
            return Troubled(batch, unreadable) if unreadable else batch
        except UnreadableItem as error:
            unreadable[error.index] = str(error)
        except InputError as error:
            return Troubled(NO_ITEMS, unreadable, error)


class Shares(Sampler[BatchPlan]):
    """The batches are the same for any number of ranks. A batch's items are of similar length, and are dealt out.

    `done` maps an epoch to the number of its batches that a resumed run has behind it.
    """

    def __init__(self, batches: LengthBatchSampler, rank: int, ranks: int, done: dict[int, int]) -> None:
        self._batches, self._rank, self._ranks, self._done = batches, rank, ranks, done
        self._epoch = max(done, default=0)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def of(self, plan: BatchPlan) -> BatchPlan:
        return plan._replace(indices=plan.indices[self._rank :: self._ranks])

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[BatchPlan]:
        return map(self.of, itertools.islice(self._batches.plans(self._epoch), self._done.get(self._epoch, 0), None))


def build_loader(dataset: Dataset[Any], shares: Shares, workers: int, pin_memory: bool) -> DataLoader[Any]:
    workers = min(workers, len(shares))
    return DataLoader(
        _Deliveries(dataset),
        sampler=shares,  # Lightning's set_epoch would never reach a batch_sampler
        batch_size=None,
        num_workers=workers,
        worker_init_fn=_obey_parent_alone,
        generator=torch.Generator(),  # or each pass draws from the generator that dropout uses
        persistent_workers=workers > 0,
        pin_memory=pin_memory,
    )


class _Deliveries(Dataset[Any]):
    def __init__(self, dataset: Dataset[Any]) -> None:
        self._dataset = dataset

    def __getitem__(self, plan: BatchPlan) -> Any:
        return deliver(self._dataset, plan)


def _obey_parent_alone(worker: int) -> None:
    """A terminal or a scheduler signals every process of a job. A worker that died of it would prevent the save."""

    def wait() -> None:
        while signal.sigwaitinfo(STOP_SIGNALS).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    threading.Thread(target=wait, daemon=True).start()
