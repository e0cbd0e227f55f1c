"""Batched greedy search for RNN-T and TDT models.

The loop runs over labels (Bataev et al., 2024): in a step, each item skips blanks at its own pace and emits a label.
"""

import torch
from torch import Tensor

from seqtrain.decoding.greedy_graphs import replay_steps
from seqtrain.decoding.greedy_step import Cursor, GreedyStep
from seqtrain.decoding.words import Emission
from seqtrain.models.transducer import Transducer


def greedy_search(
    model: Transducer, encoded: Tensor, frame_counts: Tensor, max_symbols: int = 10
) -> list[list[Emission]]:
    """Each item's path through the output of `model.encode`, with at most `max_symbols` labels on one frame."""
    return GreedySearch(model, max_symbols).feed(encoded, frame_counts)


class GreedySearch:
    """The search of one batch, which may be fed its frames block by block: the result is that of a single pass."""

    def __init__(self, model: Transducer, max_symbols: int = 10) -> None:
        if max_symbols < 1:
            raise ValueError(f"max_symbols must be at least 1, not {max_symbols}")
        self._model, self._max_symbols = model, max_symbols
        self._cursor: Cursor | None = None
        self._frames_fed: Tensor | int = 0

    @torch.inference_mode()
    def feed(self, encoded: Tensor, frame_counts: Tensor | None = None) -> list[list[Emission]]:
        """What each item emits on its next `frame_counts` frames of (B, T, dim), by default all of them.

        Frames are numbered from the start of the first block. The search runs in the weights' type, without autocast.
        """
        (size, width, _), device = encoded.shape, encoded.device
        if self._cursor is not None and size != len(self._cursor.row):
            raise ValueError(f"the search began with {len(self._cursor.row)} items, and cannot go on with {size}")
        if not size * width:
            return [[] for _ in range(size)]
        first_rows = torch.arange(0, size * width, width, device=device)[:, None]
        counts = torch.full_like(first_rows, width) if frame_counts is None else frame_counts.to(device)[:, None]
        with torch.autocast(device.type, enabled=False):
            cursor = self._cursor or self._start(first_rows)
            frames = self._model.joint.encoder_projection(encoded.flatten(0, 1).to(cursor.predicted.dtype))
            # A duration may have taken an item past the end of the last block.
            cursor = cursor._replace(row=first_rows + cursor.row - cursor.end, end=first_rows + counts)
            take_steps = replay_steps if device.type == "cuda" else _take_steps
            self._cursor, records = take_steps(self._model, frames, cursor, self._max_symbols)
        records = records.transpose(0, 1).cpu()
        whole = records[..., :3].long()
        whole[..., 1] += (self._frames_fed - first_rows).cpu()
        self._frames_fed = self._frames_fed + counts
        emitted = whole[..., 0] != self._model.blank
        emissions = map(Emission, *whole[emitted].T.tolist(), records[..., 3][emitted].tolist())
        return [[next(emissions) for _ in range(count)] for count in emitted.sum(dim=1).tolist()]

    def _start(self, like: Tensor) -> Cursor:
        zeros = torch.zeros_like(like)
        predicted, state = self._model.predictor.step(zeros[:, 0] + self._model.blank)
        return Cursor(zeros, zeros, zeros, self._model.joint.predictor_projection(predicted), state)


def _take_steps(model: Transducer, frames: Tensor, cursor: Cursor, max_symbols: int) -> tuple[Cursor, Tensor]:
    step = GreedyStep(model, len(cursor.row), max_symbols, frames.device)
    records: list[Tensor] = []
    while not records or cursor.unfinished():
        cursor, record = step(frames, cursor)
        records.append(record)
    return cursor, torch.stack(records)
