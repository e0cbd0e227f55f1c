"""`Transducer.encode` for audio that arrives bit by bit."""

import math

import torch
from torch import Tensor

from seqtrain.models.transducer.model import Transducer


class EncoderStream:
    """Gives the frames of `model.encode(audio, lengths, chunk_ms)`, a chunk at a time, for one recording.

    Each chunk is computed on its own and from the same samples, so how the audio is cut changes no bit of the result.
    Features and subsampling keep no state: they run again on the few samples before the chunk that reach into it.
    """

    def __init__(self, model: Transducer, chunk_ms: int) -> None:
        self._features, self._encoder = model.features, model.encoder
        self._chunk = model.streaming_chunks().frames(chunk_ms)
        self._look_ahead = model.look_ahead
        self._frame_samples = model.encoder.stride * model.features.hop
        self._margin = math.ceil(model.features.window_size / model.features.hop)  # features that a cut could spoil
        with torch.no_grad():
            self._caches = model.encoder.new_caches(self._chunk)
        self._samples = next(model.parameters()).new_empty(0)
        self._first_sample = 0  # the position of `_samples` in the recording
        self._frame = 0  # the next to be encoded

    def feed(self, samples: Tensor) -> list[Tensor]:
        """The chunks, each (1, frames, dim), that these further samples at the model's rate complete."""
        self._samples = torch.cat([self._samples, samples.to(self._samples)])
        chunks = []
        while len(self._samples) >= self._samples_needed():
            chunks.append(self._encode_chunk())
        if chunks:
            self._samples = self._samples.clone()  # a view would keep all of a long piece alive
        return chunks

    def finish(self) -> list[Tensor]:
        """The chunks that are left once the recording has ended."""
        if not (length := self._first_sample + len(self._samples)):
            return []
        frame_count = math.ceil(max(1, (length + self._features.hop // 2) // self._features.hop) / self._encoder.stride)
        return [self._encode_chunk() for _ in range(self._frame, frame_count, self._chunk)]

    def _samples_needed(self) -> int:
        return (self._frame + self._chunk) * self._frame_samples + self._look_ahead - self._first_sample

    @torch.no_grad()
    def _encode_chunk(self) -> Tensor:
        hop, stride = self._features.hop, self._encoder.stride
        audio = self._samples[None, : self._samples_needed()]
        features, _ = self._features(audio, torch.full((1,), audio.shape[1], device=audio.device))
        overlap = min(self._frame, 1)  # subsampling reaches into the features of the frame before
        first = (self._frame - overlap) * stride - self._first_sample // hop
        features = features[:, first : first + (overlap + self._chunk) * stride]
        encoded = self._encoder.step(features, overlap, self._caches)

        self._frame += self._chunk
        first_sample = max(0, (self._frame - 1) * stride - self._margin) * hop
        self._samples, self._first_sample = self._samples[first_sample - self._first_sample :], first_sample
        return encoded
