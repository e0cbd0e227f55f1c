"""What every speech reader produces."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from seqtrain.data.audio import audio_duration, read_audio


@dataclass(frozen=True, slots=True)
class Utterance:
    """`duration` seconds of an audio file, from `offset` on, and their transcript if it is known."""

    path: Path
    duration: float
    text: str = ""
    offset: float = 0.0

    @classmethod
    def from_file(cls, path: Path, text: str = "") -> "Utterance":
        return cls(path, audio_duration(path), text)

    @property
    def name(self) -> str:
        return f"{self.path}@{self.offset}" if self.offset else str(self.path)

    def read(self, sample_rate: int) -> np.ndarray:
        return read_audio(self.path, sample_rate, self.offset, self.duration)
