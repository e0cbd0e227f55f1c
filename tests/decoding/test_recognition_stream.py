import random

import numpy as np
import pytest
import torch

from seqtrain.data.errors import InputError
from seqtrain.data.tokenizer import Tokenizer
from seqtrain.decoding import recognition_stream
from seqtrain.decoding.recognition_stream import WordEnding
from seqtrain.decoding.recognizer import Recognizer
from seqtrain.decoding.transducer_greedy import greedy_search
from seqtrain.decoding.words import Emission, timed_words
from tests.models.tiny import SAMPLE_RATE, random_audio, random_pieces, tiny_streaming_transducer, tiny_transducer

TOKENIZER = Tokenizer.train(["one two"], "char", 0)


def talkative_recognizer(device="cpu", chunk_ms=160, **options):
    """Its labels follow the audio and the labels before, and include blanks and word marks."""
    model = tiny_streaming_transducer(vocab_size=len(TOKENIZER), **options).double()
    with torch.no_grad():
        encoded, _ = model.encode(clip(8000)[None], torch.tensor([8000]))
        projection = model.joint.encoder_projection
        projection.weight.mul_(1 / encoded[0].std(dim=0).mean())
        projection.bias.copy_(-projection.weight @ encoded[0].mean(dim=0))
        model.joint.output.bias.zero_()
        model.joint.output.bias[[model.blank, TOKENIZER.encode("o")[0]]] = torch.tensor([0.3, 0.1]).double()
    return Recognizer(model.to(device), TOKENIZER, chunk_ms=chunk_ms)


def clip(length):
    return random_audio([length])[0][0, :length].double()


def heard(stream, pieces):
    return [word for piece in pieces for word in stream.feed(piece)] + stream.finish()


def text_of(words):
    return "".join(word.text if isinstance(word, WordEnding) else f" {word.text}" for word in words).strip()


@pytest.mark.parametrize("durations", [None, [0, 1, 2, 5]], ids=["rnnt", "tdt"])
@pytest.mark.parametrize(
    ("predictor", "encoder"),
    [("stateless", {"attention_window": 3}), ("lstm", {"subsampling": 8, "conv_norm": "layer"})],
    ids=["stateless", "lstm"],
)
def test_words_are_those_of_the_masked_pass_however_the_audio_is_cut(device, durations, predictor, encoder):
    recognizer = talkative_recognizer(device, predictor=predictor, encoder=encoder, joint={"durations": durations})
    model, stream, rng, texts = recognizer.model, recognizer.stream(), random.Random(0), []
    for length in (20000, 1500, 30):
        samples = clip(length)
        encoded = model.encode(samples[None].to(device), torch.tensor([length], device=device), 160)
        expected = timed_words(
            greedy_search(model, *encoded)[0], TOKENIZER, model.frame_seconds, limit=length / SAMPLE_RATE
        )
        words = heard(stream, [samples])
        assert heard(stream, random_pieces(samples, rng) if length > 2000 else samples.split(1)) == words
        assert text_of(words) == text_of(expected)
        if not any(isinstance(word, WordEnding) for word in words):
            assert [word[:3] for word in words] == [word[:3] for word in expected]
            assert [word.confidence for word in words] == pytest.approx([word.confidence for word in expected])
        texts += [word.text for word in words]
    assert len(set(texts)) > 2


@pytest.mark.parametrize("sample_rate", [SAMPLE_RATE, 44100, 6000])
def test_a_stream_at_any_rate_equals_transcription_with_its_chunk_size(sample_rate):
    recognizer, samples = talkative_recognizer(), clip(2 * sample_rate).float().numpy()
    model = recognizer.model.float()
    words = heard(recognizer.stream(sample_rate=sample_rate), random_pieces(samples, random.Random(1)))
    assert text_of(words) == recognizer.transcribe(samples, sample_rate=sample_rate)
    assert text_of(words) != Recognizer(model, TOKENIZER).transcribe(samples, sample_rate=sample_rate)


def test_no_audio_has_no_words():
    assert heard(talkative_recognizer().stream(), [np.zeros(0)]) == []


