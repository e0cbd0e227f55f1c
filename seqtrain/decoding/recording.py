"""Audio to be recognised, which is read a part at a time."""

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from torch import Tensor

from seqtrain.data.audio import audio_duration, resample
from seqtrain.data.samples import checked_samples
from seqtrain.data.utterance import Utterance

Audio = str | os.PathLike[str] | Utterance | np.ndarray | Tensor
"""A file, a part of one, or mono floating-point samples in [-1, 1]."""


class Recording:
    """`length` samples at `rate`, from `offset` seconds into their file. Files stay on disk until a part is due."""

    def __init__(self, source: Utterance | np.ndarray, rate: int) -> None:
        self._source, self.rate = source, rate
        if isinstance(source, Utterance):
            self.offset, self.length = source.offset, round(source.duration * rate)
        else:
            self.offset, self.length = 0.0, len(source)

    @classmethod
    def of(cls, audio: Audio, rate: int, given_rate: int | None = None) -> "Recording":
        """An array is checked, and resampled from `given_rate`."""
        if isinstance(audio, Utterance):
            available = audio_duration(audio.path) - audio.offset  # a manifest's duration may overshoot
            return cls(
                dataclasses.replace(audio, duration=available) if 0 < available < audio.duration else audio, rate
            )
        if isinstance(audio, str | os.PathLike):
            return cls(Utterance.from_file(Path(audio)), rate)
        return cls(resample(checked_samples(audio), given_rate or rate, rate), rate)

    @property
    def end(self) -> float:
        return self.offset + self.length / self.rate

    def read(self, start: int, stop: int) -> np.ndarray:
        if not isinstance(self._source, Utterance):
            return self._source[start:stop]
        if start == 0 and stop >= self.length:
            return self._source.read(self.rate)
        offset, duration = self.offset + start / self.rate, (min(stop, self.length) - start) / self.rate
        return dataclasses.replace(self._source, offset=offset, duration=duration).read(self.rate)

    def blocks(self, size: int) -> Iterator[np.ndarray]:
        return (self.read(start, start + size) for start in range(0, self.length, size))
