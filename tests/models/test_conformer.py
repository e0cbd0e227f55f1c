import math

import pytest
import torch

from seqtrain.models.transducer.attention import RelativeSelfAttention, relative_positions
from tests.models.tiny import random_audio, tiny_transducer


@pytest.mark.parametrize("frames", [1, 2, 7])
def test_attention_follows_its_formula(device, frames):
    torch.manual_seed(frames)
    dim, heads = 16, 2
    attention = RelativeSelfAttention(dim, heads, dropout=0.0, bias=True)
    u, v = (torch.nn.init.normal_(bias) for bias in (attention.content_bias, attention.position_bias))
    x = torch.randn(frames, dim)

    def encoding(distance):
        waves = [wave(distance / 10000 ** (i / dim)) for i in range(0, dim, 2) for wave in (math.sin, math.cos)]
        return attention.position(torch.tensor(waves)).view(heads, -1)

    queries, keys, values = (part.view(frames, heads, -1) for part in attention.query_key_value(x).chunk(3, dim=-1))
    rows = []
    for i, query in enumerate(queries):
        scores = [((query + u[:, 0]) * key + (query + v[:, 0]) * encoding(i - j)).sum(-1) for j, key in enumerate(keys)]
        weights = (torch.stack(scores) / math.sqrt(dim / heads)).softmax(dim=0)
        rows.append((weights[:, :, None] * values).sum(0).flatten())
    expected = attention.output(torch.stack(rows))

    nothing_hidden = torch.zeros(frames, dtype=torch.bool, device=device)
    actual = attention.to(device)(x[None].to(device), relative_positions(frames, dim, device), nothing_hidden)
    torch.testing.assert_close(actual[0].cpu(), expected)


@pytest.mark.parametrize(
    "encoder",
    [{}, {"subsampling": 8, "conv_norm": "layer", "bias": False, "scale_input": False, "attention_window": 1}],
    ids=["4x", "8x"],
)
def test_output_does_not_depend_on_the_batch(device, encoder):
    model = tiny_transducer(encoder=encoder).to(device, torch.float64)
    audio, lengths = random_audio([5000, 4321, 2600, 1999, 1040, 81, 3], device)
    encoded, frame_counts = model.encode(audio.double(), lengths)
    for samples, length, together, frames in zip(audio.double(), lengths, encoded, frame_counts, strict=True):
        alone, _ = model.encode(samples[None, :length], length[None])
        torch.testing.assert_close(together[:frames], alone[0], atol=1e-10, rtol=0)


def test_a_window_bounds_what_a_frame_hears():
    encoder = tiny_transducer(encoder={"attention_window": 3, "conv_kernel": 1}).encoder
    features = torch.randn(1, 120, 20, requires_grad=True)
    encoder(features, torch.tensor([120]))[0][0, 15, 0].backward()
    heard = features.grad[0].any(dim=1).nonzero()
    reach = 4 * 2 * 3 + 3  # two layers of three frames of four features, and the subsampling's own reach
    assert (heard.min(), heard.max()) == (4 * 15 - reach, 4 * 15 + reach)


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        ({"heads": 3}, "heads"),
        ({"subsampling": 6}, "4 or 8"),
        ({"conv_kernel": 4}, "odd"),
        ({"conv_norm": "x"}, "norm"),
    ],
)
def test_refuses_impossible_shapes(encoder, message):
    with pytest.raises(ValueError, match=message):
        tiny_transducer(encoder=encoder)
