import numpy as np
import pytest
import torch

from seqtrain.data.errors import InputError
from seqtrain.training import streaming_scores
from seqtrain.training.emission_delay import end_of_speech
from seqtrain.training.finetuning.causal_kernels import causal_kernels
from seqtrain.training.normalization import named_normalization
from seqtrain.training.streaming_scores import Streamed, stream_batch, streaming_metrics
from tests.decoding.test_recognition_stream import clip, talkative_recognizer
from tests.models.tiny import SAMPLE_RATE, random_audio, tiny_streaming_transducer, tiny_transducer


@pytest.mark.parametrize("noise", [0, 0.001, 0.03])
@pytest.mark.parametrize("gain", [1, 0.02])
@pytest.mark.parametrize("end", [1.23, 2.0])
def test_the_end_of_speech_is_found_through_noise_clicks_and_offset(noise, gain, end):
    time = np.arange(32000) / 16000
    speech = 0.3 * np.sin(2000 * time) * ((abs(time - 0.4) < 0.1) | ((time >= 0.8) & (time < end)))
    clicks = 0.5 * np.sin(9000 * time) * ((abs(time - 1.6) < 0.01) | (time > 1.97))
    samples = speech + clicks + noise * np.random.default_rng(0).standard_normal(len(time)) + 0.05
    assert end_of_speech(gain * samples.astype(np.float32), 16000) == pytest.approx(end)


@pytest.mark.parametrize("length", [0, 100, 5000])
def test_silence_has_no_end_of_speech(length):
    assert end_of_speech(np.zeros(length, np.float32), 16000) is None


@pytest.mark.parametrize("chunk_ms", [80, 320])
def test_the_delay_ends_when_a_real_stream_has_the_last_letter(chunk_ms):
    recognizer, samples = talkative_recognizer(), clip(7740)  # whole chunks, and their look-ahead
    stream, letters, arrival = recognizer.stream(chunk_ms=chunk_ms), "", None
    final = ""
    for count, piece in enumerate(samples.split(20), start=1):
        final += "".join(word.text for word in stream.feed(piece))
        if letters != (letters := "".join(filter(str.isalnum, final + stream.partial))):
            arrival = count * 20 / SAMPLE_RATE
    samples = samples[:7719]  # too few for a further frame
    (result,) = stream_batch(recognizer, samples[None], torch.tensor([len(samples)]), [chunk_ms])
    assert result[chunk_ms].delay == pytest.approx(arrival - end_of_speech(samples.numpy(), SAMPLE_RATE))


def test_long_recordings_are_scored_the_same_without_a_mask(device, monkeypatch):
    recognizer, (audio, lengths) = talkative_recognizer(device), random_audio([6000, 2500], device)
    masked = stream_batch(recognizer, audio.double(), lengths, [80, 320])
    monkeypatch.setattr(streaming_scores, "_LONGEST_MASKED_SECONDS", 0.5)
    monkeypatch.setattr(recognizer.model, "encode", None)
    assert stream_batch(recognizer, audio.double(), lengths, [80, 320]) == masked


def test_delays_count_only_where_the_last_word_is_right():
    heard = [("a B", 0.1), ("x b", 0.2), ("a b", 0.6), ("a", -0.9), ("a b", None)]
    results = [{80: Streamed(*pair), 160: Streamed("", None)} for pair in heard]
    assert streaming_metrics(["a b"] * 5, results, named_normalization("lower")) == pytest.approx(
        {"wer_80ms": 0.2, "delay_80ms": 0.2, "delay_p90_80ms": 0.52, "wer_160ms": 1.0}
    )


def test_an_offline_model_that_never_convolves_ahead_is_unchanged_by_becoming_causal():
    offline, streaming, batch = tiny_transducer(), tiny_streaming_transducer(), random_audio([4000])
    for block in offline.encoder.blocks:
        block.convolution.depthwise.weight.data[..., 3:] = 0
    streaming.load_state_dict(offline.state_dict() | causal_kernels(offline, streaming))
    torch.testing.assert_close(streaming.encode(*batch), offline.encode(*batch))
    assert not causal_kernels(streaming, streaming)
    with pytest.raises(InputError, match="stays one"):
        causal_kernels(streaming, offline)
