"""Greedy search that writes as it reads, and beam search over a whole source."""

from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from seqtrain.data.tokenizer import UNKNOWN
from seqtrain.models.translator import MonotonicTransformer, Source

State = TypeVar("State")


class Piece(NamedTuple):
    label: int
    reach: int
    """The last source position that had been read when it was written."""


class GreedySearch:
    """Writes each sentence of a batch as far as its source so far allows. `pieces` holds what has been written."""

    def __init__(self, model: MonotonicTransformer, batch_size: int, threshold: float) -> None:
        self._model, self._threshold = model, threshold
        self._written = model.start(batch_size)
        self.pieces: list[list[Piece]] = [[] for _ in range(batch_size)]
        self._unfinished = list(self.pieces)

    @torch.inference_mode()
    def advance(self, source: Source) -> None:
        """Only a batch of one may lack its end label, and be advanced again with more of its source."""
        end = self._model.end
        while self._unfinished:
            logits, written = self._model.step(source, self._written, self._threshold)
            reach = written.reach
            if reach.max() >= source.labels.shape[1]:
                return
            labels = _allowed(logits, written.labels.shape[1], reach).argmax(-1)
            # A translation that ended before its source did would drop the rest, so the heads read on instead.
            early = (labels == end) & (source.labels.gather(1, reach[:, None])[:, 0] != end)
            if early.any():
                floor = ((reach + 1) * early)[:, None, None]
                self._written = self._written._replace(stops=self._written.stops.maximum(floor))
                continue
            self._written = written.followed_by(labels)
            pieces = map(Piece, labels.tolist(), reach.tolist())
            going_on = {row: piece for row, piece in enumerate(pieces) if piece.label != end}
            for row, piece in going_on.items():
                self._unfinished[row].append(piece)
            if len(going_on) < len(self._unfinished):
                self._unfinished = [self._unfinished[row] for row in going_on]
                source, self._written = _rows((source, self._written), labels.new_tensor(list(going_on)))


@torch.inference_mode()
def beam_search(model: MonotonicTransformer, source: Source, size: int, length_penalty: float) -> list[list[Piece]]:
    """Ranks by log-probability / length ** `length_penalty`. Finished hypotheses keep their place in the beam."""
    batch, device = len(source.labels), source.labels.device
    first_rows = torch.arange(batch, device=device)[:, None] * size
    source = _rows(source, torch.arange(batch * size, device=device) // size)
    written = model.start(batch * size)
    scores = torch.where(torch.arange(batch * size, device=device) % size == 0, 0.0, -torch.inf)
    lengths, finished = torch.zeros_like(scores), torch.zeros_like(scores, dtype=torch.bool)
    while not finished.all():
        logits, written = model.step(source, written)
        steps = _allowed(logits.log_softmax(-1), written.labels.shape[1], written.reach)
        steps[:, :-1].masked_fill_(finished[:, None], -torch.inf)
        steps[:, -1].masked_fill_(finished, 0)
        totals, lengths = scores[:, None] + steps, lengths + ~finished
        best = (totals / lengths[:, None] ** length_penalty).view(batch, -1).topk(size).indices
        parents, labels = (first_rows + best // steps.shape[1]).flatten(), (best % steps.shape[1]).flatten()
        written, lengths, scores = (
            _rows(written, parents).followed_by(labels),
            lengths[parents],
            totals[parents, labels],
        )
        finished = (labels == model.end) | (scores == -torch.inf)
    rows = zip(written.labels[::size, 1:].tolist(), written.reach[::size].tolist(), strict=True)
    return [[Piece(label, reach) for label in labels[: labels.index(model.end)]] for labels, reach in rows]


def _allowed(scores: Tensor, length: int, reach: Tensor) -> Tensor:
    """Rules out the unknown piece, and all but the end label once the output far outruns what has been read."""
    scores[:, UNKNOWN] = -torch.inf
    scores[:, :-1].masked_fill_((length > 3 * reach + 12)[:, None], -torch.inf)
    return scores


def _rows(state: State, rows: Tensor) -> State:
    return tree_map_only(Tensor, lambda tensor: tensor.index_select(0, rows), state)
