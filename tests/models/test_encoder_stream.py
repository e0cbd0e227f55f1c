import collections
import itertools
import random

import pytest
import torch

from seqtrain.models.transducer.encoder_stream import EncoderStream
from tests.models.tiny import random_audio, random_pieces, tiny_streaming_transducer, tiny_transducer

ENCODERS = {
    "4x": {},
    "8x": {"subsampling": 8, "conv_norm": "layer", "bias": False, "scale_input": False},
    "window": {"attention_window": 2},
    "no history": {"attention_window": 0, "conv_kernel": 1},
}


def streamed(model, chunk_ms, pieces):
    stream = EncoderStream(model, chunk_ms)
    return torch.cat([*itertools.chain.from_iterable(map(stream.feed, pieces)), *stream.finish()], dim=1)


@pytest.mark.parametrize("encoder", ENCODERS.values(), ids=ENCODERS)
@torch.no_grad()
def test_a_stream_equals_the_masked_pass_over_a_batch(device, encoder):
    model, rng = tiny_streaming_transducer(encoder=encoder).to(device, torch.float64), random.Random(0)
    # Around the ends of a hop, a chunk and a chunk's look-ahead.
    audio, lengths = random_audio([7001, 1, 39, 119, 120, 1280, 1319, 1320, 1339, 1340, 1341], device)
    for chunk_ms in (round(1000 * model.frame_seconds), 160, 400):
        expected, frame_counts = model.encode(audio.double(), lengths, chunk_ms)
        for samples, length, frames, count in zip(audio, lengths, expected, frame_counts, strict=True):
            actual = streamed(model, chunk_ms, random_pieces(samples[:length], rng))
            torch.testing.assert_close(actual[0], frames[:count], atol=1e-10, rtol=0)


@pytest.mark.parametrize(("sample_rate", "window_ms"), [(22050, 25), (8000, 10), (8000, 130)])
def test_any_framing_streams(sample_rate, window_ms):
    features = {"sample_rate": sample_rate, "window_ms": window_ms}
    model = tiny_streaming_transducer(features=features).double()
    for length in (300, 3333, 3600):
        audio, lengths = random_audio([length])
        expected, _ = model.encode(audio[:, :length].double(), lengths, 40)
        torch.testing.assert_close(streamed(model, 40, audio[0, :length].split(97)), expected, atol=1e-10, rtol=0)


def test_cuts_change_no_bit():
    model, samples = tiny_streaming_transducer(), random_audio([2500])[0][0, :2500]
    assert torch.equal(streamed(model, 80, samples.split(1)), streamed(model, 80, [samples]))


@pytest.mark.parametrize("subsampling", [4, 8])
def test_a_chunk_waits_only_for_the_last_window(subsampling):
    stream = EncoderStream(tiny_streaming_transducer(encoder={"subsampling": subsampling}), 160)
    assert not stream.feed(torch.zeros(1280 + 59))  # 160 ms and 7.5 ms, less a sample
    assert len(stream.feed(torch.zeros(1))) == 1


def test_attention_sees_its_chunk_and_the_left_context():
    encoder = tiny_streaming_transducer(encoder={"layers": 1, "conv_kernel": 1}).encoder
    features = torch.randn(1, 120, 20, requires_grad=True)
    encoder(features, torch.tensor([120]), 4)[0][0, 13, 0].backward()
    heard = features.grad[0].any(dim=1).nonzero()
    assert (heard.min(), heard.max()) == (4 * (12 - 6) - 3, 4 * 16 - 1)


def test_each_training_batch_draws_a_size_or_the_full_context(device):
    model = tiny_streaming_transducer(encoder={"layers": 1, "conv_norm": "layer"}).to(device)
    audio, lengths = random_audio([4000], device)
    batch = audio[:, :4000], lengths
    outputs = {size: model.encode(*batch, size)[0] for size in (80, 160, 320, None)}
    model.training = True  # and not its parts, so that nothing else is random
    drawn = [model.encode(*batch)[0] for _ in range(80)]
    counts = collections.Counter(size for x in drawn for size in outputs if torch.allclose(x, outputs[size], atol=1e-5))
    assert counts.total() == 80
    assert all(8 <= counts[size] <= 32 for size in outputs)


def test_drawing_reads_no_value_on_the_host():
    model = tiny_streaming_transducer().train().to("meta")
    features, lengths = torch.empty(2, 56, 20, device="meta"), torch.tensor([56, 9], device="meta")
    assert model.encoder(features, lengths, model.chunks.draw())[0].shape == (2, 14, 16)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chunks": {"sizes_ms": [100]}}, "multiple of the model's frame of 40 ms"),
        ({"chunks": {"sizes_ms": [0]}}, "multiple"),
        ({"chunks": {"sizes_ms": 160}}, "a list"),
        ({"chunks": {"left_context_ms": -1}}, "left_context_ms"),
        ({"chunks": {"full_context_share": 1}}, "full_context_share"),
        ({"features": {"kind": "nemo"}}, "normalised over the whole recording"),
        ({"streaming": "no"}, "true or false"),
    ],
)
def test_refuses_impossible_settings(options, message):
    with pytest.raises(ValueError, match=message):
        tiny_transducer(**{"streaming": True} | options)
