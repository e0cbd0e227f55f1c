"""From the labels on a transducer's path to words with times and confidence."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from seqtrain.data.text import WORD_MARK
from seqtrain.data.tokenizer import Tokenizer


class Emission(NamedTuple):
    label: int
    frame: int
    """The encoder frame on which the label is emitted."""
    duration: int
    """The frames that a TDT model gives it; 0 for an RNN-T."""
    probability: float
    """Of this label among the labels, on that frame."""


class Word(NamedTuple):
    text: str
    start: float
    end: float
    """Seconds, as `start` is."""
    confidence: float
    """The product of its pieces' probabilities."""


def split_words(path: Sequence[Emission], tokenizer: Tokenizer) -> list[list[Emission]]:
    """Each word's emissions. A word is complete once the next has begun."""
    words: list[list[Emission]] = []
    for emission, piece in zip(path, tokenizer.pieces([emission.label for emission in path]), strict=True):
        if not words or piece.startswith(WORD_MARK):
            words.append([])
        words[-1].append(emission)
    return words


def timed_words(
    path: Sequence[Emission], tokenizer: Tokenizer, frame_seconds: float, offset: float = 0.0, limit: float = math.inf
) -> list[Word]:
    """The words of the path's text, in order and not overlapping. Frame 0 is at `offset`; no time passes `limit`."""
    words: list[Word] = []
    for emissions in reversed(split_words(path, tokenizer)):
        labels = [emission.label for emission in emissions]
        # Spaces and punctuation have no sound, and are emitted anywhere in the pause beside a word.
        sounds = [any(map(str.isalnum, piece)) for piece in tokenizer.pieces(labels)]
        spoken = [emission for emission, sound in zip(emissions, sounds, strict=True) if sound] or emissions
        confidence = math.prod(emission.probability for emission in emissions)
        frames = spoken[0].frame, spoken[-1].frame + max(spoken[-1].duration, 1)
        for text in reversed(tokenizer.decode(labels).split()):  # the unknown piece is a word of its own
            start, end = (round(min(offset + frame * frame_seconds, limit), 3) for frame in frames)
            words.append(Word(text, start, end, confidence))
            limit = start
    return words[::-1]
