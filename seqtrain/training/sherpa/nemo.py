"""The interface that sherpa-onnx has for NeMo's transducers, the only one with token durations.

Time is the last axis, and the predictor's state is two float tensors (layers, B, dim) that start as zeros.
"""

import torch
from torch import Tensor

from seqtrain.models.transducer import Transducer
from seqtrain.models.transducer.predictor import StatelessPredictor
from seqtrain.training.sherpa.features import RefittedFeatures
from seqtrain.training.sherpa.graph import Graph, Graphs, Input, Part

_NEVER = -1e30


class Encoder(Part):
    def __init__(self, model: Transducer) -> None:
        super().__init__(model)
        self.features = RefittedFeatures(model.features)

    def forward(self, log_energies: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        encoded, lengths = self.encode(self.features(log_energies.mT, lengths), lengths)
        return encoded.mT, lengths


class StatelessDecoder(Part):
    """The first state holds the last labels less the blank, which makes zeros the start. The second is idle."""

    def forward(self, labels: Tensor, lengths: Tensor, history: Tensor, idle: Tensor) -> tuple[Tensor, ...]:
        context = torch.cat([history[0, :, 1:].long() + self.model.blank, labels.long()], dim=1)
        predicted, _ = self.model.predict(context)
        return predicted[:, -1:].mT, lengths.clone(), (context - self.model.blank).float()[None], idle.clone()


class LSTMDecoder(Part):
    def forward(self, labels: Tensor, lengths: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, ...]:
        predicted, state = self.model.predict(labels.long(), (hidden, cell))
        return predicted.mT, lengths.clone(), *state


class Joiner(Part):
    def forward(self, encoded: Tensor, predicted: Tensor) -> Tensor:
        logits, duration_logits = self.model.joint(encoded.mT[:, :, None], predicted.mT[:, None])
        if not (durations := self.model.joint.durations):
            return logits
        # The search takes a duration's position for its value.
        by_value = dict(zip(durations, duration_logits.split(1, dim=-1), strict=True))
        never = torch.full_like(logits[..., :1], _NEVER)
        return torch.cat([logits, *(by_value.get(value, never) for value in range(durations[-1] + 1))], dim=-1)


def nemo_graphs(model: Transducer) -> Graphs:
    encoder, dim = Encoder(model), model.joint.output.in_features
    decoder: Part
    if isinstance(model.predictor, StatelessPredictor):
        decoder, layers, width = StatelessDecoder(model), 1, model.predictor.context
    else:
        decoder, layers, width = LSTMDecoder(model), model.predictor.lstm.num_layers, model.predictor.output_dim
    metadata = {
        "model_type": "EncDecRNNTBPEModel",
        "url": "tdt" if model.joint.durations else "",  # where sherpa-onnx looks for that word
        "vocab_size": model.blank,
        "subsampling_factor": model.encoder.stride,
        "feat_dim": encoder.features.input_bins,
        "normalize_type": "NA",
        "pred_rnn_layers": layers,
        "pred_hidden": width,
    }
    log_energies = torch.zeros(2, encoder.features.input_bins, 100)
    return Graphs(
        Graph(
            encoder,
            {"audio_signal": Input(log_energies, (0, 2)), "length": Input(torch.tensor([100, 9]))},
            ["outputs", "encoded_lengths"],
            metadata,
        ),
        Graph(
            decoder,
            {
                "targets": Input(torch.zeros(2, 1, dtype=torch.int32)),
                "target_length": Input(torch.ones(2, dtype=torch.int32)),
                "hidden": Input(torch.zeros(layers, 2, width), (1,)),
                "cell": Input(torch.zeros(layers, 2, width), (1,)),
            },
            ["outputs", "output_length", "next_hidden", "next_cell"],
        ),
        Graph(
            Joiner(model),
            {"encoder_outputs": Input(torch.zeros(2, dim, 1)), "decoder_outputs": Input(torch.zeros(2, dim, 1))},
            ["outputs"],
        ),
    )
