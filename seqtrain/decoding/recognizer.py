"""Transcription and forced alignment with a trained transducer."""

import functools
import math
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple, cast, overload

import numpy as np
import torch
from torch import Tensor

from seqtrain.data.errors import InputError
from seqtrain.data.tokenizer import Tokenizer
from seqtrain.data.utterance import Utterance
from seqtrain.decoding.forced_alignment import Section, align_sections, plan_sections
from seqtrain.decoding.recognition_stream import RecognitionStream, checked_chunk_ms
from seqtrain.decoding.recording import Audio, Recording
from seqtrain.decoding.recording_search import BATCH_SECONDS, RecordingSearch
from seqtrain.decoding.windows import SEGMENT_SECONDS, SHORTEST_WINDOW_SECONDS, WINDOW_SECONDS, Candidate, Span, Windows
from seqtrain.decoding.words import Emission, Word, timed_words
from seqtrain.models.transducer import Transducer

_WIDEST_BEAM = 256  # a step's candidates grow with the square of the width


class Transcript(NamedTuple):
    text: str
    score: float
    """The natural log of the text's probability, counting only the alignments and spellings that the beam kept."""


class Recognition(NamedTuple):
    words: list[Word]
    n_best: list[Transcript]
    """Empty unless the recogniser has `n_best`."""

    @property
    def text(self) -> str:
        return " ".join(word.text for word in self.words)


