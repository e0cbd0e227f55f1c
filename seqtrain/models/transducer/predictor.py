"""Prediction networks: what the transducer knows about the labels so far.

Both map labels (B, U) and the state left by the previous call to outputs (B, U, output_dim) and a new state.
`step` does the same for one label (B,), without dropout. In a state, the batch is the last axis but one.
A transcript starts with the blank, which is the last row of the embedding and stays zero.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seqtrain.models.checks import check_counts, check_rates

PredictorState = tuple[Tensor, ...]


class StatelessPredictor(nn.Module):
    """The embeddings of the last `context` labels, side by side (Ghodsi et al., 2020)."""

    def __init__(self, blank: int, dim: int, context: int, dropout: float) -> None:
        super().__init__()
        if context < 1:
            raise ValueError(f"context must be at least 1, not {context}")
        self.blank, self.context, self.output_dim = blank, context, context * dim
        self.embedding = nn.Embedding(blank + 1, dim, padding_idx=blank)
        self.dropout = nn.Dropout(dropout)

    def forward(self, labels: Tensor, state: PredictorState | None = None) -> tuple[Tensor, PredictorState]:
        if state is None:
            history = F.pad(labels, (self.context - 1, 0), value=self.blank)
        else:
            history = torch.cat([*state, labels], dim=1)
        output = self.embedding(history.unfold(1, self.context, 1)).flatten(2)
        return self.dropout(output), (history[:, labels.shape[1] :],)

    def step(self, label: Tensor, state: PredictorState | None = None) -> tuple[Tensor, PredictorState]:
        before = state or (label.new_full((len(label), self.context - 1), self.blank),)
        history = torch.cat([*before, label[:, None]], dim=1)
        return self.embedding(history).flatten(1), (history[:, 1:],)


class LSTMPredictor(nn.Module):
    """An LSTM over all the labels (Graves, 2012)."""

    def __init__(self, blank: int, dim: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.output_dim = dim
        self.embedding = nn.Embedding(blank + 1, dim, padding_idx=blank)
        self.lstm = nn.LSTM(dim, dim, layers, batch_first=True, dropout=dropout if layers > 1 else 0.0)
        self.dropout = nn.Dropout(dropout)

    def forward(self, labels: Tensor, state: PredictorState | None = None) -> tuple[Tensor, PredictorState]:
        # The cell state sums over the whole transcript, which 16 bits do badly.
        with torch.autocast(labels.device.type, enabled=False):
            output, new_state = self.lstm(self.embedding(labels), state)
        return self.dropout(output), new_state

    def step(self, label: Tensor, state: PredictorState | None = None) -> tuple[Tensor, PredictorState]:
        """Cell by cell: oneDNN would repack the weights at each call, and cuDNN is not safe in a CUDA graph."""
        output = self.embedding(label)
        hidden, cell = state or output.new_zeros(2, self.lstm.num_layers, *output.shape)
        layers = []
        with torch.autocast(label.device.type, enabled=False):
            for layer, weights in enumerate(self.lstm.all_weights):
                layers.append(torch.lstm_cell(output, (hidden[layer], cell[layer]), *weights))
                output = layers[-1][0]
        return output, tuple(map(torch.stack, zip(*layers, strict=True)))


def build_predictor(
    blank: int, *, kind: str, dim: int, context: int = 2, layers: int = 1, dropout: float = 0.0
) -> StatelessPredictor | LSTMPredictor:
    check_counts(dim=dim)
    check_rates(dropout=dropout)
    if kind == "stateless":
        return StatelessPredictor(blank, dim, context, dropout)
    if kind == "lstm":
        return LSTMPredictor(blank, dim, layers, dropout)
    raise ValueError(f"the predictor's kind must be stateless or lstm, not {kind!r}")
