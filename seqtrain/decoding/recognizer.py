"""Transcription and forced alignment with a trained transducer."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar, overload

import numpy as np
import torch
from torch import Tensor

from seqtrain.data.audio import pad_audio, resample
from seqtrain.data.errors import InputError
from seqtrain.data.sampler import LengthBatchSampler
from seqtrain.data.samples import checked_samples
from seqtrain.data.tokenizer import Tokenizer
from seqtrain.data.utterance import Utterance
from seqtrain.decoding.recognition_stream import RecognitionStream, checked_chunk_ms
from seqtrain.decoding.transducer_beam import ScoredHypothesis, beam_search
from seqtrain.decoding.transducer_greedy import greedy_search
from seqtrain.models.transducer import Transducer

Audio = str | os.PathLike[str] | Utterance | np.ndarray | Tensor
"""A file, a part of one, or mono floating-point samples in [-1, 1]."""

T = TypeVar("T")

_WIDEST_BEAM = 256  # a step's candidates grow with the square of the width


class Transcript(NamedTuple):
    text: str
    score: float
    """The natural log of the text's probability, counting only the alignments and spellings that the beam kept."""


class AlignedToken(NamedTuple):
    piece: str
    time: float
    """Seconds from the start of the audio to the frame on which the model emits the piece."""


class Recognizer:
    """A model with its tokenizer. Samples given as arrays are at `sample_rate`, by default the model's.

    A `beam_size` of 1 is greedy search. `n_best` limits the lists of `transcribe_n_best`. With `chunk_ms`, a
    streaming model hears whole recordings as it would a stream in such chunks.
    """

    def __init__(
        self,
        model: Transducer,
        tokenizer: Tokenizer,
        *,
        beam_size: int = 1,
        n_best: int | None = None,
        chunk_ms: int | None = None,
    ) -> None:
        if not 1 <= beam_size <= _WIDEST_BEAM:
            raise InputError(f"decoding.beam_size must lie between 1 and {_WIDEST_BEAM}, not {beam_size}")
        if n_best is not None:
            if type(n_best) is not int or n_best < 1:
                raise InputError(f"decoding.n_best must be a whole number from 1 up, not {n_best!r}")
            if beam_size < (needed := max(n_best, 2)):
                raise InputError(f"decoding.n_best={n_best} needs a beam: set decoding.beam_size to {needed} or more")
        self.model, self.tokenizer, self.beam_size, self.n_best = model, tokenizer, beam_size, n_best
        self.chunk_ms = None if chunk_ms is None else checked_chunk_ms(model, chunk_ms)

    def stream(self, *, chunk_ms: int | None = None, sample_rate: int | None = None) -> RecognitionStream:
        """An object to `feed` with audio as it arrives, which returns words once they are final."""
        if self.beam_size > 1:
            raise InputError(f"a stream is searched greedily: set decoding.beam_size to 1, not {self.beam_size}")
        chunk_ms = self.chunk_ms if chunk_ms is None else chunk_ms
        return RecognitionStream(self.model, self.tokenizer, chunk_ms, sample_rate)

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
        return self._in_batches(self.transcribe_batch, audio, sample_rate, batch_seconds)

    @overload
    def transcribe_n_best(
        self, audio: Audio, *, sample_rate: int | None = ..., batch_seconds: float = ...
    ) -> list[Transcript]: ...

    @overload
    def transcribe_n_best(
        self, audio: list[Audio], *, sample_rate: int | None = ..., batch_seconds: float = ...
    ) -> list[list[Transcript]]: ...

    def transcribe_n_best(
        self, audio: Audio | list[Audio], *, sample_rate: int | None = None, batch_seconds: float = 120.0
    ) -> list[Transcript] | list[list[Transcript]]:
        """As `transcribe`, with the beam's different texts and their scores, the best first, in place of each text."""
        return self._in_batches(self.n_best_batch, audio, sample_rate, batch_seconds)

    @torch.no_grad()
    def transcribe_batch(self, audio: Tensor, lengths: Tensor) -> list[str]:
        """The texts of padded audio (B, samples) that is at the model's rate and on its device."""
        if self.beam_size > 1:
            return [transcripts[0].text for transcripts in self.n_best_batch(audio, lengths)]
        paths = greedy_search(self.model, *self.model.encode(audio, lengths, self.chunk_ms))
        return [self.tokenizer.decode([emission.label for emission in path]) for path in paths]

    @torch.no_grad()
    def n_best_batch(self, audio: Tensor, lengths: Tensor) -> list[list[Transcript]]:
        """The N-best lists of the input of `transcribe_batch`."""
        if self.beam_size == 1:
            raise InputError("greedy search has no N-best list: load the model with a beam_size of 2 or more")
        beams = beam_search(self.model, *self.model.encode(audio, lengths, self.chunk_ms), self.beam_size)
        return [self._distinct_texts(beam)[: self.n_best] for beam in beams]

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

    def _distinct_texts(self, beam: Sequence[ScoredHypothesis]) -> list[Transcript]:
        """Different pieces can spell the same text."""
        scores: dict[str, float] = {}
        for labels, score in beam:
            text = self.tokenizer.decode(labels)
            scores[text] = float(np.logaddexp(scores[text], score)) if text in scores else score
        return sorted(map(Transcript._make, scores.items()), key=lambda transcript: -transcript.score)

    def _in_batches(
        self,
        decode: Callable[[Tensor, Tensor], list[T]],
        audio: Audio | list[Audio],
        sample_rate: int | None,
        batch_seconds: float,
    ) -> T | list[T]:
        if isinstance(audio, str | os.PathLike | Utterance | np.ndarray | Tensor):
            return decode(*self._pad([self._source(audio, sample_rate)]))[0]
        sources = [self._source(item, sample_rate) for item in audio]
        rate = self.model.sample_rate
        durations = [source.duration if isinstance(source, Utterance) else len(source) / rate for source in sources]
        results: dict[int, T] = {}
        for batch in LengthBatchSampler(durations, batch_seconds):
            padded = self._pad([sources[index] for index in batch.indices])
            results.update(zip(batch.indices, decode(*padded), strict=True))
        return [results[index] for index in range(len(sources))]

    def _source(self, audio: Audio, sample_rate: int | None) -> Utterance | np.ndarray:
        """Files stay on disk until their batch is due; arrays are checked and resampled."""
        if isinstance(audio, Utterance):
            return audio
        if isinstance(audio, str | os.PathLike):
            return Utterance.from_file(Path(audio))
        rate = self.model.sample_rate
        return resample(checked_samples(audio), sample_rate or rate, rate)

    def _pad(self, sources: Sequence[Utterance | np.ndarray]) -> tuple[Tensor, Tensor]:
        rate, device = self.model.sample_rate, next(self.model.parameters()).device
        audio, lengths = pad_audio([item.read(rate) if isinstance(item, Utterance) else item for item in sources])
        return audio.to(device), lengths.to(device)
