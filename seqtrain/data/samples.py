"""Audio that comes as bare samples: an array, or raw bytes from a pipe."""

import io
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from seqtrain.data.errors import InputError

_FILE_SIGNATURES = (b"RIFF", b"fLaC", b"OggS", b"ID3", b"NIST")


def checked_samples(audio: np.ndarray | Tensor) -> np.ndarray:
    """A caller's mono samples, as float32."""
    if isinstance(audio, bytes | bytearray):
        raise InputError("samples must be an array: for 16-bit bytes, numpy.frombuffer(data, '<i2') / 32768")
    try:
        samples = torch.as_tensor(audio)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"samples must be an array of numbers, not a {type(audio).__name__}") from error
    if samples.ndim == 2 and len(samples) == 1:  # as torchaudio loads a mono file
        samples = samples[0]
    if samples.ndim != 1 or not samples.is_floating_point():
        raise InputError(
            f"samples must be floating-point and mono, of shape (samples,), not {samples.dtype} of shape "
            f"{tuple(samples.shape)}; pass several recordings as a list"
        )
    if not samples.isfinite().all():
        raise InputError("some samples are NaN or infinite")
    return samples.float().numpy(force=True)


def arriving_samples(pipe: io.BufferedIOBase, rate: int) -> Iterator[np.ndarray]:
    """Signed 16-bit little-endian samples, scaled to [-1, 1], without waiting for more than have come."""
    data = pipe.read(4)
    if data.startswith(_FILE_SIGNATURES):
        raise InputError(
            "standard input holds an audio file, not raw samples: name the file with input=..., or convert it, as "
            f"`ffmpeg -i FILE -f s16le -ac 1 -ar {rate} -` does"
        )
    while data:
        yield np.frombuffer(data, "<i2", count=len(data) // 2) / np.float32(32768)
        if not (more := pipe.read1(1 << 16)):
            return
        data = data[len(data) // 2 * 2 :] + more
