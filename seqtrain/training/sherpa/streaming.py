"""A streaming encoder for sherpa-onnx's `OnlineRecognizer`, beside the decoder and joiner of `icefall`.

For each stream it keeps two float tensors (layers, rows, B, dim), which start as zeros and mean nothing to it.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from seqtrain.models.transducer import Transducer
from seqtrain.models.transducer.features import KaldiFilterbank
from seqtrain.training.sherpa.features import normalized
from seqtrain.training.sherpa.graph import Graph, Input
from seqtrain.training.sherpa.icefall import Encoder


class StreamingEncoder(Encoder):
    """`memory` holds the last frame's features and each block's two histories. `heard` counts the frames so far."""

    def __init__(self, model: Transducer, labels_per_frame: int, chunk: int) -> None:
        super().__init__(model, labels_per_frame)
        encoder = model.encoder
        self.chunk, caches = chunk, encoder.new_caches(chunk)
        self.past = caches[0].attention.keys_and_values.size
        heads, head_dim, _ = caches[0].attention.positions.shape
        histories = [(2, heads, self.past, head_dim), (caches[0].convolution.size, encoder.dim)]
        self.shapes = [(encoder.stride, model.features.mel_bins), *histories * len(caches)]
        self.sizes = [math.prod(shape) for shape in self.shapes]
        self.rows = math.ceil(sum(self.sizes) / encoder.dim)

    def forward(self, log_energies: Tensor, memory: Tensor, heard: Tensor, _processed: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        assert isinstance(self.model.features, KaldiFilterbank)
        encoder, features = self.model.encoder, normalized(self.model.features, log_energies)
        before, *histories = self._unpack(memory)
        count = heard[0, 0, :, :1]  # `_processed` starts again at each endpoint, while the state goes on
        caches = encoder.new_caches(self.chunk)
        for cache, keys_and_values, convolved in zip(caches, histories[::2], histories[1::2], strict=True):
            cache.attention.keys_and_values.extend(keys_and_values.transpose(0, 1))
            cache.convolution.extend(convolved)
        absent = torch.arange(self.past + self.chunk) < self.past - count
        encoded = encoder.step_blocks(self._embed(before, features, count[:, :, None] > 0), caches, absent)
        parts = [features[:, -encoder.stride :]]
        for cache in caches:
            parts += [cache.attention.keys_and_values.frames.transpose(0, 1), cache.convolution.frames]
        encoded = self.repeated(self.model.joint.encoder_projection(encoded))
        return encoded, self._pack(parts), (heard + self.chunk).clamp(max=self.past + 1)

    def _embed(self, before: Tensor, features: Tensor, begun: Tensor) -> Tensor:
        """Subsampling reaches into the frame before. A stream's first chunk has none, which no filling can imitate."""
        joined = torch.where(begun, torch.cat([before, features], dim=1), torch.cat([features, before], dim=1))
        x, _ = self.model.encoder.embed(joined, torch.full(joined.shape[:1], joined.shape[1]))
        return torch.where(begun, x[:, 1:], x[:, :-1])

    def _unpack(self, memory: Tensor) -> list[Tensor]:
        parts = memory[0].transpose(0, 1).flatten(1)[:, : sum(self.sizes)].split(self.sizes, dim=1)
        return [part.unflatten(1, shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def _pack(self, parts: list[Tensor]) -> Tensor:
        flat = torch.cat([part.flatten(1) for part in parts], dim=1)
        flat = F.pad(flat, (0, self.rows * self.model.encoder.dim - sum(self.sizes)))
        return flat.unflatten(1, (self.rows, -1)).transpose(0, 1)[None]


def streaming_graph(model: Transducer, labels_per_frame: int, chunk: int) -> Graph:
    encoder, dim, width = (
        StreamingEncoder(model, labels_per_frame, chunk),
        model.encoder.dim,
        chunk * model.encoder.stride,
    )
    inputs = {
        "x": Input(torch.zeros(2, width, model.features.mel_bins)),
        "memory": Input(torch.zeros(1, encoder.rows, 2, dim), (2,)),
        "heard": Input(torch.zeros(1, 1, 2, dim), (2,)),
        "processed_lens": Input(torch.zeros(2, dtype=torch.int64)),
    }
    metadata = {
        "model_type": "conformer",
        "T": width,
        "decode_chunk_len": width,
        "pad_length": 0,
        # These four only give the two states their shapes.
        "num_encoder_layers": 1,
        "left_context": encoder.rows,
        "cnn_module_kernel": 2,
        "encoder_dim": dim,
    }
    return Graph(encoder, inputs, ["encoder_out", "next_memory", "next_heard"], metadata)
