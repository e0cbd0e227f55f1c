import random

import pytest

from seqtrain.data.errors import InputError
from seqtrain.data.lossless_tokenizer import LosslessTokenizer, restore_tokenizer

TEXT = "the cat sat\r\n    on the\tmat  \n\nCafé № 5, naïve ﬁsh ▁ <unk> <0x41> ▅\n日本語 \ufffd\0 the end"
FRAGMENTS = [
    *(part.encode() for part in (*TEXT, *TEXT.split(), "  ", "\ufeff", "e\u0301", "🙂", "⁇")),
    b"\xff",
    b"\xe2\x96",
]


@pytest.mark.parametrize("kind", ["bytes", "bpe", "unigram"])
def test_any_bytes_survive_a_round_trip_through_the_saved_state(kind):
    trained = LosslessTokenizer.train([TEXT.encode()] * 5 + [b"the\xff\xfe cat"], kind, 400)
    restored, rng = restore_tokenizer(trained.state()), random.Random(0)
    assert (len(restored) == 256) if kind == "bytes" else (256 < len(restored) <= 400)
    for size in range(400):
        for data in (b"".join(rng.choices(FRAGMENTS, k=size % 40)), rng.randbytes(size % 40)):
            labels = trained.encode(data)
            assert restored.decode([restored.boundary, *labels]) == data
            assert restored.byte_counts[labels].sum() == len(data)


def test_pieces_shorten_the_text_and_fill_the_vocabulary():
    tokenizer = LosslessTokenizer.train([TEXT.encode()] * 5, "bpe", 320)
    assert len(tokenizer) == 320
    assert len(tokenizer.encode(" the cat")) < 6


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_learns_from_a_huge_line_without_spaces(kind):
    line = bytes(random.Random(0).choices(b"ACGT", k=70_000))
    tokenizer = LosslessTokenizer.train([line], kind, 280)
    assert tokenizer.decode(tokenizer.encode(line)) == line


@pytest.mark.parametrize(
    ("text", "kind", "size", "message"),
    [
        (b"abc", "char", 500, "one of bytes"),
        (b"abc", "bpe", 256, "alone need 259"),
        (b"\xff \n", "bpe", 500, "no text"),
    ],
)
def test_says_why_it_cannot_train(text, kind, size, message):
    with pytest.raises(InputError, match=message):
        LosslessTokenizer.train([text], kind, size)
