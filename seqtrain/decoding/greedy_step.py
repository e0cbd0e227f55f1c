"""One step of greedy search. Its shapes are fixed and it never waits for the device, so a CUDA graph can hold it."""

from typing import NamedTuple

import torch
from torch import Tensor

from seqtrain.models.transducer import Transducer
from seqtrain.models.transducer.predictor import PredictorState

# So many rows go through the joint in about the time of one.
_FREE_ROWS = {"cpu": 32, "cuda": 512}
_WIDEST_WINDOW = 8


class Cursor(NamedTuple):
    """Where each item's search stands. In every tensor the batch is the last axis but one."""

    row: Tensor
    """The item's next frame, as a row of the batch's flattened frames, (B, 1)."""
    end: Tensor
    symbols_on_frame: Tensor
    predicted: Tensor
    state: PredictorState

    def tensors(self) -> list[Tensor]:
        return [*self[:-1], *self.state]

    @classmethod
    def from_tensors(cls, tensors: list[Tensor]) -> "Cursor":
        row, end, symbols_on_frame, predicted, *state = tensors
        return cls(row, end, symbols_on_frame, predicted, tuple(state))

    def unfinished(self) -> Tensor:
        return (self.row < self.end).any()


class GreedyStep:
    """Takes each item to its next label and past it, or over a window of blanks.

    The predictor's output holds until a label is emitted, so all the window's frames are scored at once.
    """

    def __init__(self, model: Transducer, batch_size: int, max_symbols: int, device: torch.device) -> None:
        self._predictor, self._joint, self._max_symbols = model.predictor, model.joint, max_symbols
        durations = model.joint.durations
        # Durations skip most blanks by themselves.
        widest = _WIDEST_WINDOW // 2 if durations else _WIDEST_WINDOW
        self._window = max(1, min(widest, _FREE_ROWS.get(device.type, 1) // batch_size))
        self._places = torch.arange(self._window, device=device)
        self._durations = torch.tensor(durations, device=device) if durations else None

    def __call__(self, frames: Tensor, cursor: Cursor) -> tuple[Cursor, Tensor]:
        """The next cursor, and (B, 4) in float64: the label or else the blank, its row, duration and probability."""
        blank, last = self._joint.blank, self._window - 1
        rows = cursor.row + self._places
        token_logits, duration_logits = self._joint(frames[rows.clamp(max=len(frames) - 1)], cursor.predicted[:, None])
        tokens, inside = token_logits.argmax(dim=-1), rows < cursor.end
        skips = (tokens == blank) & inside
        if self._durations is None:
            durations = torch.zeros_like(tokens)
            offset = skips.cumprod(dim=1).sum(dim=1, keepdim=True)
        else:
            durations = self._durations[duration_logits.argmax(dim=-1)]
            leads_to = self._places + durations.clamp(min=1) * skips
            for _ in range(last.bit_length()):  # each round doubles the number of blanks followed
                leads_to = torch.where(leads_to > last, leads_to, leads_to.gather(1, leads_to.clamp(max=last)))
            offset = leads_to[:, :1]

        place, row = offset.clamp(max=last), cursor.row + offset
        emits = (offset <= last) & (row < cursor.end)
        label, duration = torch.where(emits, tokens.gather(1, place), blank), durations.gather(1, place) * emits
        label_logits = token_logits.gather(1, place[:, :, None].expand(-1, 1, blank))
        probability = label_logits.softmax(dim=-1, dtype=torch.float32).amax(dim=-1)
        record = torch.cat([torch.cat([label, row, duration], dim=1).double(), probability.double()], dim=1)

        symbols_on_frame = cursor.symbols_on_frame * (offset == 0) + emits
        advance = torch.maximum(duration, symbols_on_frame // self._max_symbols)
        cursor = cursor._replace(row=row + advance, symbols_on_frame=symbols_on_frame * (advance == 0))
        if emits.is_cpu and not emits.any():  # here it costs nothing to look
            return cursor, record
        predicted, state = self._predictor.step(label[:, 0], cursor.state)
        predicted = torch.where(emits, self._joint.predictor_projection(predicted), cursor.predicted)
        state = tuple(torch.where(emits, new, old) for new, old in zip(state, cursor.state, strict=True))
        return cursor._replace(predicted=predicted, state=state), record
