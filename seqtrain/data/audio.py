"""Audio files as mono float32 samples in [-1, 1]."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import soundfile
import torch
from torch import Tensor
from torchaudio.transforms import Resample

from seqtrain.data.errors import InputError

AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".opus", ".ogg", ".sph")


@contextmanager
def _open(path: Path) -> Iterator[soundfile.SoundFile]:
    try:
        with soundfile.SoundFile(path) as file:
            yield file
    except soundfile.LibsndfileError as error:
        reason = error.error_string if path.exists() else "no such file"
        raise InputError(f"{path}: cannot read the audio: {reason}") from error


def audio_duration(path: Path) -> float:
    """The file's length in seconds, from its header."""
    with _open(path) as file:
        return file.frames / file.samplerate


def read_audio(path: Path, sample_rate: int, offset: float = 0.0, duration: float | None = None) -> np.ndarray:
    """Read `duration` seconds from `offset` on, average the channels and resample."""
    with _open(path) as file:
        rate = file.samplerate
        if start := round(offset * rate):
            if start >= file.frames:
                raise InputError(f"{path}: offset {offset} s lies past the end, at {file.frames / rate:.2f} s")
            file.seek(start)
        samples = file.read(-1 if duration is None else round(duration * rate), dtype="float32", always_2d=True)
    if not np.isfinite(samples).all():
        raise InputError(f"{path}: some samples are NaN or infinite")
    return resample(samples.mean(axis=1), rate, sample_rate)


def resample(samples: np.ndarray, source_rate: int, target_rate: int) -> np.ndarray:
    if source_rate == target_rate or samples.size == 0:
        return samples
    with _one_thread():
        return _resampler(source_rate, target_rate)(torch.from_numpy(samples)).numpy()


@contextmanager
def _one_thread() -> Iterator[None]:
    """A convolution's rounding depends on the number of threads, and a loader's worker has one."""
    threads = torch.get_num_threads()
    if threads > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)


@functools.cache
def _resampler(source_rate: int, target_rate: int) -> Resample:
    return Resample(source_rate, target_rate)


def pad_audio(clips: Sequence[np.ndarray], multiple: int = 1) -> tuple[Tensor, Tensor]:
    """Stack clips into (B, samples), zero-padded to a positive multiple of `multiple`, and return their lengths."""
    lengths = [len(clip) for clip in clips]
    width = max(1, *lengths)
    audio = np.zeros((len(clips), width + -width % multiple), dtype=np.float32)
    for row, clip in zip(audio, clips, strict=True):
        row[: len(clip)] = clip
    return torch.from_numpy(audio), torch.tensor(lengths)
