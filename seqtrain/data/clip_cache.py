"""Decoded audio in memory that forked workers share, so that it does not grow with their number."""

import mmap

import numpy as np

from seqtrain.data.errors import InputError

_SPARE_SAMPLES = 16  # a clip's length is rounded at its file's rate, and again at ours


class ClipCache:
    """Has a place for each of the first clips, up to `seconds` of them. Workers that race write the same samples."""

    def __init__(self, durations: np.ndarray, seconds: float, sample_rate: int) -> None:
        if not seconds >= 0:
            raise InputError(f"data.cache_seconds cannot be negative ({seconds})")
        count = np.searchsorted(durations.cumsum(), seconds, side="right")
        self._bounds = np.append(0, ((durations[:count] * sample_rate).astype(np.int64) + _SPARE_SAMPLES).cumsum())
        self._samples = _shared_zeros(self._bounds[-1], np.dtype(np.float32))
        self._lengths = _shared_zeros(int(count), np.dtype(np.int64))

    def get(self, index: int) -> np.ndarray | None:
        """A copy."""
        if index >= len(self._lengths) or not self._lengths[index]:
            return None
        return self._place(index)[: self._lengths[index]].copy()

    def put(self, index: int, clip: np.ndarray) -> None:
        if index < len(self._lengths) and len(clip) <= len(place := self._place(index)):
            place[: len(clip)] = clip
            self._lengths[index] = len(clip)  # last, since it tells the others that the samples are there

    def _place(self, index: int) -> np.ndarray:
        return self._samples[self._bounds[index] : self._bounds[index + 1]]


def _shared_zeros(count: int, dtype: np.dtype) -> np.ndarray:
    """A page takes memory only once it is written, and none of `/dev/shm`, which containers keep small."""
    return np.frombuffer(mmap.mmap(-1, max(1, count * dtype.itemsize)), dtype, count)
