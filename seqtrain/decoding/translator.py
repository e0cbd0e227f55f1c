"""Translation with a trained model, of whole sentences or word by word."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple, overload

import torch
from torch import Tensor

from seqtrain.data.errors import InputError
from seqtrain.data.labels import LabelRows
from seqtrain.data.sampler import LengthBatchSampler
from seqtrain.data.tokenizer import Tokenizer
from seqtrain.decoding.translation_search import GreedySearch, Piece, beam_search
from seqtrain.models.translator import MonotonicTransformer, Source
from seqtrain.models.translator.policy import units_read


class Translation(NamedTuple):
    text: str
    delays: list[int]
    """For each word of the text, how many source words had been read when it was complete."""


class Translator:
    """A model with its tokenizer. The options are the `decoding` settings; see `conf/experiment/translate.yaml`."""

    def __init__(
        self,
        model: MonotonicTransformer,
        tokenizer: Tokenizer,
        *,
        threshold: float = 0.5,
        beam_size: int = 1,
        length_penalty: float = 1.0,
    ) -> None:
        if not 0 < threshold < 1:
            raise InputError(f"decoding.threshold must lie between 0 and 1, not {threshold}")
        if threshold != 0.5 and not model.policy.is_learned:
            raise InputError(f"decoding.threshold is for a learned policy, and this model's is {model.policy.kind}")
        if beam_size < 1:
            raise InputError(f"decoding.beam_size must be at least 1, not {beam_size}")
        if not length_penalty >= 0:
            raise InputError(f"decoding.length_penalty cannot be negative ({length_penalty})")
        if beam_size > 1 and model.policy.kind != "offline":
            raise InputError(
                f"beam search needs an offline model: with its {model.policy.kind} policy, this one cannot take back "
                "what it has written"
            )
        self.model, self.tokenizer = model, tokenizer
        self.threshold, self.beam_size, self.length_penalty = threshold, beam_size, length_penalty

    @overload
    def translate(self, text: str, *, batch_tokens: int = ...) -> str: ...

    @overload
    def translate(self, text: list[str], *, batch_tokens: int = ...) -> list[str]: ...

    def translate(self, text: str | list[str], *, batch_tokens: int = 8192) -> str | list[str]:
        """The translation of a text with a sentence on each line, or of each sentence of a list."""
        if isinstance(text, str):
            return "\n".join(self.translate(text.split("\n"), batch_tokens=batch_tokens))
        return [translation.text for translation in self.trace(text, batch_tokens=batch_tokens)]

    def trace(self, sentences: Iterable[str], *, batch_tokens: int = 8192) -> list[Translation]:
        """Each sentence's translation, with the delays at which `stream` would give its words. Decodes in batches."""
        if isinstance(sentences, str):
            raise InputError("trace takes a list of sentences")
        rows = LabelRows(self.tokenizer, sentences)
        results: dict[int, Translation] = {}
        for batch in LengthBatchSampler(rows.lengths * self.beam_size, batch_tokens):
            source = rows.padded(batch.indices).to(self.model.ends_word.device)
            results.update(zip(batch.indices, self.trace_batch(source), strict=True))
        return [results[index] for index in range(len(results))]

    @torch.no_grad()
    def trace_batch(self, source: Tensor) -> list[Translation]:
        """The same for (B, S) labels on the model's device, each row ended and padded with the end label."""
        encoded = self.model.read(source)
        if self.beam_size > 1:
            results = beam_search(self.model, encoded, self.beam_size, self.length_penalty)
        else:
            search = GreedySearch(self.model, len(source), self.threshold)
            search.advance(encoded)
            results = search.pieces
        words_read = units_read(self.model.ends_word[source], source == self.model.end)
        translations = []
        for pieces, read in zip(results, words_read.tolist(), strict=True):
            words = _words(self.tokenizer, pieces, finished=True)[0] if read[-1] else []
            translations.append(Translation(" ".join(word for word, _ in words), [read[reach] for _, reach in words]))
        return translations

    def stream(self) -> "TranslationStream":
        return TranslationStream(self)


class TranslationStream:
    """Takes a sentence's words as they arrive, and gives each word of the translation once it is final."""

    def __init__(self, translator: Translator) -> None:
        self._translator = translator
        self._begin_sentence()

    def feed(self, words: str) -> list[str]:
        """Read one or more whole words, and return the words that this lets the model write."""
        self._unread += self._translator.tokenizer.encode(words)
        if not self._unread or self._translator.model.policy.kind == "offline":
            return []
        return self._advance(finished=False)

    def finish(self) -> list[str]:
        """End the sentence, and return the rest of its translation. What is fed next begins another."""
        self._unread.append(self._translator.model.end)
        if self._source is None:
            words = self._translator.trace_batch(self._take_unread())[0].text.split()
        else:
            words = self._advance(finished=True)
        self._begin_sentence()
        return words

    def _begin_sentence(self) -> None:
        self._search = GreedySearch(self._translator.model, 1, self._translator.threshold)
        self._source: Source | None = None
        self._unread: list[int] = []
        self._pieces_given = 0

    def _take_unread(self) -> Tensor:
        labels, self._unread = self._unread, []
        return torch.tensor([labels], device=self._translator.model.ends_word.device)

    @torch.no_grad()
    def _advance(self, finished: bool) -> list[str]:
        self._source = self._translator.model.read(self._take_unread(), self._source)
        self._search.advance(self._source)
        words, used = _words(self._translator.tokenizer, self._search.pieces[0][self._pieces_given :], finished)
        self._pieces_given += used
        return [word for word, _ in words]


def _words(tokenizer: Tokenizer, pieces: list[Piece], finished: bool) -> tuple[list[tuple[str, int]], int]:
    """The complete words, and the number of pieces that they take.

    Each comes with the source position at which it became complete: -1 if only the sentence's end did it.
    """
    ends = [index + 1 for index, piece in enumerate(pieces) if tokenizer.ends_word[piece.label]]
    spans = [(start, end, pieces[end - 1].reach) for start, end in itertools.pairwise([0, *ends])]
    if finished:
        spans.append((ends[-1] if ends else 0, len(pieces), -1))
    words = ((tokenizer.decode([piece.label for piece in pieces[start:end]]), reach) for start, end, reach in spans)
    return [(word, reach) for word, reach in words if word], spans[-1][1] if spans else 0
