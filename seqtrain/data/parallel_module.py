"""The data of a translation run."""

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from seqtrain.data.errors import InputError
from seqtrain.data.labels import LabelRows
from seqtrain.data.module import DataModule
from seqtrain.data.parallel_text import Pair, Pairs, read_pairs
from seqtrain.data.sampler import BatchPlan, LengthBatchSampler
from seqtrain.data.sets import named_sets
from seqtrain.data.sources import Sets, Sources, source_names
from seqtrain.data.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_ROW_MULTIPLE = 8
_TOKENIZER_BYTES = 16_000_000


class ParallelBatch(NamedTuple):
    source: Tensor
    target: Tensor
    target_lengths: Tensor
    """With the end label. A row that only pads the batch has 0."""
    indices: Tensor
    """Each pair's position in its corpus."""


class ParallelDataset(Dataset[ParallelBatch]):
    """Both sides of a batch have one width. With `few_shapes`, its rows and width are rounded up."""

    def __init__(self, pairs: Sequence[Pair], tokenizer: Tokenizer, few_shapes: bool) -> None:
        self.sources, self.targets = (LabelRows(tokenizer, (pair[side] for pair in pairs)) for side in (0, 1))
        self.widths = np.maximum(self.sources.lengths, self.targets.lengths)
        self._row_multiple = _ROW_MULTIPLE if few_shapes else 1
        if few_shapes:  # by under an eighth
            self.widths += -self.widths % 2 ** np.log2(self.widths / 8).clip(0).astype(int)

    def __getitem__(self, plan: BatchPlan) -> ParallelBatch:
        count = len(plan.indices)
        indices = np.pad(plan.indices, (0, -count % self._row_multiple), mode="edge")
        width = self.widths[indices].max()
        target = self.targets.padded(indices, width)
        target[count:] = target[0, -1]
        lengths = torch.from_numpy(self.targets.lengths[indices])
        lengths[count:] = 0
        return ParallelBatch(self.sources.padded(indices, width), target, lengths, torch.from_numpy(indices))


class ParallelData(DataModule):
    """Holds each split in memory. See `conf/data/parallel.yaml`."""

    def __init__(
        self,
        *,
        train: Sets | None = None,
        val: Sets | None = None,
        test: Sets | None = None,
        weights: Mapping[str, float] | None = None,
        source: str | None = None,
        target: str | None = None,
        batch_tokens: int = 8192,
        buckets: int = 30,
        repeat: int = 1,
        max_length: int = 256,
        workers: int = 0,
        seed: int = 0,
    ) -> None:
        super().__init__(workers, weights)
        self.source, self.target, self.batch_tokens, self.max_length = source, target, batch_tokens, max_length
        self._shuffling = {"buckets": buckets, "repeat": repeat, "seed": seed}
        named = {"train": train, "val": val, "test": test}
        self._sizes: dict[str, list[tuple[str, int]]] = {split: [] for split in named}
        self.pairs = {
            split: Pairs(self._join(split, {name: self._pool(split, part) for name, part in named_sets(sets).items()}))
            for split, sets in named.items()
            if sets
        }
        for split, pairs in self.pairs.items():
            log.info("%s: %d sentence pairs", split, len(pairs))

    def read(self, source: str) -> list[Pair]:
        """The pairs of one name in a split's setting. A subclass may read another format."""
        return read_pairs(source, self.source, self.target)

    @property
    def splits(self) -> list[str]:
        return list(self.pairs)

    def training_texts(self) -> list[str]:
        """All of a small training set, and a sample of a large one that has each of its characters."""
        return self.pairs["train"].sentences.sample(_TOKENIZER_BYTES)

    def measure(self, batch: ParallelBatch) -> tuple[float, float]:
        return int(batch.target_lengths.sum()), batch.target.numel()

    def item_name(self, split: str, index: int) -> str:
        for name, size in self._sizes[split]:
            if index < size:
                return f"{name}, pair {index + 1}"
            index -= size
        raise IndexError(index)

    def build_datasets(self, tokenizer: Tokenizer) -> None:
        for split, pairs in self.pairs.items():
            self.datasets[split] = dataset = ParallelDataset(pairs, tokenizer, few_shapes=split == "train")
            if split == "train":
                items = self._epoch_items(dataset.targets.lengths, self._usable(dataset))
                self.samplers[split] = LengthBatchSampler(
                    dataset.widths, self.batch_tokens, among=items, **self._shuffling
                )
            else:
                self.samplers[split] = LengthBatchSampler(dataset.widths, self.batch_tokens)

    def _pool(self, split: str, sources: Sources) -> list[Pair]:
        pairs = []
        for name in source_names(sources):
            found = self.read(name)
            self._sizes[split].append((name, len(found)))
            pairs += found
        if not any(all(pair) for pair in pairs):
            raise InputError(f"{sources}: every pair has an empty side")
        return pairs

    def _usable(self, dataset: ParallelDataset) -> np.ndarray:
        sources, targets = dataset.sources.lengths - 1, dataset.targets.lengths - 1
        usable = (np.minimum(sources, targets) > 0) & (np.maximum(sources, targets) <= self.max_length)
        reason = f"a side that is empty or has over data.max_length={self.max_length} pieces"
        if not usable.any():
            raise InputError(f"each of the {len(usable)} training pairs has {reason}")
        if not usable.all():
            log.warning("train: left out %d of %d pairs, with %s", (~usable).sum(), len(usable), reason)
        return usable.nonzero()[0]
