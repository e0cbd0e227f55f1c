"""The data of a speech recognition run."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from seqtrain.data.corpus import read_entries, read_source
from seqtrain.data.errors import InputError
from seqtrain.data.librispeech import download_subset
from seqtrain.data.listing import Entry
from seqtrain.data.module import DataModule
from seqtrain.data.sampler import LengthBatchSampler
from seqtrain.data.sets import named_sets
from seqtrain.data.skips import UNREADABLE_SHARE, Skips
from seqtrain.data.sources import Sets, Sources, source_names
from seqtrain.data.speech_dataset import SpeechBatch, SpeechDataset
from seqtrain.data.tokenizer import Tokenizer
from seqtrain.data.utterance import Utterances

log = logging.getLogger(__name__)

_TOKENIZER_BYTES = 4_000_000


class SpeechData(DataModule):
    """Reads and checks each split's index at once; audio is read batch by batch. See `conf/data/speech.yaml`."""

    batch_setting = "data.batch_seconds"
    unit = "audio_seconds"

    def __init__(
        self,
        *,
        train: Sets | None = None,
        val: Sets | None = None,
        test: Sets | None = None,
        weights: Mapping[str, float] | None = None,
        batch_seconds: float = 200.0,
        batch_size: int | None = None,
        buckets: int = 30,
        repeat: int = 1,
        min_duration: float = 0.0,
        max_duration: float = float("inf"),
        speeds: Sequence[float] = (1.0,),
        gain_db: float = 0.0,
        pad_seconds: float = 0.0,
        pad_labels: int = 1,
        cache_seconds: float = 0.0,
        download: bool = False,
        unreadable_share: float = UNREADABLE_SHARE,
        workers: int = 0,
        seed: int = 0,
    ) -> None:
        super().__init__(workers, weights, unreadable_share)
        self.speeds, self.gain_db, self.pad_seconds, self.cache_seconds = speeds, gain_db, pad_seconds, cache_seconds
        self.pad_labels = pad_labels
        self.utterances: dict[str, Utterances] = {}
        for split, sources in {"train": train, "val": val, "test": test}.items():
            if not sources:
                continue
            for name in source_names(sources) if download else ():
                download_subset(Path(name).expanduser())
            sets = {}
            for name, part in named_sets(sources).items():
                sets[name] = read_entries(part, self.read, self.workers)
                if split == "train":
                    sets[name] = _within_limits(sets[name], min_duration, max_duration)
                else:
                    _check_held_out(sets[name], part)
            entries = self._join(split, sets)
            self.utterances[split] = Utterances(entries)
            durations, readable = self.utterances[split].durations, self._skip_unreadable(split, entries)
            self.samplers[split] = (
                LengthBatchSampler(
                    durations,
                    batch_seconds,
                    most_items=math.inf if batch_size is None else batch_size,
                    among=self._epoch_items(durations, readable),
                    buckets=buckets,
                    repeat=repeat,
                    seed=seed,
                )
                if split == "train"
                else LengthBatchSampler(durations, batch_seconds, among=readable)
            )
            log.info("%s: %d utterances, %.1f minutes", split, len(readable), durations.sum() / 60)

    def read(self, source: str) -> Iterable[Entry]:
        """What one name in a split's setting lists. A subclass may read another format."""
        return read_source(source)

    @property
    def splits(self) -> list[str]:
        return list(self.utterances)

    def training_texts(self) -> list[str]:
        """All of a small training set, and a sample of a large one that has each of its characters."""
        return self.utterances["train"].texts.sample(_TOKENIZER_BYTES)

    def item_name(self, split: str, index: int) -> str:
        return self.utterances[split][index].name

    def measure(self, batch: SpeechBatch) -> tuple[float, float]:
        return int(batch.audio_lengths.sum()) / self._sample_rate, batch.audio.numel() / self._sample_rate

    def build_datasets(self, tokenizer: Tokenizer, sample_rate: int) -> None:
        self._sample_rate = sample_rate
        for split, utterances in self.utterances.items():
            self.datasets[split] = SpeechDataset(
                utterances,
                tokenizer,
                sample_rate,
                speeds=self.speeds if split == "train" else (1.0,),
                gain_db=self.gain_db if split == "train" else 0.0,
                pad_seconds=self.pad_seconds,
                pad_labels=self.pad_labels,
                cache_seconds=self.cache_seconds,
            )

    def _skip_unreadable(self, split: str, entries: list[Entry]) -> np.ndarray:
        """Start the split's count of skips with the corrupt headers, and return the other items."""
        self._skips[split] = skips = Skips(split, len(entries), self.unreadable_share, self.utterances[split].paths)
        for index, entry in enumerate(entries):
            if entry.problem:
                skips.add(index, entry.problem)
        return np.delete(np.arange(len(entries)), list(skips))


def _check_held_out(entries: list[Entry], sources: Sources) -> None:
    if not any(entry.text for entry in entries):
        raise InputError(f"{sources}: every transcript is empty, so there is no error rate to measure")


def _within_limits(entries: list[Entry], shortest: float, longest: float) -> list[Entry]:
    kept = [entry for entry in entries if shortest <= (entry.duration or 0) <= longest or entry.problem]
    limits = f"data.min_duration={shortest} to data.max_duration={longest} seconds"
    if len(kept) < len(entries) and all(entry.problem for entry in kept):
        raise InputError(f"none of the {len(entries)} training utterances lasts from {limits}")
    if len(kept) < len(entries):
        log.warning("train: left out %d of %d utterances, outside %s", len(entries) - len(kept), len(entries), limits)
    return kept
