import random
import re

from seqtrain.decoding.subtitles import as_srt
from seqtrain.decoding.words import Word


def test_cues_end_with_sentences_and_at_pauses():
    times = [("Yes.", 0.5, 0.7), ("It", 0.9, 1.0), ("is", 1.0, 1.2), ("late", 3600.0, 3601.25)]
    assert as_srt(Word(*word, 1.0) for word in times) == (
        "1\n00:00:00,500 --> 00:00:00,900\nYes.\n\n"
        "2\n00:00:00,900 --> 00:00:01,900\nIt is\n\n"
        "3\n01:00:00,000 --> 01:00:01,250\nlate\n\n"
    )
    assert as_srt([]) == ""


def test_any_words_make_cues_in_order_that_fit_the_screen():
    rng, words, time = random.Random(0), [], 0.0
    for _ in range(500):
        end = time + rng.choice([0, 0, 0.2, 0.5])
        words.append(Word("w" * rng.randint(1, 14) + rng.choice(["", "", "", "", "-x", "."]), time, end, 1.0))
        time = end + rng.choice([0, 0, 0, 0, 0.1, 2])
    shown, last_end = [], 0.0
    for number, cue in enumerate(as_srt(words).strip().split("\n\n"), start=1):
        heading, times, *lines = cue.split("\n")
        start, end = (60 * int(m) + float(f"{s}.{ms}") for m, s, ms in re.findall(r"00:(\d\d):(\d\d),(\d{3})", times))
        assert heading == str(number)
        assert last_end <= start < end <= start + 7.001
        assert 1 <= len(lines) <= 2
        assert max(map(len, lines)) <= 42
        shown, last_end = shown + " ".join(lines).split(), end
    assert shown == [word.text for word in words]
