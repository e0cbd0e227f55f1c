"""The interface that sherpa-onnx has for icefall's transducers, whose features are exactly our Kaldi ones.

Its search takes one step on each frame, keeps no state for the predictor, and has the blank as label 0.
"""

import torch
from torch import Tensor

from seqtrain.models.transducer import Transducer
from seqtrain.models.transducer.features import KaldiFilterbank
from seqtrain.models.transducer.predictor import LSTMPredictor, StatelessPredictor
from seqtrain.training.sherpa.features import normalized
from seqtrain.training.sherpa.graph import Graph, Graphs, Input, Part

_LSTM_CONTEXT = 1024


class Encoder(Part):
    """Repeats each frame, so that the search can emit that many labels on it. After a blank, the rest are blanks."""

    def __init__(self, model: Transducer, labels_per_frame: int) -> None:
        super().__init__(model)
        self.copies = labels_per_frame

    def forward(self, log_energies: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        assert isinstance(self.model.features, KaldiFilterbank)
        encoded, lengths = self.encode(normalized(self.model.features, log_energies), lengths)
        return self.repeated(encoded), lengths * self.copies

    def repeated(self, encoded: Tensor) -> Tensor:
        return encoded[:, :, None].expand(-1, -1, self.copies, -1).flatten(1, 2)


class StatelessDecoder(Part):
    def forward(self, history: Tensor) -> Tensor:
        return self.model.predict(_our_labels(history, self.model.blank))[0][:, -1]


class LSTMDecoder(Part):
    """Reads the transcript from its start, or from as far back as the history goes."""

    def forward(self, history: Tensor) -> Tensor:
        width = history.shape[1]
        counts = ((history > 0).sum(dim=1, keepdim=True) + 1).clamp(max=width)  # with the blank that starts it
        longest = counts.max().item()
        torch._check(longest >= 1)
        torch._check(longest <= width)
        places = (width - counts + torch.arange(longest)).clamp(max=width - 1)
        predictor = self.model.predictor
        assert isinstance(predictor, LSTMPredictor)
        x = predictor.embedding(_our_labels(history.gather(1, places), self.model.blank).T)
        for weights in predictor.lstm.all_weights:
            x = _lstm_layer(x, *weights)
        last = x.gather(0, (counts - 1)[None].expand(-1, -1, x.shape[2]))[0]
        return self.model.joint.predictor_projection(last)


class Joiner(Part):
    def forward(self, encoded: Tensor, predicted: Tensor) -> Tensor:
        logits, _ = self.model.joint(encoded, predicted)
        return torch.cat([logits[:, -1:], logits[:, :-1]], dim=1)


def icefall_graphs(model: Transducer, labels_per_frame: int) -> Graphs:
    dim = model.joint.output.in_features
    decoder: Part
    if isinstance(model.predictor, StatelessPredictor):
        decoder, context = StatelessDecoder(model), model.predictor.context
    else:
        decoder, context = LSTMDecoder(model), _LSTM_CONTEXT
    return Graphs(
        Graph(
            Encoder(model, labels_per_frame),
            {"x": Input(torch.zeros(2, 100, model.features.mel_bins), (0, 1)), "x_lens": Input(torch.tensor([100, 9]))},
            ["encoder_out", "encoder_out_lens"],
            {"model_type": "conformer"},
        ),
        Graph(
            decoder,
            {"y": Input(torch.ones(2, context, dtype=torch.int64))},
            ["decoder_out"],
            {"vocab_size": model.blank + 1, "context_size": context},
        ),
        Graph(
            Joiner(model),
            {"encoder_out": Input(torch.zeros(2, dim)), "decoder_out": Input(torch.zeros(2, dim))},
            ["logit"],
            {"joiner_dim": dim},
        ),
    )


def _our_labels(history: Tensor, blank: int) -> Tensor:
    """Before the first label, a history holds their blank, and -1 before that."""
    return torch.where(history > 0, history - 1, blank)


def _lstm_layer(x: Tensor, *parameters: Tensor) -> Tensor:
    """ONNX's own operator on (U, B, dim), since `nn.LSTM` cannot be exported for a length that the data decide."""
    # PyTorch's gates are input, forget, cell and output. ONNX has the output gate second.
    inward, recurrent, *biases = (torch.cat([p.chunk(4)[gate] for gate in (0, 3, 1, 2)])[None] for p in parameters)
    steps, batch, dim = x.shape
    inputs = (x, inward, recurrent, torch.cat(biases, dim=1))
    return torch.onnx.ops.symbolic("LSTM", inputs, {"hidden_size": dim}, dtype=x.dtype, shape=(steps, 1, batch, dim))[
        :, 0
    ]
