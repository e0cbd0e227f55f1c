import functools
import random

import pytest

from seqtrain.training.error_counts import ErrorCounts, draw_alignment
from seqtrain.training.normalization import named_normalization
from seqtrain.training.transcript_scores import TranscriptScores


@functools.cache
def edit_distance(a, b):
    if not a or not b:
        return len(a) + len(b)
    return min(edit_distance(a[1:], b) + 1, edit_distance(a, b[1:]) + 1, edit_distance(a[1:], b[1:]) + (a[0] != b[0]))


def test_counts_and_drawings_show_the_same_fewest_edits():
    rng = random.Random(0)
    for _ in range(300):
        said, heard = (tuple(rng.choices(["a", "b", "be", "sea"], k=rng.randrange(8))) for _ in range(2))
        counts = ErrorCounts.between(said, heard)
        assert counts.errors == edit_distance(said, heard)
        assert counts.insertions - counts.deletions == len(heard) - len(said)
        top, middle, marks = draw_alignment(said, heard).split("\n")
        assert top.replace("*", "").split() == ["ref:", *said]
        assert middle.replace("*", "").split() == ["hyp:", *heard]
        assert tuple(map(marks.count, "SDI")) == counts[:3]


def test_columns_line_up_under_wide_characters():
    assert draw_alignment(["東京", "to", "go"], ["a", "to"]) == "ref: 東京 to go\nhyp: a    to **\n     S       D"


def test_rates_are_of_the_whole_set():
    pairs = [("a b c d", "a x c"), ("", "um"), ("e", "e")]
    assert TranscriptScores(pairs, named_normalization("none")).rates() == {
        "wer": 3 / 5,
        "wer_substitutions": 1 / 5,
        "wer_deletions": 1 / 5,
        "wer_insertions": 1 / 5,
        "cer": 5 / 8,
        "cer_substitutions": 1 / 8,
        "cer_deletions": 2 / 8,
        "cer_insertions": 2 / 8,
    }


def test_the_oracle_takes_each_list_at_its_best():
    scores = TranscriptScores([("A b c", "x"), ("d", "e")], named_normalization("lower"))
    assert scores.oracle_wer([["x", "a B", "a"], ["e", "d"]]) == 1 / 4


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("none", " It's  Cafe\u0301, no? ", "It's Café, no?"),
        ("lower", "It's CAFÉ, no?", "it's café, no?"),
        ("lower_no_punctuation", "'It\u2019s well-known,' said O'Neil.", "it's well known said o'neil"),
        ("lower_no_punctuation", "¿Qué? «Да»。नमस्ते। $5", "qué да नमस्ते $5"),
    ],
)
def test_normalizations(name, text, expected):
    normalize = named_normalization(name)
    assert normalize(text) == normalize(expected) == expected