def scripted_words(monkeypatch, script):
    """Stream 5 s in chunks of two frames while the search emits `script`, a character a frame and `.` for the blank.

    Returns the words by the number of frames that had been heard when they came.
    """
    labels = {piece.replace("▁", " "): label for label, piece in enumerate(TOKENIZER.pieces(range(len(TOKENIZER))))}

    class Search:
        def __init__(self, model):
            self.frames = enumerate(script.ljust(125, "."))

        def feed(self, encoded):
            frames = [next(self.frames) for _ in encoded[0]]
            return [[Emission(labels[piece], frame, 0, 1.0) for frame, piece in frames if piece != "."]]

    monkeypatch.setattr(recognition_stream, "GreedySearch", Search)
    stream = talkative_recognizer(chunk_ms=80).stream()
    stream.feed(np.zeros(60))  # the look-ahead
    timeline = {frames: words for frames in range(2, 124, 2) if (words := stream.feed(np.zeros(640)))}
    return timeline, stream


def test_a_word_is_final_when_the_next_begins_or_after_a_pause(monkeypatch):
    timeline, stream = scripted_words(monkeypatch, " one.. two" + "." * 30 + " " + "." * 70 + "to")
    assert {frames: text_of(words) for frames, words in timeline.items()} == {8: "one", 30: "two"}
    assert stream.partial == "to"
    assert stream.finish() == [("to", 4.44, 4.52, 1.0)]


@pytest.mark.parametrize("script", [" on" + "." * 30 + "e two", " " + "one" * 30])
def test_a_word_that_goes_on_after_it_was_given_out_is_joined_up(monkeypatch, script):
    timeline, _ = scripted_words(monkeypatch, script)
    words = [word for words in timeline.values() for word in words]
    assert isinstance(words[1], WordEnding)
    assert text_of(words) == script.replace(".", "").strip()


def kept_bytes(value):
    """Of the arrays and lists that an object keeps alive, apart from the model and the tokenizer."""
    if isinstance(value, torch.Tensor):
        return value.untyped_storage().nbytes()
    if isinstance(value, np.ndarray):
        return value.nbytes if value.base is None else kept_bytes(value.base)
    if isinstance(value, list | tuple):
        return sum(8 + kept_bytes(item) for item in value)
    if isinstance(value, torch.nn.Module | Tokenizer) or not hasattr(value, "__dict__"):
        return 0
    return kept_bytes(list(vars(value).values()))


@pytest.mark.parametrize("minutes", [0.5, pytest.param(60, marks=pytest.mark.slow)])
def test_the_state_does_not_grow(minutes):
    recognizer = talkative_recognizer(chunk_ms=1280, encoder={"layers": 1}, joint={"durations": [1, 4]})
    stream, sizes, words = recognizer.stream(sample_rate=16000), [], 0
    for number in range(round(minutes * 60 / 1.28)):
        words += len(stream.feed(clip(20480 + number)[:20480]))
        sizes.append(kept_bytes(stream) - kept_bytes(stream._held))
        assert len(stream._held) < 50
    assert words > minutes * 2
    assert max(sizes[5:]) == min(sizes[5:]) < 300_000


@pytest.mark.parametrize(
    ("features", "advice"), [({}, "finetune=streaming"), ({"kind": "nemo"}, "normalised over the whole recording")]
)
def test_a_model_that_cannot_stream_says_what_to_do(features, advice):
    model = tiny_transducer(features=features)
    with pytest.raises(InputError, match=advice):
        Recognizer(model, TOKENIZER).stream()
    with pytest.raises(InputError, match=advice):
        Recognizer(model, TOKENIZER, chunk_ms=160)


@pytest.mark.parametrize(
    "options",
    [{"chunk_ms": size} for size in (0, -40, 100, "long", 10**9)] + [{"sample_rate": rate} for rate in (0, 16, "x")],
)
def test_refuses_impossible_options(options):
    with pytest.raises(InputError, match=r"multiple of the model's frame|hertz"):
        talkative_recognizer().stream(**options)


def test_refuses_a_beam():
    with pytest.raises(InputError, match="beam_size to 1"):
        Recognizer(tiny_streaming_transducer(), TOKENIZER, beam_size=2).stream()


@pytest.mark.parametrize("bad", [np.full(9, np.nan), np.zeros(9, np.int16), np.zeros((9, 2)), b"\0\0"])
def test_refused_samples_leave_the_stream_as_it_was(bad):
    stream, samples = talkative_recognizer().stream(), clip(6000)
    expected = heard(stream, [samples])
    words = stream.feed(samples[:2500])
    with pytest.raises(InputError, match="samples"):
        stream.feed(bad)
    assert words + heard(stream, [samples[2500:]]) == expected
