import itertools
import random
import tracemalloc

import numpy as np
import pytest
import soundfile
import torch

from seqtrain.data.errors import InputError
from seqtrain.data.utterance import Utterance
from seqtrain.decoding.pauses import find_pauses
from seqtrain.decoding.recognizer import Recognizer
from seqtrain.decoding.recording import Recording
from seqtrain.decoding.windows import Candidate, Span, Windows
from seqtrain.decoding.words import Emission
from tests.decoding.dictation import FRAME_SECONDS, TOKENIZER, dictate, dictation_recognizer
from tests.models.tiny import SAMPLE_RATE, random_audio, tiny_streaming_transducer

A_FRAME = FRAME_SECONDS + 1e-6


@pytest.mark.parametrize(("durations", "beam_size"), [(None, 1), ([0, 1, 2], 1), (None, 3), ([0, 1, 2], 3)])
@pytest.mark.parametrize(("pause_chance", "window"), [(0, 2), (0, 3.3), (0.15, 2.5)])
def test_no_word_is_lost_or_doubled_at_the_joins(device, durations, beam_size, pause_chance, window):
    recognizer = dictation_recognizer(durations, device, beam_size=beam_size, window_seconds=window)
    samples, said, starts = dictate(80, seed=beam_size, pause_chance=pause_chance)
    words = recognizer.transcribe_words(samples)
    assert [word.text for word in words] == said
    assert [word.start for word in words] == pytest.approx(starts, abs=A_FRAME)
    assert recognizer.model.longest <= (window + FRAME_SECONDS) * SAMPLE_RATE < len(samples) / 8


@pytest.mark.parametrize("word", ["a", "no"])
def test_a_word_said_over_and_over_keeps_its_count(word):
    samples, said, _ = dictate(150, vocabulary=[word])
    assert dictation_recognizer(window_seconds=2).transcribe(samples).split() == said


def test_files_segments_lists_and_padded_batches_agree(tmp_path):
    recognizer = dictation_recognizer(window_seconds=3)
    (samples, said, starts), (short, said_in_short, _) = dictate(40, pause_chance=0.1), dictate(2)
    soundfile.write(path := tmp_path / "long.flac", np.concatenate([short, samples]), SAMPLE_RATE)
    offset = len(short) / SAMPLE_RATE
    overshooting = Utterance(path, 1000.0, offset=offset)
    texts = recognizer.transcribe([samples, short, path, overshooting], batch_seconds=7)
    assert [text.split() for text in texts] == [said, said_in_short, said_in_short + said, said]
    for words in (recognizer.transcribe_words(overshooting), recognizer.align(overshooting, " ".join(said))):
        assert [word.start - offset for word in words] == pytest.approx(starts, abs=A_FRAME)
    padded = torch.nn.utils.rnn.pad_sequence([torch.tensor(samples), torch.tensor(short)], batch_first=True)
    assert recognizer.transcribe_batch(padded, torch.tensor([len(samples), len(short)])) == texts[:2]
    assert recognizer.model.longest <= 3 * SAMPLE_RATE


def test_a_file_is_never_in_memory_whole(tmp_path):
    samples, said, _ = dictate(5)
    soundfile.write(tmp_path / "long.wav", np.pad(samples, (0, 600 * SAMPLE_RATE)), SAMPLE_RATE)
    recognizer = dictation_recognizer()
    tracemalloc.start()  # which sees NumPy's arrays
    text = recognizer.transcribe(tmp_path / "long.wav", batch_seconds=60)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert text.split() == said
    assert peak < 600 * SAMPLE_RATE * 4 / 2


def test_a_long_recording_has_an_n_best_list():
    recognizer, (samples, said, _) = dictation_recognizer(beam_size=4, window_seconds=3), dictate(20)
    texts, scores = zip(*recognizer.transcribe_n_best(samples), strict=True)
    assert texts[0].split() == said
    assert len(set(texts)) == len(texts) > 1
    assert list(scores) == sorted(scores, reverse=True)


