import pytest
import torch
from torchaudio.compliance import kaldi

from seqtrain.data.corpus import read_corpus
from seqtrain.models.transducer.features import KaldiFilterbank
from seqtrain.models.transducer.spec_augment import SpecAugment
from tests.models.tiny import random_audio


def kaldi_features(samples, sample_rate, mel_bins):
    options = {"dither": 0, "snip_edges": False, "high_freq": -400}
    return kaldi.fbank(samples[None].cpu().double(), sample_frequency=sample_rate, num_mel_bins=mel_bins, **options)


@pytest.mark.parametrize(("sample_rate", "mel_bins"), [(16000, 80), (8000, 40), (22050, 64)])
def test_each_item_of_a_batch_matches_kaldi(device, sample_rate, mel_bins):
    audio, lengths = random_audio([4000, 2479, 2480, 1601, 777], device)
    features, frame_counts = KaldiFilterbank(sample_rate, mel_bins).to(device)(audio, lengths)
    for samples, length, actual, frames in zip(audio, lengths, features, frame_counts, strict=True):
        expected = kaldi_features(samples[:length], sample_rate, mel_bins)
        torch.testing.assert_close(actual[:frames].cpu().double(), expected, atol=1e-3, rtol=0)


def test_speech_matches_kaldi():
    samples = torch.from_numpy(read_corpus("demo:val")[0].read(8000))
    features, _ = KaldiFilterbank(8000, 40)(samples[None], torch.tensor([len(samples)]))
    torch.testing.assert_close(features[0].double(), kaldi_features(samples, 8000, 40), atol=1e-3, rtol=0)


def test_autocast_changes_nothing(device):
    filterbank, batch = KaldiFilterbank().to(device), random_audio([3000, 900], device)
    with torch.autocast(device.type, torch.bfloat16):
        actual = filterbank(*batch)
    torch.testing.assert_close(actual, filterbank(*batch), atol=0, rtol=0)


@pytest.mark.parametrize("length", [0, 1, 50])
def test_audio_shorter_than_a_hop_gives_one_finite_frame(length):
    features, frame_counts = KaldiFilterbank()(torch.rand(1, max(length, 1)), torch.tensor([length]))
    assert features.shape == (1, 1, 80)
    assert features.isfinite().all()
    assert frame_counts.tolist() == [1]


def test_normalization_is_fitted_to_real_frames_only():
    filterbank, batch = KaldiFilterbank(), random_audio([16000, 1000])
    filterbank.fit_normalization([batch])
    features, frame_counts = filterbank(*batch)
    frames = torch.cat([item[:count] for item, count in zip(features, frame_counts, strict=True)])
    torch.testing.assert_close(frames.mean(0), torch.zeros(80), atol=1e-5, rtol=0)
    torch.testing.assert_close(frames.std(0, correction=0), torch.ones(80))


def test_spec_augment_zeroes_whole_bands_and_spans_in_training_only(device):
    torch.manual_seed(0)
    augment = SpecAugment(freq_masks=2, freq_width=10, time_masks_per_frame=0.01, time_width=20)
    features = torch.ones(64, 300, 40, device=device)
    masked = augment(features) == 0
    spans, bands = masked.all(dim=2), masked.all(dim=1)
    assert torch.equal(masked, spans[:, :, None] | bands[:, None, :])
    assert spans.sum(1).max() <= 3 * 20
    assert bands.sum(1).max() <= 2 * 10
    assert 25 < spans.sum(1).float().mean() < 33
    assert len(bands.unique(dim=0)) > 50
    assert torch.equal(augment.eval()(features), features)
