"""Transcription and forced alignment with a trained transducer."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, overload

import numpy as np
import torch
from torch import Tensor

from seqtrain.data.audio import pad_audio, resample
from seqtrain.data.errors import InputError
from seqtrain.data.sampler import LengthBatchSampler
from seqtrain.data.tokenizer import Tokenizer
from seqtrain.data.utterance import Utterance
from seqtrain.decoding.transducer_greedy import greedy_search
from seqtrain.models.transducer import Transducer

Audio = str | os.PathLike[str] | Utterance | np.ndarray | Tensor
"""A file, a part of one, or mono floating-point samples in [-1, 1]."""


class AlignedToken(NamedTuple):
    piece: str
    time: float
    """Seconds from the start of the audio to the frame on which the model emits the piece."""


class Recognizer:
    """A model with its tokenizer. Samples given as arrays are at `sample_rate`, by default the model's."""

    def __init__(self, model: Transducer, tokenizer: Tokenizer) -> None:
        self.model, self.tokenizer = model, tokenizer

    @overload
    def transcribe(self, audio: Audio, *, sample_rate: int | None = ..., batch_seconds: float = ...) -> str: ...

    @overload
    def transcribe(
        self, audio: list[Audio], *, sample_rate: int | None = ..., batch_seconds: float = ...
    ) -> list[str]: ...

    def transcribe(
        self, audio: Audio | list[Audio], *, sample_rate: int | None = None, batch_seconds: float = 120.0
    ) -> str | list[str]:
        """The text of one recording, or the texts of several, which are decoded in batches of similar duration."""
        if isinstance(audio, str | os.PathLike | Utterance | np.ndarray | Tensor):
            return self.transcribe([audio], sample_rate=sample_rate)[0]
        sources = [self._source(item, sample_rate) for item in audio]
        rate = self.model.sample_rate
        durations = [source.duration if isinstance(source, Utterance) else len(source) / rate for source in sources]
        texts: dict[int, str] = {}
        for batch in LengthBatchSampler(durations, batch_seconds):
            padded = self._pad([sources[index] for index in batch.indices])
            texts.update(zip(batch.indices, self.transcribe_batch(*padded), strict=True))
        return [texts[index] for index in range(len(sources))]

    @torch.no_grad()
    def transcribe_batch(self, audio: Tensor, lengths: Tensor) -> list[str]:
        """The texts of padded audio (B, samples) that is at the model's rate and on its device."""
        hypotheses = greedy_search(self.model, *self.model.encode(audio, lengths))
        return [self.tokenizer.decode(hypothesis.labels) for hypothesis in hypotheses]

    @torch.no_grad()
    def align(self, audio: Audio, text: str, *, sample_rate: int | None = None) -> list[AlignedToken]:
        """When each piece of `text` is emitted on the model's best path. This builds the fused op on first use."""
        if unknown := self.tokenizer.unknown_pieces(text):
            raise InputError(f"the model's vocabulary cannot spell {', '.join(map(repr, unknown))} in {text!r}")
        labels = self.tokenizer.encode(text)
        samples, lengths = self._pad([self._source(audio, sample_rate)])
        targets = lengths.new_tensor([labels])
        frames = self.model.align(samples, lengths, targets, lengths.new_tensor([len(labels)]))[0].tolist()
        if -1 in frames or (labels and not lengths):
            raise InputError(f"the audio is too short for the {len(labels)} pieces of {text!r}")
        times = [round(frame * self.model.frame_seconds, 3) for frame in frames]
        return list(map(AlignedToken, self.tokenizer.pieces(labels), times))

    def _source(self, audio: Audio, sample_rate: int | None) -> Utterance | np.ndarray:
        """Files stay on disk until their batch is due; arrays are checked and resampled."""
        if isinstance(audio, Utterance):
            return audio
        if isinstance(audio, str | os.PathLike):
            return Utterance.from_file(Path(audio))
        samples = torch.as_tensor(audio)
        if samples.ndim == 2 and len(samples) == 1:  # as torchaudio loads a mono file
            samples = samples[0]
        if samples.ndim != 1 or not samples.is_floating_point():
            raise InputError(
                f"samples must be floating-point and mono, of shape (samples,), not {samples.dtype} of shape "
                f"{tuple(samples.shape)}; pass several recordings as a list"
            )
        if not samples.isfinite().all():
            raise InputError("some samples are NaN or infinite")
        rate = self.model.sample_rate
        return resample(samples.float().numpy(force=True), sample_rate or rate, rate)

    def _pad(self, sources: Sequence[Utterance | np.ndarray]) -> tuple[Tensor, Tensor]:
        rate, device = self.model.sample_rate, next(self.model.parameters()).device
        audio, lengths = pad_audio([item.read(rate) if isinstance(item, Utterance) else item for item in sources])
        return audio.to(device), lengths.to(device)