@torch.no_grad()
def test_in_chunks_a_long_recording_gives_what_one_pass_gives():
    model = tiny_streaming_transducer(vocab_size=len(TOKENIZER), joint={"durations": [1, 2]})
    samples = random_audio([31 * SAMPLE_RATE])[0][0, : 31 * SAMPLE_RATE]
    whole, in_blocks = (Recognizer(model, TOKENIZER, chunk_ms=1280, window_seconds=size) for size in (40, 2))
    assert in_blocks.transcribe(samples) == whole.transcribe(samples) != ""


def test_windows_cover_any_recording_and_overlap_only_where_there_is_no_pause():
    rng = random.Random(0)
    for _ in range(300):
        windows, frames = Windows(rng.uniform(2, 40), rng.uniform(1, 30), 0.04), rng.randint(1, 5000)
        pauses = rng.choices(range(frames + 1), k=rng.randint(0, 12))
        spans = windows.cover(frames, [pause * 0.04 for pause in pauses])
        assert (spans[0].start, spans[-1].stop) == (0, frames)
        assert all(0 < stop - start <= windows.size for start, stop in spans)
        for before, after in itertools.pairwise(spans):
            assert before.stop - after.start == windows.overlap or (before.stop == after.start in pauses)


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        ([10, 60, 70, 80], [110], [10, 60, 70, 80, 110]),  # only one hears the overlap
        ([10], [65, 75, 85, 110], [10, 65, 75, 85, 110]),
        ([10, 66, 70, 86], [67, 71, 84, 110], [10, 66, 70, 84, 110]),  # they disagree, and the longest pause decides
    ],
)
def test_windows_that_share_no_label(left, right, expected):
    lists = [
        [Candidate([Emission(label, x, 0, 1.0) for x in frames], 0.0)] for label, frames in enumerate([left, right])
    ]
    ((path, _),) = Windows(4, 4, 0.04).join([Span(0, 100), Span(50, 150)], lists, 1)
    assert [emission.frame for emission in path] == expected


@pytest.mark.parametrize("gain", [1, 1e-3])
def test_pauses_are_found_at_any_level_and_not_in_soft_speech(gain):
    parts = [(0.5, 0), (1, 1), (0.3, 0), (1, 1), (0.08, 0), (1, 1), (0.6, 0.03), (0.2, 0), (1, 1), (0.5, 0)]
    levels = np.concatenate([np.full(round(1000 * seconds), level + 0.002) for seconds, level in parts])
    noise = gain * levels * np.random.default_rng(0).normal(size=len(levels))
    assert find_pauses(Recording(noise, 1000)) == pytest.approx([4.58, 1.65], abs=0.03)


@pytest.mark.parametrize("durations", [None, [0, 1, 2]])
@pytest.mark.parametrize("pause_chance", [0, 0.2])
def test_a_long_recording_is_aligned_in_sections(device, durations, pause_chance):
    recognizer = dictation_recognizer(durations, device, window_seconds=4)
    samples, said, starts = dictate(90, pause_chance=pause_chance)
    wrong = [*range(40, 52), 70]  # more than a window in a row
    written = ["tot" if index in wrong else word for index, word in enumerate(said)]
    words = recognizer.align(samples, " ".join(written))
    assert [word.text for word in words] == written
    for index, (word, start) in enumerate(zip(words, starts, strict=True)):
        if index in wrong:
            assert word.confidence < 0.5
        elif not {index - 1, index + 1} & set(wrong):
            assert word.start == pytest.approx(start, abs=A_FRAME)
            assert word.confidence > 0.9
    assert recognizer.model.longest <= 4 * SAMPLE_RATE


def test_a_long_transcript_of_something_else_is_refused():
    with pytest.raises(InputError, match="from 0 s to 120 s the model hears too little of the transcript"):
        dictation_recognizer().align(np.zeros(120 * SAMPLE_RATE, np.float32), "one " * 400)


@pytest.mark.parametrize("setting", [{"window_seconds": 1}, {"window_seconds": np.inf}, {"segment_seconds": np.nan}])
def test_bad_settings_are_refused(setting):
    with pytest.raises(InputError, match=f"decoding.{next(iter(setting))} must be"):
        dictation_recognizer(**setting)
