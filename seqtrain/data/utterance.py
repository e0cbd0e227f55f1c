"""What every speech reader produces."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from seqtrain.data.audio import audio_duration, read_audio
from seqtrain.data.listing import Entry
from seqtrain.data.strings import Packed, Strings


@dataclass(frozen=True, slots=True)
class Utterance:
    """`duration` seconds of an audio file, from `offset` on, and their transcript if it is known."""

    path: Path
    duration: float
    text: str = ""
    offset: float = 0.0

    @classmethod
    def from_file(cls, path: Path) -> "Utterance":
        return cls(path, audio_duration(path))

    @property
    def name(self) -> str:
        return f"{self.path}@{self.offset}" if self.offset else str(self.path)

    def read(self, sample_rate: int) -> np.ndarray:
        return read_audio(self.path, sample_rate, self.offset, self.duration)


class Utterances(Packed[Utterance]):
    """A corpus's index, in a few arrays."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.texts = Strings(entry.text for entry in entries)
        self.durations = np.array([entry.duration for entry in entries], np.float64)
        self.paths = Strings(entry.audio for entry in entries)
        self._offsets = np.array([entry.offset for entry in entries], np.float64)

    def __len__(self) -> int:
        return len(self.durations)

    def _item(self, index: int) -> Utterance:
        duration, offset = float(self.durations[index]), float(self._offsets[index])
        return Utterance(Path(self.paths[index]), duration, self.texts[index], offset)
