import pytest

from seqtrain.data.errors import InputError
from seqtrain.data.tokenizer import Tokenizer

TEXTS = ["the cat sat", "Café № 5, naïve ﬁsh", "", "日本語 the mat"] * 3


@pytest.mark.parametrize("kind", ["bpe", "unigram", "word", "char"])
def test_training_text_survives_a_round_trip_through_the_saved_state(kind):
    trained = Tokenizer.train(TEXTS, kind, 500)
    restored = Tokenizer.from_state(trained.state())
    assert len(restored) == len(trained) < 500
    assert [restored.decode(trained.encode(text)) for text in TEXTS] == TEXTS
    assert restored.unknown_pieces(TEXTS[1]) == []


def test_characters_ignore_the_size_limit():
    tokenizer = Tokenizer.train(TEXTS, "char", 3)
    assert tokenizer.pieces(tokenizer.encode("the 日")) == list("▁the▁日")
    assert tokenizer.unknown_pieces("the z") == ["z"]


@pytest.mark.parametrize(
    ("texts", "kind", "size", "message"),
    [(TEXTS, "bytes", 50, "one of"), (TEXTS, "bpe", 5, "alone need 22"), (["", ""], "bpe", 50, "is empty")],
)
def test_says_why_it_cannot_train(texts, kind, size, message):
    with pytest.raises(InputError, match=message):
        Tokenizer.train(texts, kind, size)
