import numpy as np
import pytest
import torch

from seqtrain.data.audio import pad_audio
from seqtrain.training.finetuning.encoder_cache import EncoderCache
from seqtrain.training.loading import build_model

SETTINGS = {
    "architecture": "transducer",
    "features": {"mel_bins": 16},
    "spec_augment": {"freq_width": 8},
    "encoder": {"dim": 16, "layers": 1, "heads": 2, "feed_forward_dim": 16, "subsampling_channels": 4},
    "predictor": {"kind": "stateless", "dim": 8},
    "joint": {"dim": 8},
}
CLIPS = [np.random.default_rng(length).uniform(-1, 1, length) for length in (0, 700, 3000, 3001, 8000)]


@pytest.fixture
def model():
    torch.manual_seed(0)
    return build_model(SETTINGS, 5).eval()


def test_any_batch_gets_what_evaluation_would_and_each_clip_is_encoded_once(model, device, tmp_path):
    model.to(device)
    expected = [model.encode(*(part.to(device) for part in pad_audio([clip])))[0][0] for clip in CLIPS]
    encoded_rows = []
    model.encoder.register_forward_pre_hook(lambda _, inputs: encoded_rows.append(len(inputs[0])))
    rng = np.random.default_rng(0)
    for _ in range(10):
        model.encoder_cache = EncoderCache(model, SETTINGS, tmp_path)  # as in another run
        chosen = rng.permutation(len(CLIPS))[: rng.integers(1, 5)]
        batch = pad_audio([CLIPS[index] for index in chosen], int(rng.integers(1, 4000)))
        with torch.autocast(device.type, torch.bfloat16):
            encoded, frame_counts = model.train().encode(*(part.to(device) for part in batch))
        for rows, count, index in zip(encoded, frame_counts, chosen, strict=True):
            tolerance = 2e-3 if device.type == "cuda" else 1e-5  # cuDNN's convolutions use TF32
            assert (rows[:count] - expected[index]).norm() < tolerance * expected[index].norm()
    assert sum(encoded_rows) == len(CLIPS) == len(list(model.encoder_cache.folder.iterdir()))


def test_whatever_changes_the_outputs_changes_the_folder(model, tmp_path):
    def folder(**encoder):
        return EncoderCache(model, SETTINGS | {"encoder": SETTINGS["encoder"] | encoder}, tmp_path).folder

    seen = [folder(), folder(attention_window=2)]
    model.joint.output.bias.data += 1
    assert folder(dropout=0.3) == seen[0]
    for tensor in (*model.features.state_dict().values(), *model.encoder.state_dict().values()):
        tensor.view(-1)[-1] += 1
        seen.append(folder())
    assert len(set(seen)) == len(seen)


@pytest.mark.parametrize("kept_bytes", [0, 100])
def test_a_truncated_entry_is_computed_again(model, tmp_path, kept_bytes):
    cache, batch = EncoderCache(model, SETTINGS, tmp_path), pad_audio(CLIPS[-1:])
    expected, _ = cache(*batch)
    (entry,) = cache.folder.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(whole[:kept_bytes])
    assert torch.equal(cache(*batch)[0], expected)
    assert entry.read_bytes() == whole
