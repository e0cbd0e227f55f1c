import numpy as np
import pytest
import soundfile
import torch
import torchaudio

from seqtrain.data.audio import audio_duration, read_audio
from seqtrain.data.errors import InputError
from seqtrain.data.resampling import resample

FORMATS = {"wav": {}, "flac": {}, "mp3": {}, "ogg": {}, "opus": {"format": "OGG", "subtype": "OPUS"}}


def sweep(rate, seconds):
    """No part of it is like another, so that a shift of one sample shows."""
    time = np.arange(round(rate * seconds)) / rate
    return 0.5 * np.sin(2 * np.pi * (300 + 100 * time) * time)


def save(folder, suffix, samples, rate):
    soundfile.write(path := folder / f"a.{suffix}", samples, rate, **FORMATS[suffix])
    return path


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("suffix", "rate", "limit"),
    [
        ("wav", 44100, 2e-3),
        ("wav", 22051, 2e-3),
        ("flac", 8000, 2e-3),
        ("flac", 96000, 2e-3),
        ("mp3", 44100, 0.05),
        ("opus", 48000, 0.05),
    ],
)
@pytest.mark.parametrize("gains", [[0.8], [1.2, 0.4]], ids=["mono", "stereo"])
def test_any_format_rate_and_channels_give_the_same_sound(tmp_path, suffix, rate, limit, gains):
    path = save(tmp_path, suffix, np.outer(sweep(rate, 1), gains), rate)
    assert audio_duration(path) == 1
    assert relative_error(read_audio(path, 16000)[400:-400], 0.8 * sweep(16000, 1)[400:-400]) < limit


@pytest.mark.parametrize(
    ("suffix", "rate", "limit"),
    [("flac", 16000, 0), ("mp3", 44100, 1e-6), ("ogg", 16000, 1e-6), ("opus", 48000, 1e-3), ("opus", 16000, 0.02)],
)
def test_an_offset_gives_the_samples_that_reading_from_the_start_does(tmp_path, suffix, rate, limit):
    """An Opus decoder that starts elsewhere never quite forgets it. A shift of one sample would be an error of 0.04."""
    rng = np.random.default_rng(0)
    path = save(tmp_path, suffix, sweep(rate, 4) + 0.01 * rng.normal(size=4 * rate), rate)
    whole = read_audio(path, rate)
    for start in [1, *rng.integers(len(whole) - 500, size=20), len(whole) - 500]:
        assert relative_error(read_audio(path, rate, start / rate, 1000 / rate), whole[start : start + 1000]) <= limit


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_truncated_file_is_corrupt(tmp_path, suffix):
    path = save(tmp_path, suffix, np.random.default_rng(0).uniform(-0.5, 0.5, 80000), 16000)
    content = path.read_bytes()
    for share in (0, 0.001, 0.6, 0.95):
        path.write_bytes(content[: int(share * len(content))])
        for read in (audio_duration, lambda path: read_audio(path, 16000)):
            with pytest.raises(InputError, match=f"a.{suffix}: cannot read the audio"):
                read(path)


def test_a_wav_written_to_a_pipe_is_not_truncated(tmp_path):
    content = bytearray((path := save(tmp_path, "wav", sweep(8000, 1), 8000)).read_bytes())
    content[4:8] = content[40:44] = b"\xff" * 4
    path.write_bytes(content)
    assert len(read_audio(path, 8000)) == 8000


@pytest.mark.parametrize("rates", [(90, 100), (110, 100), (97, 100), (44100, 16000), (8000, 16000), (48000, 8000)])
@pytest.mark.parametrize("length", [1, 87, 5003])
def test_resampling_agrees_with_torchaudio(rates, length):
    samples = np.random.default_rng(0).uniform(-1, 1, length)
    expected = torchaudio.functional.resample(torch.from_numpy(samples), *rates).numpy()
    with torch.autocast("cpu"):
        np.testing.assert_allclose(resample(samples.astype(np.float32), *rates), expected, atol=1e-6)
