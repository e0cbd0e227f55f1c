"""Text to labels and back."""

import functools
import io
from collections.abc import Sequence
from typing import Any

import sentencepiece

from seqtrain.data.errors import InputError
from seqtrain.data.text import WORD_MARK, canonical_text

UNKNOWN = 0
"""The label of characters that the training text lacked."""

_KINDS = ("bpe", "unigram", "word", "char")


class Tokenizer:
    """A SentencePiece model, whose pieces may be subwords, words or characters."""

    def __init__(self, model: bytes) -> None:
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)

    @classmethod
    def train(cls, texts: Sequence[str], kind: str, vocab_size: int, *, mark_word_ends: bool = False) -> "Tokenizer":
        """Learn at most `vocab_size` pieces. `char` takes every character, however many there are.

        A space is part of the piece after it, or with `mark_word_ends` of the piece before it. Then a word is known to
        be complete without a look at the next.
        """
        kinds = [name for name in _KINDS if name != "word" or not mark_word_ends]  # SentencePiece cannot do both
        check_kind(kind, kinds)
        characters = {character for text in texts for character in text} - {" "}
        if not characters:
            raise InputError("every training transcript is empty")
        alphabet_size = len(characters) + 2  # with the word boundary and the unknown piece
        if kind in ("bpe", "unigram"):
            check_alphabet_fits(alphabet_size, vocab_size)
        size = alphabet_size if kind == "char" else vocab_size
        return cls(
            train_sentencepiece(texts, model_type=kind, vocab_size=size, treat_whitespace_as_suffix=mark_word_ends)
        )

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Tokenizer":
        return cls(state["sentencepiece"])

    def state(self) -> dict[str, Any]:
        """Plain data for a checkpoint."""
        return {"sentencepiece": self._processor.serialized_model_proto()}

    def __len__(self) -> int:
        return self._processor.get_piece_size()

    @functools.cached_property
    def ends_word(self) -> list[bool]:
        """For each label of a tokenizer that marks word ends, whether it completes a word."""
        return [piece.endswith(WORD_MARK) for piece in self.pieces(range(len(self)))]

    def encode(self, text: str) -> list[int]:
        return self._processor.encode(canonical_text(text))

    def decode(self, labels: Sequence[int]) -> str:
        return canonical_text(self._processor.decode(list(labels)))

    def pieces(self, labels: Sequence[int]) -> list[str]:
        return [self._processor.id_to_piece(label) for label in labels]

    def unknown_pieces(self, text: str) -> list[str]:
        """The parts of `text` that the vocabulary cannot spell."""
        pieces = self._processor.encode(canonical_text(text), out_type=str)
        return [piece for piece in pieces if self._processor.piece_to_id(piece) == self._processor.unk_id()]


def check_kind(kind: str, kinds: Sequence[str]) -> None:
    if kind not in kinds:
        raise InputError(f"tokenizer.kind must be one of {', '.join(kinds)}, not {kind!r}")


def check_alphabet_fits(alphabet_size: int, vocab_size: int) -> None:
    if vocab_size < alphabet_size:
        raise InputError(f"tokenizer.vocab_size is {vocab_size}, but the characters alone need {alphabet_size}")


def train_sentencepiece(texts: Sequence[str], **options: Any) -> bytes:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=model,
        hard_vocab_limit=False,
        character_coverage=1.0,
        normalization_rule_name="identity",  # so that decoding gives back the text that is scored
        max_sentence_length=1 << 20,
        unk_id=UNKNOWN,
        bos_id=-1,
        eos_id=-1,
        num_threads=1,  # the pieces depend on the number of threads
        minloglevel=2,
        **options,
    )
    return model.getvalue()
