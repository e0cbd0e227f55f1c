"""Audio files as mono float32 samples in [-1, 1]."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import soundfile
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from seqtrain.data.errors import InputError
from seqtrain.data.resampling import resample
from seqtrain.data.truncation import ends_early, is_cut_short

AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".opus", ".ogg", ".sph")

_MP3_LEAD_IN_SECONDS = 0.5
_LONGEST_VORBIS_PAGE = 255 * 1024  # samples
_UNKNOWN_LENGTH = 1 << 62


@contextmanager
def _open(path: Path) -> Iterator[soundfile.SoundFile]:
    try:
        with soundfile.SoundFile(bytes(path)) as file:
            if is_cut_short(file):
                raise _truncated(path)
            if file.frames >= _UNKNOWN_LENGTH:
                raise InputError(f"{path}: cannot read the audio: its header does not give its length")
            yield file
    except soundfile.LibsndfileError as error:
        reason = error.error_string if path.exists() else "no such file"
        raise InputError(f"{path}: cannot read the audio: {reason}") from error


def _truncated(path: Path) -> InputError:
    return InputError(f"{path}: cannot read the audio: the file is truncated")


def audio_duration(path: Path) -> float:
    """The file's length in seconds, from its header."""
    with _open(path) as file:
        if ends_early(file):
            raise _truncated(path)
        return file.frames / file.samplerate


def read_audio(path: Path, sample_rate: int, offset: float = 0.0, duration: float | None = None) -> np.ndarray:
    """Read `duration` seconds from `offset` on, average the channels and resample."""
    with _open(path) as file:
        rate = file.samplerate
        start = round(offset * rate)
        if start and start >= file.frames:
            raise InputError(f"{path}: offset {offset} s lies past the end, at {file.frames / rate:.2f} s")
        stop = file.frames if duration is None else min(file.frames, start + round(duration * rate))
        if first := _safe_seek(file, start):
            file.seek(first)
        samples = file.read(stop - first, dtype="float32")
        if len(samples) < stop - first and file.format != "MP3":  # whose length may be an estimate
            raise _truncated(path)
        if not file.subtype.startswith("PCM") and not np.isfinite(samples).all():
            raise InputError(f"{path}: some samples are NaN or infinite")
    return resample(_mono(samples[start - first :]), rate, sample_rate)


def _safe_seek(file: soundfile.SoundFile, start: int) -> int:
    """From where to decode in order to get the right samples from `start` on."""
    if file.format == "MP3":  # a frame keeps some of its bits in those before it
        return max(0, start - round(_MP3_LEAD_IN_SECONDS * file.samplerate))
    if file.subtype == "VORBIS":  # libsndfile misses its mark in the last page
        return max(0, min(start, file.frames - _LONGEST_VORBIS_PAGE))
    return start


def _mono(samples: np.ndarray) -> np.ndarray:
    if samples.ndim == 1:
        return samples
    return sum(samples.T[1:], samples.T[0]) / samples.shape[1]  # `mean` is slow along so short an axis


def pad_audio(clips: Sequence[np.ndarray], multiple: int = 1) -> tuple[Tensor, Tensor]:
    """Stack clips into (B, samples), zero-padded to a positive multiple of `multiple`, and return their lengths."""
    lengths = [len(clip) for clip in clips]
    width = max(1, *lengths)
    audio = _empty(len(clips), width + -width % multiple)
    for row, clip in zip(audio.numpy(), clips, strict=True):
        row[: len(clip)], row[len(clip) :] = clip, 0
    return audio, torch.tensor(lengths)


def _empty(rows: int, width: int) -> Tensor:
    """In a loader's worker, in the shared memory that the batch would otherwise be copied to."""
    audio = torch.empty(0, dtype=torch.float32, device="cpu")
    if get_worker_info() is None:
        return audio.new_empty(rows, width)
    return audio.set_(torch.UntypedStorage._new_shared(rows * width * audio.element_size())).view(rows, width)
