"""Any bytes to labels and back, with nothing normalised or unknown, so that a label's cost is its bytes' cost."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import sentencepiece

from seqtrain.data.errors import InputError
from seqtrain.data.text import WORD_MARK
from seqtrain.data.tokenizer import Tokenizer, check_alphabet_fits, check_kind, train_sentencepiece

_STATE_KEY = "lossless"
_BYTES = [bytes([value]) for value in range(256)]
# SentencePiece learns from single lines of UTF-8, and would read its own sign for a space as a space.
_SPELLED_AS_BYTES = re.compile(f"([\n{WORD_MARK}\udc80-\udcff]+)")
_LONGEST_SAMPLE = 1000  # characters; SentencePiece fails on a long run without spaces


class LosslessTokenizer:
    """Labels 0 to 255 are bytes. With a SentencePiece `model`, its pieces follow them."""

    def __init__(self, model: bytes | None = None) -> None:
        self._model = model
        self._processor = None if model is None else sentencepiece.SentencePieceProcessor(model_proto=model)
        self._spellings = list(_BYTES)
        if self._processor:  # whose ids are one above the labels, since its first is the unknown piece
            pieces = map(self._processor.id_to_piece, range(1 + len(_BYTES), len(self._processor)))
            self._spellings += [piece.replace(WORD_MARK, " ").encode() for piece in pieces]
        self.byte_counts = np.array([*map(len, self._spellings), 0])
        """Of each label, and of the boundary."""

    @classmethod
    def train(cls, texts: Iterable[bytes], kind: str, vocab_size: int) -> "LosslessTokenizer":
        """Learn at most `vocab_size` labels, the bytes included. The kind `bytes` learns nothing and reads nothing."""
        check_kind(kind, ("bytes", "bpe", "unigram"))
        if kind == "bytes":
            return cls()
        lines = [
            line[start : start + _LONGEST_SAMPLE]
            for text in texts
            for line in _split(text)[::2]
            for start in range(0, len(line), _LONGEST_SAMPLE)
        ]
        if not any(line.strip() for line in lines):
            raise InputError("the training data has no text from which to learn pieces; use tokenizer.kind=bytes")
        check_alphabet_fits(len(_BYTES) + len(set().union(*lines)), vocab_size)
        model = train_sentencepiece(
            lines,
            model_type=kind,
            vocab_size=vocab_size + 1,
            byte_fallback=True,
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
        )
        return cls(model)

    def state(self) -> dict[str, Any]:
        """Plain data for a checkpoint."""
        return {_STATE_KEY: self._model}

    def __len__(self) -> int:
        return len(self._spellings)

    @property
    def has_pieces(self) -> bool:
        return self._processor is not None

    @property
    def boundary(self) -> int:
        """The label that comes before each document. It spells nothing."""
        return len(self)

    def encode(self, text: str | bytes) -> np.ndarray:
        data = as_bytes(text)
        if self._processor is None:
            return np.frombuffer(data, np.uint8).astype(np.int64)
        parts = [*_split(data), ""]
        labels = []
        for ids, rest in zip(self._processor.encode(parts[::2]), parts[1::2], strict=True):
            labels += [piece - 1 for piece in ids]
            labels += as_bytes(rest)
        return np.array(labels, np.int64)

    def decode(self, labels: Iterable[int]) -> bytes:
        return b"".join(self._spellings[label] for label in labels if label != self.boundary)


AnyTokenizer = Tokenizer | LosslessTokenizer


def restore_tokenizer(state: dict[str, Any]) -> AnyTokenizer:
    return LosslessTokenizer(state[_STATE_KEY]) if _STATE_KEY in state else Tokenizer.from_state(state)


def as_bytes(text: str | bytes) -> bytes:
    return text if isinstance(text, bytes) else text.encode(errors="surrogateescape")


def _split(data: bytes) -> list[str]:
    """Alternately, text for SentencePiece and what is spelled as bytes."""
    return _SPELLED_AS_BYTES.split(data.decode(errors="surrogateescape"))