class Recognizer:
    """A model with its tokenizer. Samples given as arrays are at `sample_rate`, by default the model's.

    A `beam_size` of 1 is greedy search. `n_best` limits the lists of `transcribe_n_best`. With `chunk_ms`, a
    streaming model hears whole recordings as it would a stream in such chunks. A recording longer than
    `window_seconds` is read in parts: it is cut at pauses down to `segment_seconds`, and else into overlapping windows.
    """

    def __init__(
        self,
        model: Transducer,
        tokenizer: Tokenizer,
        *,
        beam_size: int = 1,
        n_best: int | None = None,
        chunk_ms: int | None = None,
        window_seconds: float = WINDOW_SECONDS,
        segment_seconds: float = SEGMENT_SECONDS,
    ) -> None:
        if not 1 <= beam_size <= _WIDEST_BEAM:
            raise InputError(f"decoding.beam_size must lie between 1 and {_WIDEST_BEAM}, not {beam_size}")
        if n_best is not None:
            if type(n_best) is not int or n_best < 1:
                raise InputError(f"decoding.n_best must be a whole number from 1 up, not {n_best!r}")
            if beam_size < (needed := max(n_best, 2)):
                raise InputError(f"decoding.n_best={n_best} needs a beam: set decoding.beam_size to {needed} or more")
        if not SHORTEST_WINDOW_SECONDS <= window_seconds < math.inf:
            raise InputError(
                f"decoding.window_seconds must be finite and at least {SHORTEST_WINDOW_SECONDS}, not {window_seconds}"
            )
        if not segment_seconds > 0:
            raise InputError(f"decoding.segment_seconds must be positive, not {segment_seconds}")
        self.model, self.tokenizer, self.beam_size, self.n_best = model, tokenizer, beam_size, n_best
        self.chunk_ms = None if chunk_ms is None else checked_chunk_ms(model, chunk_ms)
        self.window_seconds, self.segment_seconds = window_seconds, segment_seconds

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
        self, audio: Audio | list[Audio], *, sample_rate: int | None = None, batch_seconds: float = BATCH_SECONDS
    ) -> str | list[str]:
        """The text of one recording, or the texts of several, which are decoded in batches of similar duration."""
        lists = self._search.recordings(self._recordings(audio, sample_rate), batch_seconds, 1)
        texts = [self._text(best.path) for (best,) in lists]
        return texts[0] if _is_one(audio) else texts

    @overload
    def transcribe_words(
        self, audio: Audio, *, sample_rate: int | None = ..., batch_seconds: float = ...
    ) -> list[Word]: ...

    @overload
    def transcribe_words(
        self, audio: list[Audio], *, sample_rate: int | None = ..., batch_seconds: float = ...
    ) -> list[list[Word]]: ...

    def transcribe_words(
        self, audio: Audio | list[Audio], *, sample_rate: int | None = None, batch_seconds: float = BATCH_SECONDS
    ) -> list[Word] | list[list[Word]]:
        """As `transcribe`, with each text as words that have a confidence, and times from the start of the file."""
        recordings = self._recordings(audio, sample_rate)
        lists = self._search.recordings(recordings, batch_seconds, 1)
        words = [self._words(best.path, recording) for recording, (best,) in zip(recordings, lists, strict=True)]
        return words[0] if _is_one(audio) else words

    @overload
    def transcribe_n_best(
        self, audio: Audio, *, sample_rate: int | None = ..., batch_seconds: float = ...
    ) -> list[Transcript]: ...

    @overload
    def transcribe_n_best(
        self, audio: list[Audio], *, sample_rate: int | None = ..., batch_seconds: float = ...
    ) -> list[list[Transcript]]: ...

    def transcribe_n_best(
        self, audio: Audio | list[Audio], *, sample_rate: int | None = None, batch_seconds: float = BATCH_SECONDS
    ) -> list[Transcript] | list[list[Transcript]]:
        """As `transcribe`, with the beam's different texts and their scores, the best first, in place of each text."""
        if self.beam_size == 1:
            raise InputError("greedy search has no N-best list: load the model with a beam_size of 2 or more")
        lists = self._search.recordings(
            self._recordings(audio, sample_rate), batch_seconds, self.n_best or self.beam_size
        )
        transcripts = list(map(self._transcripts, lists))
        return transcripts[0] if _is_one(audio) else transcripts

    def recognize(
        self, audio: Sequence[Audio], *, sample_rate: int | None = None, batch_seconds: float = BATCH_SECONDS
    ) -> list[Recognition | InputError]:
        """All that is found in each recording, or else the reason why it cannot be read."""
        recordings: dict[int, Recording] = {}
        results: dict[int, Recognition | InputError] = {}
        for index, item in enumerate(audio):
            try:
                recordings[index] = Recording.of(item, self.model.sample_rate, sample_rate)
            except InputError as error:
                results[index] = error
        failures: dict[Recording, InputError] = {}
        lists = self._search.recordings(list(recordings.values()), batch_seconds, self.n_best or 1, failures)
        for (index, recording), found in zip(recordings.items(), lists, strict=True):
            n_best = self._transcripts(found) if self.n_best else []
            results[index] = failures.get(recording) or Recognition(self._words(found[0].path, recording), n_best)
        return [results[index] for index in range(len(audio))]

    def transcribe_batch(self, audio: Tensor, lengths: Tensor) -> list[str]:
        """The texts of padded audio (B, samples) that is at the model's rate and on its device."""
        return [self._text(best.path) for (best,) in self._search.padded(audio, lengths, 1)]

    def n_best_batch(self, audio: Tensor, lengths: Tensor) -> list[list[Transcript]]:
        """The N-best lists of the input of `transcribe_batch`."""
        return list(map(self._transcripts, self._search.padded(audio, lengths, self.n_best or self.beam_size)))

    @torch.no_grad()
    def align(
        self, audio: Audio, text: str, *, sample_rate: int | None = None, batch_seconds: float = BATCH_SECONDS
    ) -> list[Word]:
        """The words of `text` as the model's best path places them. This builds the fused op on first use."""
        if not isinstance(text, str):
            raise InputError(f"align takes one recording and its transcript as a string, not a {type(text).__name__}")
        if unknown := dict.fromkeys(self.tokenizer.unknown_pieces(text)):
            raise InputError(f"the model's vocabulary cannot spell {', '.join(map(repr, unknown))} in the transcript")
        recording = Recording.of(audio, self.model.sample_rate, sample_rate)
        words = [self.tokenizer.encode(word) for word in text.split()]
        labels, frames = [label for word in words for label in word], self._search.frame_count(recording)
        if not labels:
            return []
        if not frames:
            raise InputError("the audio is too short for the transcript: it is empty")
        if frames <= self._windows.size:
            sections = [Section(Span(0, frames), 0, len(labels))]
        else:
            ((heard,),) = self._search.recordings([recording], batch_seconds, 1)
            sections = plan_sections(words, heard.path, self.tokenizer, frames, self._windows)
        path = align_sections(self.model, functools.partial(self._search.encode_span, recording), labels, sections)
        return self._words(path, recording)

    @property
    def _windows(self) -> Windows:
        return Windows(self.window_seconds, self.segment_seconds, self.model.frame_seconds)

    @property
    def _search(self) -> RecordingSearch:
        return RecordingSearch(self.model, self.tokenizer, self._windows, self.beam_size, self.chunk_ms)

    def _transcripts(self, candidates: Sequence[Candidate]) -> list[Transcript]:
        scores: dict[str, float] = {}
        for path, score in candidates:  # joining windows can spell a text twice
            scores.setdefault(self._text(path), score)
        return list(map(Transcript._make, scores.items()))

    def _text(self, path: Sequence[Emission]) -> str:
        return self.tokenizer.decode([emission.label for emission in path])

    def _words(self, path: Sequence[Emission], recording: Recording) -> list[Word]:
        return timed_words(path, self.tokenizer, self.model.frame_seconds, recording.offset, recording.end)

    def _recordings(self, audio: Audio | list[Audio], sample_rate: int | None) -> list[Recording]:
        items = cast(list[Audio], [audio] if _is_one(audio) else audio)
        return [Recording.of(item, self.model.sample_rate, sample_rate) for item in items]


def _is_one(audio: Audio | list[Audio]) -> bool:
    return isinstance(audio, str | os.PathLike | Utterance | np.ndarray | Tensor) or not isinstance(audio, Iterable)
