"""The data of a speech recognition run."""

import logging
from collections.abc import Mapping, Sequence

from seqtrain.data.corpus import read_corpus
from seqtrain.data.errors import InputError
from seqtrain.data.module import DataModule
from seqtrain.data.sampler import LengthBatchSampler
from seqtrain.data.sets import named_sets
from seqtrain.data.skips import UNREADABLE_SHARE
from seqtrain.data.sources import Sets, Sources
from seqtrain.data.speech_dataset import SpeechDataset
from seqtrain.data.tokenizer import Tokenizer
from seqtrain.data.utterance import Utterance

log = logging.getLogger(__name__)


class SpeechData(DataModule):
    """Reads and checks each split's index at once; audio is read batch by batch. See `conf/data/speech.yaml`."""

    batch_setting = "data.batch_seconds"

    def __init__(
        self,
        *,
        train: Sets | None = None,
        val: Sets | None = None,
        test: Sets | None = None,
        weights: Mapping[str, float] | None = None,
        batch_seconds: float = 200.0,
        buckets: int = 30,
        repeat: int = 1,
        min_duration: float = 0.0,
        max_duration: float = float("inf"),
        speeds: Sequence[float] = (1.0,),
        gain_db: float = 0.0,
        pad_seconds: float = 0.0,
        cache_seconds: float = 0.0,
        unreadable_share: float = UNREADABLE_SHARE,
        workers: int = 0,
        seed: int = 0,
    ) -> None:
        super().__init__(workers, weights, unreadable_share)
        self.speeds, self.gain_db, self.pad_seconds, self.cache_seconds = speeds, gain_db, pad_seconds, cache_seconds
        self.utterances: dict[str, list[Utterance]] = {}
        for split, sources in {"train": train, "val": val, "test": test}.items():
            if not sources:
                continue
            sets = {
                name: _within_limits(read_corpus(part), min_duration, max_duration)
                if split == "train"
                else _held_out(part)
                for name, part in named_sets(sources).items()
            }
            utterances = self._join(split, sets)
            durations = [utterance.duration for utterance in utterances]
            self.utterances[split] = utterances
            self.samplers[split] = (
                LengthBatchSampler(
                    durations,
                    batch_seconds,
                    among=self._epoch_items(durations),
                    buckets=buckets,
                    repeat=repeat,
                    seed=seed,
                )
                if split == "train"
                else LengthBatchSampler(durations, batch_seconds)
            )
            log.info("%s: %d utterances, %.1f minutes", split, len(utterances), sum(durations) / 60)

    @property
    def splits(self) -> list[str]:
        return list(self.utterances)

    def training_texts(self) -> list[str]:
        return [utterance.text for utterance in self.utterances["train"]]

    def item_name(self, split: str, index: int) -> str:
        return self.utterances[split][index].name

    def build_datasets(self, tokenizer: Tokenizer, sample_rate: int) -> None:
        for split, utterances in self.utterances.items():
            self.datasets[split] = SpeechDataset(
                utterances,
                tokenizer,
                sample_rate,
                speeds=self.speeds if split == "train" else (1.0,),
                gain_db=self.gain_db if split == "train" else 0.0,
                pad_seconds=self.pad_seconds,
                cache_seconds=self.cache_seconds,
            )


def _held_out(sources: Sources) -> list[Utterance]:
    utterances = read_corpus(sources)
    if not any(utterance.text for utterance in utterances):
        raise InputError(f"{sources}: every transcript is empty, so there is no error rate to measure")
    return utterances


def _within_limits(utterances: list[Utterance], shortest: float, longest: float) -> list[Utterance]:
    kept = [utterance for utterance in utterances if shortest <= utterance.duration <= longest]
    limits = f"data.min_duration={shortest} to data.max_duration={longest} seconds"
    if not kept:
        raise InputError(f"none of the {len(utterances)} training utterances lasts from {limits}")
    if len(kept) < len(utterances):
        log.warning(
            "train: left out %d of %d utterances, outside %s", len(utterances) - len(kept), len(utterances), limits
        )
    return kept
