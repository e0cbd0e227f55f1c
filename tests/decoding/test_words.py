import itertools
import random

import pytest

from seqtrain.data.tokenizer import Tokenizer
from seqtrain.decoding.words import Emission, Word, timed_words


def test_times_come_from_the_pieces_that_have_a_sound():
    tokenizer = Tokenizer.train(["no, go"], "char", 0)
    frames, durations = [0, 5, 6, 12, 13, 20, 22], [0, 1, 2, 1, 0, 0, 4]
    path = list(map(Emission, tokenizer.encode("no, go"), frames, durations, [1, 0.5, 0.5, 1, 1, 0.8, 1]))
    assert timed_words(path, tokenizer, 0.1) == [Word("no,", 0.5, 0.8, 0.25), Word("go", 2.0, 2.6, 0.8)]
    assert timed_words(path, tokenizer, 0.1, 10, 12.45) == [Word("no,", 10.5, 10.8, 0.25), Word("go", 12, 12.45, 0.8)]


@pytest.mark.parametrize("kind", ["char", "bpe", "word"])
def test_any_path_gives_the_words_of_its_text_in_order(kind):
    tokenizer, rng = Tokenizer.train(["one two, three.", "two three one"], kind, 20), random.Random(0)
    for length in range(60):
        labels, frames = rng.choices(range(len(tokenizer)), k=length), sorted(rng.choices(range(50), k=length))
        path = [Emission(label, frame, rng.randrange(4), 0.9) for label, frame in zip(labels, frames, strict=True)]
        words = timed_words(path, tokenizer, 0.04, limit=1.99)
        assert " ".join(word.text for word in words) == tokenizer.decode(labels)
        times = [0, *itertools.chain.from_iterable((word.start, word.end) for word in words), 1.99]
        assert times == sorted(times)
