"""Transcription of audio as it arrives."""

import math

import numpy as np
import torch
from torch import Tensor

from seqtrain.data.errors import InputError
from seqtrain.data.resampling_stream import ResamplingStream
from seqtrain.data.samples import checked_samples
from seqtrain.data.tokenizer import Tokenizer
from seqtrain.decoding.transducer_greedy import GreedySearch
from seqtrain.decoding.words import Emission, Word, split_words, timed_words
from seqtrain.models.transducer import Transducer
from seqtrain.models.transducer.encoder_stream import EncoderStream

_PAUSE_SECONDS = 0.8  # without a label, after which a word does not wait for the next to begin
_LONGEST_WORD = 50  # pieces; a script without spaces would otherwise be held back until a pause
_SAMPLE_RATES = range(1000, 384_001)


class WordEnding(Word):
    """More of the word before, which was given out after a pause. In the transcript no space comes between them."""


def checked_chunk_ms(model: Transducer, chunk_ms: int | None) -> int:
    """A chunk size in which `model` can stream: `chunk_ms`, or else the middle one of those it was trained with."""
    try:
        chunks = model.streaming_chunks()
        chunk_ms = chunks.usual_ms if chunk_ms is None else chunk_ms
        chunks.frames(chunk_ms)
    except ValueError as error:
        raise InputError(str(error)) from error
    return chunk_ms


class RecognitionStream:
    """Greedy search over live audio at `sample_rate`, by default the model's. Nothing that it keeps grows with time."""

    def __init__(
        self, model: Transducer, tokenizer: Tokenizer, chunk_ms: int | None = None, sample_rate: int | None = None
    ) -> None:
        self.chunk_ms = checked_chunk_ms(model, chunk_ms)
        if sample_rate is not None and sample_rate not in _SAMPLE_RATES:
            raise InputError(f"sample_rate must be a whole number of hertz, such as 16000, not {sample_rate!r}")
        self.sample_rate = int(sample_rate or model.sample_rate)
        self._model, self._tokenizer = model, tokenizer
        self._start()

    def feed(self, samples: np.ndarray | Tensor) -> list[Word]:
        """Take any number of further mono samples in [-1, 1], and return the words that they make final."""
        samples = checked_samples(samples)
        self._samples_fed += len(samples)
        return self._search_chunks(self._encoder.feed(torch.from_numpy(self._resampler.feed(samples))))

    def finish(self) -> list[Word]:
        """End the recording and return its last words. The stream is then ready for another."""
        seconds = self._samples_fed / self.sample_rate
        chunks = self._encoder.feed(torch.from_numpy(self._resampler.finish())) + self._encoder.finish()
        words = self._search_chunks(chunks, seconds) + self._release(len(self._held), seconds)
        self._start()
        return words

    @property
    def partial(self) -> str:
        """What has been heard of a word that is not final yet."""
        return self._tokenizer.decode([emission.label for emission in self._held])

    def _start(self) -> None:
        self._resampler = ResamplingStream(self.sample_rate, self._model.sample_rate)
        self._encoder = EncoderStream(self._model, self.chunk_ms)
        self._search = GreedySearch(self._model)
        self._samples_fed = self._frames_searched = 0
        self._held: list[Emission] = []
        self._last_released: list[Emission] = []

    def _search_chunks(self, chunks: list[Tensor], limit: float = math.inf) -> list[Word]:
        words = []
        for encoded in chunks:
            self._held += self._search.feed(encoded)[0]
            self._frames_searched += encoded.shape[1]
            words += self._release(self._final_count(), limit)
        return words

    def _final_count(self) -> int:
        """How many of the held emissions belong to words that are final."""
        if not self._held:
            return 0
        last_word = split_words(self._held, self._tokenizer)[-1]
        silent_frames = self._frames_searched - last_word[-1].frame - max(last_word[-1].duration, 1)
        has_paused = silent_frames * self._model.frame_seconds >= _PAUSE_SECONDS and self._word_count(last_word)
        return len(self._held) - (0 if has_paused or len(last_word) >= _LONGEST_WORD else len(last_word))

    def _release(self, count: int, limit: float) -> list[Word]:
        if not count:
            return []
        released = self._held[:count]
        word_count = self._word_count(released)
        # A word ends no later than the next begins, so the one that stays held is timed too.
        words = timed_words(self._held, self._tokenizer, self._model.frame_seconds, limit=limit)[:word_count]
        if self._word_count(self._last_released + released) < self._word_count(self._last_released) + word_count:
            words[0] = WordEnding(*words[0])
        self._held, self._last_released = self._held[count:], released[-1:]
        return words

    def _word_count(self, path: list[Emission]) -> int:
        return len(self._tokenizer.decode([emission.label for emission in path]).split())
