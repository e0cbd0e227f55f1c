"""A transducer small enough for property tests, and random input for it."""

import torch

from seqtrain.models.transducer import Transducer

VOCAB_SIZE = 7
SAMPLE_RATE = 8000


def tiny_transducer(
    *, features=None, encoder=None, predictor="stateless", joint=None, vocab_size=VOCAB_SIZE, **options
):
    """Seeded and in evaluation mode."""
    torch.manual_seed(0)
    sizes = {"dim": 16, "layers": 2, "heads": 2, "feed_forward_dim": 24, "subsampling_channels": 4, "conv_kernel": 5}
    return Transducer(
        vocab_size,
        features={"sample_rate": SAMPLE_RATE, "mel_bins": 20} | (features or {}),
        spec_augment={"freq_width": 4, "time_width": 5, "time_masks_per_frame": 0.05},
        encoder=sizes | (encoder or {}),
        predictor={"kind": predictor, "dim": 8},
        joint={"dim": 16} | (joint or {}),
        **options,
    ).eval()


def tiny_streaming_transducer(**options):
    """With position biases and batch statistics that matter."""
    model = tiny_transducer(streaming=True, chunks={"sizes_ms": [80, 160, 320], "left_context_ms": 240}, **options)
    for name, tensor in model.encoder.state_dict().items():
        if name.endswith(("_bias", "running_mean")):
            tensor.normal_()
    return model


def random_pieces(samples, rng):
    """Cut into pieces from empty to several chunks long."""
    start = 0
    while start < len(samples):
        size = rng.choice([0, 1, rng.randrange(100), rng.randrange(3000)])
        yield samples[start : start + size]
        start += size


def random_audio(lengths, device="cpu"):
    """Noise whose level wanders, with NaN in the padding."""
    generator = torch.Generator().manual_seed(sum(lengths))
    width = max(lengths) + 200
    levels = torch.rand(len(lengths), width // 400 + 1, generator=generator).repeat_interleave(400, dim=1)[:, :width]
    audio = torch.randn(len(lengths), width, generator=generator) * (0.02 + levels**3) / 4
    for row, length in zip(audio, lengths, strict=True):
        row[length:] = torch.nan
    return audio.to(device), torch.tensor(lengths, device=device)
