import numpy as np
import pytest
import soundfile
import torch

from seqtrain.data.audio import resample
from seqtrain.data.errors import InputError
from seqtrain.data.tokenizer import Tokenizer
from seqtrain.decoding.recognizer import Recognizer
from seqtrain.decoding.transducer_beam import beam_search
from tests.models.tiny import SAMPLE_RATE, random_audio, tiny_transducer


def tiny_recognizer(device="cpu", **joint):
    tokenizer = Tokenizer.train(["one two three"], "char", 0)
    return Recognizer(tiny_transducer(vocab_size=len(tokenizer), joint=joint).to(device), tokenizer)


def clip(length):
    return random_audio([length])[0][0, :length].numpy()


def test_a_list_is_transcribed_in_order_whatever_the_batching():
    recognizer, clips = tiny_recognizer(), [clip(length) for length in (3000, 500, 0, 2000, 900)]
    one_by_one = [recognizer.transcribe(samples) for samples in clips]
    assert len(set(one_by_one)) > 3
    assert recognizer.transcribe(clips) == one_by_one
    assert recognizer.transcribe(clips, batch_seconds=0.4) == one_by_one
    assert recognizer.transcribe([]) == []


@pytest.mark.parametrize("durations", [None, [0, 1, 2]])
def test_n_best_lists_add_up_the_spellings_of_each_text(device, durations):
    greedy, clips = tiny_recognizer(device, durations=durations), [clip(length) for length in (900, 0, 500)]
    model, tokenizer = greedy.model, greedy.tokenizer
    model.joint.output.bias.data[[model.blank, *tokenizer.encode("o")]] += 2  # "o", "▁o" and "o▁" all read "o"
    recognizer = Recognizer(model, tokenizer, beam_size=16)
    lists = recognizer.transcribe_n_best(clips)
    assert recognizer.transcribe(clips) == [transcripts[0].text for transcripts in lists]
    assert Recognizer(model, tokenizer, beam_size=16, n_best=2).transcribe_n_best(clips) == [x[:2] for x in lists]

    audio = torch.from_numpy(clips[0])[None].to(device)
    (beam,) = beam_search(model, *model.encode(audio, torch.tensor([900], device=device)), 16)
    transcripts = recognizer.transcribe_n_best(clips[0])
    assert transcripts[0].text == lists[0][0].text
    assert len(transcripts) < len(beam)
    assert transcripts == sorted(transcripts, key=lambda transcript: -transcript.score)
    for text, score in transcripts:
        spellings = [hypothesis.score for hypothesis in beam if tokenizer.decode(hypothesis.labels) == text]
        assert score == pytest.approx(np.logaddexp.reduce(spellings), abs=1e-3)
    with pytest.raises(InputError, match="greedy search has no N-best list"):
        greedy.transcribe_n_best(clips)


def test_files_arrays_and_tensors_agree(device, tmp_path):
    recognizer, samples = tiny_recognizer(device), clip(4000)
    soundfile.write(tmp_path / "clip.wav", samples, 16000, subtype="FLOAT")
    expected = recognizer.transcribe(resample(samples, 16000, SAMPLE_RATE))
    assert expected
    assert recognizer.transcribe(tmp_path / "clip.wav") == expected
    assert recognizer.transcribe(str(tmp_path / "clip.wav")) == expected
    assert recognizer.transcribe(torch.from_numpy(samples).to(device), sample_rate=16000) == expected


@pytest.mark.parametrize("samples", [np.zeros((2, 800), np.float32), np.zeros(800, np.int16)])
def test_ambiguous_samples_are_refused(samples):
    with pytest.raises(InputError, match="floating-point and mono"):
        tiny_recognizer().transcribe(samples)


def test_arguments_of_the_wrong_type_are_refused():
    with pytest.raises(InputError, match="not a NoneType"):
        tiny_recognizer().transcribe(None)
    with pytest.raises(InputError, match="one recording and its transcript"):
        tiny_recognizer().align([clip(800)], ["two"])


@pytest.mark.parametrize("durations", [None, [0, 1, 2]])
def test_alignment_times_every_word_in_order(device, durations):
    recognizer = tiny_recognizer(device, durations=durations)
    two, one = recognizer.align(clip(SAMPLE_RATE), "two one")
    assert (two.text, one.text) == ("two", "one")
    assert 0 <= two.start <= two.end <= one.start < one.end <= 1
    assert recognizer.align(clip(800), "") == []


def test_alignment_says_why_it_is_impossible():
    with pytest.raises(InputError, match="cannot spell 'x'"):
        tiny_recognizer().align(clip(800), "one x")
    with pytest.raises(InputError, match="too short"):
        tiny_recognizer(durations=[1, 2]).align(clip(800), "one two three")


def test_odd_samples(tmp_path):
    recognizer, samples = tiny_recognizer(), torch.as_tensor(clip(800))
    assert recognizer.transcribe(samples[None]) == recognizer.transcribe(samples)
    with pytest.raises(InputError, match="too short"):
        recognizer.align(samples[:0], "one")
    soundfile.write(tmp_path / "nan.wav", (samples * torch.nan).numpy(), SAMPLE_RATE, subtype="FLOAT")
    for audio in (samples * torch.nan, tmp_path / "nan.wav"):
        with pytest.raises(InputError, match="NaN or infinite"):
            recognizer.transcribe(audio)
