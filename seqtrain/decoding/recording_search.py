"""Reads, encodes and searches recordings of any length, a batch of windows at a time."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from seqtrain.data.audio import pad_audio
from seqtrain.data.errors import InputError
from seqtrain.data.sampler import LengthBatchSampler
from seqtrain.data.tokenizer import Tokenizer
from seqtrain.decoding.forced_alignment import rate_labels
from seqtrain.decoding.pauses import find_pauses
from seqtrain.decoding.recording import Recording
from seqtrain.decoding.transducer_beam import ScoredHypothesis, beam_search
from seqtrain.decoding.transducer_greedy import GreedySearch, greedy_search
from seqtrain.decoding.windows import Candidate, Span, Windows
from seqtrain.decoding.words import Emission
from seqtrain.models.transducer import Transducer
from seqtrain.models.transducer.encoder_stream import EncoderStream

BATCH_SECONDS = 120.0
_BLOCK_SECONDS = 30

Failures = dict[Recording, InputError]


class RecordingSearch:
    """Each search gives every item its best `keep` paths that differ in text, the best first."""

    def __init__(
        self, model: Transducer, tokenizer: Tokenizer, windows: Windows, beam_size: int, chunk_ms: int | None
    ) -> None:
        self._model, self._tokenizer, self._windows = model, tokenizer, windows
        self._beam_size, self._chunk_ms = beam_size, chunk_ms
        self._frame_samples = round(model.frame_seconds * model.sample_rate)

    def frame_count(self, recording: Recording) -> int:
        return math.ceil(recording.length / self._frame_samples)

    def padded(self, audio: Tensor, lengths: Tensor, keep: int) -> list[list[Candidate]]:
        """Search (B, samples) that are at the model's rate and on its device."""
        if (lengths <= self._windows.size * self._frame_samples).all():
            return self._batch(audio, lengths, keep)
        clips = [row[:length] for row, length in zip(audio.numpy(force=True), lengths.tolist(), strict=True)]
        return self.recordings([Recording(clip, self._model.sample_rate) for clip in clips], BATCH_SECONDS, keep)

    def recordings(
        self, recordings: Sequence[Recording], batch_seconds: float, keep: int, failures: Failures | None = None
    ) -> list[list[Candidate]]:
        """Given `failures`, a recording that cannot be read goes there, and gets no paths."""
        results: dict[Recording, list[Candidate]] = {}
        spans: dict[Recording, list[Span]] = {}
        for recording in recordings:
            with _noting(failures, recording):
                if (frames := self.frame_count(recording)) <= self._windows.size:
                    spans[recording] = [Span(0, frames)]
                elif self._chunk_ms is not None and self._beam_size == 1:
                    results[recording] = [Candidate(streamed_path(self._model, recording, self._chunk_ms), 0.0)]
                else:
                    spans[recording] = self._windows.cover(frames, find_pauses(recording))

        windows = [(recording, span) for recording, parts in spans.items() for span in parts]
        seconds = [(stop - start) * self._model.frame_seconds for _, (start, stop) in windows]
        found: dict[tuple[Recording, Span], list[Candidate]] = {}
        for batch in LengthBatchSampler(seconds, batch_seconds):
            clips = {}
            for recording, span in (windows[index] for index in batch.indices):
                with _noting(failures, recording):
                    clips[recording, span] = self._read(recording, span)
            lists = self._batch(*self._pad(list(clips.values())), keep) if clips else []
            for (recording, span), candidates in zip(clips, lists, strict=True):
                found[recording, span] = [Candidate(_delayed(path, span.start), score) for path, score in candidates]

        for recording, parts in spans.items():
            if recording not in (failures or ()):
                results[recording] = self._windows.join(parts, [found[recording, span] for span in parts], keep)
        return [results.get(recording, []) for recording in recordings]

    def encode_span(self, recording: Recording, span: Span) -> Tensor:
        """(T, dim), from windows that take in the audio on either side."""
        frames, margin = self.frame_count(recording), self._windows.overlap // 2
        reach = frames if frames <= self._windows.size else self._windows.size - self._windows.overlap
        parts = []
        for start in range(span.start, span.stop, reach):
            stop = min(start + reach, span.stop)
            window = Span(max(0, start - margin), stop + margin)
            encoded, (count,) = self._model.encode(*self._pad([self._read(recording, window)]), self._chunk_ms)
            parts.append(encoded[0, :count][start - window.start : stop - window.start])
        return torch.cat(parts)

    @torch.no_grad()
    def _batch(self, audio: Tensor, lengths: Tensor, keep: int) -> list[list[Candidate]]:
        model = self._model
        encoded, frame_counts = model.encode(audio, lengths, self._chunk_ms)
        if self._beam_size == 1:
            return [[Candidate(path, 0.0)] for path in greedy_search(model, encoded, frame_counts)]
        return [
            [
                Candidate(rate_labels(model, item, labels, frames), score)
                for labels, score, frames in self._distinct_texts(beam)[:keep]
            ]
            for item, beam in zip(encoded, beam_search(model, encoded, frame_counts, self._beam_size), strict=True)
        ]

    def _distinct_texts(self, beam: Sequence[ScoredHypothesis]) -> list[ScoredHypothesis]:
        """Different pieces can spell the same text. Its best spelling takes the probability of them all."""
        spellings: dict[str, list[ScoredHypothesis]] = {}
        for hypothesis in beam:
            spellings.setdefault(self._tokenizer.decode(hypothesis.labels), []).append(hypothesis)
        merged = (
            same[0]._replace(score=float(np.logaddexp.reduce([hypothesis.score for hypothesis in same])))
            for same in spellings.values()
        )
        return sorted(merged, key=lambda hypothesis: -hypothesis.score)

    def _read(self, recording: Recording, span: Span) -> np.ndarray:
        return recording.read(span.start * self._frame_samples, span.stop * self._frame_samples)

    def _pad(self, clips: Sequence[np.ndarray]) -> tuple[Tensor, Tensor]:
        device = next(self._model.parameters()).device
        audio, lengths = pad_audio(clips)
        return audio.to(device), lengths.to(device)


def streamed_path(model: Transducer, recording: Recording, chunk_ms: int) -> list[Emission]:
    """In chunks, a streaming model carries its state through a recording, which thus needs no windows."""
    encoder, search, path = EncoderStream(model, chunk_ms), GreedySearch(model), []

    def feed(chunks: list[Tensor]) -> list[Emission]:
        return search.feed(torch.cat(chunks, dim=1))[0] if chunks else []

    for block in recording.blocks(_BLOCK_SECONDS * recording.rate):
        path += feed(encoder.feed(torch.from_numpy(block)))
    return path + feed(encoder.finish())


@contextmanager
def _noting(failures: Failures | None, recording: Recording) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if failures is None:
            raise
        failures[recording] = InputError(str(error))  # without the traceback, which holds samples


def _delayed(path: list[Emission], frames: int) -> list[Emission]:
    return [emission._replace(frame=emission.frame + frames) for emission in path] if frames else path
