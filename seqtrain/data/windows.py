"""Cuts a stream of labels into the windows that a language model trains on and is scored on."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from seqtrain.data.sampler import BatchPlan

_MOST_IN_AN_EPOCH = 1 << 20  # the sampler lists an epoch's windows


def fill_batches(count: float, length: int, batch_tokens: int) -> int:
    """A `count` of windows, rounded up to whole batches, which then all have one shape."""
    rows = max(1, batch_tokens // length)
    return rows * math.ceil(count / rows)


class WindowBatch(NamedTuple):
    labels: Tensor
    """(B, 1 + length): each but the last is an input, and each but the first a target."""
    first_scored: Tensor
    """The number of targets at the start of each window that are there only as context."""
    indices: Tensor


class Windows(Dataset[WindowBatch]):
    """`count` windows of `length` targets: the context, or fewer if the stream is short."""

    count: int

    def __init__(self, labels: np.ndarray, context: int) -> None:
        self.labels, self.length = labels, min(context, len(labels) - 1)
        self._last_start = len(labels) - 1 - self.length

    def _batch(self, indices: list[int], starts: np.ndarray, first_scored: np.ndarray) -> WindowBatch:
        rows = np.stack([self.labels[start : start + self.length + 1] for start in starts], dtype=np.int64)
        return WindowBatch(torch.from_numpy(rows), torch.from_numpy(first_scored), torch.tensor(indices))


class RandomWindows(Windows):
    """Each starts at a random place in its own share of the stream, so that an epoch covers the stream evenly."""

    def __init__(self, labels: np.ndarray, context: int, batch_tokens: int) -> None:
        super().__init__(labels, context)
        self.count = fill_batches(min((len(labels) - 1) / self.length, _MOST_IN_AN_EPOCH), self.length, batch_tokens)

    def __getitem__(self, plan: BatchPlan) -> WindowBatch:
        choices = self._last_start + 1
        draws = [
            index * choices + np.random.default_rng([plan.seed, index]).integers(choices) for index in plan.indices
        ]
        starts = np.array(draws) // self.count
        return self._batch(plan.indices, starts, np.zeros_like(starts))


class ScoringWindows(Windows):
    """Together they score each target once. Each repeats at least the share `overlap` of the one before."""

    def __init__(self, labels: np.ndarray, context: int, overlap: float) -> None:
        super().__init__(labels, context)
        self._stride = self.length - int(overlap * self.length)
        self.count = 1 + math.ceil(self._last_start / self._stride)

    def __getitem__(self, plan: BatchPlan) -> WindowBatch:
        indices = np.array(plan.indices)
        starts = np.minimum(indices * self._stride, self._last_start)
        previous_ends = np.where(indices > 0, (indices - 1) * self._stride + self.length, 0)
        return self._batch(plan.indices, starts, previous_ends - starts)


class JoinedWindows(Dataset[WindowBatch]):
    """Several streams' windows, numbered in turn. Short ones are padded with `boundary`, which is never scored."""

    def __init__(self, parts: Sequence[Windows], boundary: int) -> None:
        self.parts, self._boundary = parts, boundary
        self._firsts = np.cumsum([0, *(part.count for part in parts)])
        self.count, self.length = int(self._firsts[-1]), max(part.length for part in parts)

    def __getitem__(self, plan: BatchPlan) -> WindowBatch:
        indices = np.array(plan.indices)
        owners = np.searchsorted(self._firsts, indices, side="right") - 1
        labels = torch.full((len(indices), 1 + self.length), self._boundary)
        first_scored = torch.zeros(len(indices), dtype=torch.int64)
        for owner in np.unique(owners):
            rows, part = np.flatnonzero(owners == owner), self.parts[owner]
            batch = part[plan._replace(indices=(indices[rows] - self._firsts[owner]).tolist())]
            labels[rows, : 1 + part.length], first_scored[rows] = batch.labels, batch.first_scored
        return WindowBatch(labels, first_scored, torch.from_numpy(indices))
