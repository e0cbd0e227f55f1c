"""Turns a batch plan into tensors: reads, perturbs, tokenises and pads."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from seqtrain.data.audio import audio_duration, pad_audio
from seqtrain.data.clip_cache import ClipCache
from seqtrain.data.errors import InputError, UnreadableItem
from seqtrain.data.resampling import resample
from seqtrain.data.sampler import BatchPlan
from seqtrain.data.tokenizer import Tokenizer
from seqtrain.data.utterance import Utterance, Utterances

_MOST_SECONDS_SHORT = 0.5  # durations get rounded, and decoders pad differently


class SpeechBatch(NamedTuple):
    audio: Tensor
    audio_lengths: Tensor
    targets: Tensor
    target_lengths: Tensor
    indices: Tensor
    """Each utterance's position in its corpus."""


class SpeechDataset(Dataset[SpeechBatch]):
    """Each clip gets one of `speeds` and a gain within `gain_db` either way, drawn from its batch's seed and its index.

    The workers share up to `cache_seconds` of decoded audio, which spares a small corpus its decoder.
    """

    def __init__(
        self,
        utterances: Utterances,
        tokenizer: Tokenizer,
        sample_rate: int,
        *,
        speeds: Sequence[float] = (1.0,),
        gain_db: float = 0.0,
        pad_seconds: float = 0.0,
        pad_labels: int = 1,
        cache_seconds: float = 0.0,
    ) -> None:
        if not speeds or not all(0.5 <= speed <= 2 for speed in speeds):
            raise InputError(f"data.speeds must be factors from 0.5 to 2, such as [0.9,1.0,1.1], not {speeds}")
        self.utterances, self.tokenizer, self.sample_rate = utterances, tokenizer, sample_rate
        self._speed_percents = [round(100 * speed) for speed in speeds]  # a simple ratio keeps the filter short
        self._gain_db = abs(gain_db)
        self._pad_multiple = max(1, round(pad_seconds * sample_rate))
        self._label_multiple = max(1, pad_labels)
        self._cache = ClipCache(utterances.durations, cache_seconds, sample_rate)

    def __getitem__(self, plan: BatchPlan) -> SpeechBatch:
        clips = [self._perturb(self._read(index), np.random.default_rng([plan.seed, index])) for index in plan.indices]
        labels = [self.tokenizer.encode(self.utterances.texts[index]) for index in plan.indices]
        targets = pad_sequence([torch.tensor(row, dtype=torch.int64) for row in labels], batch_first=True)
        targets = F.pad(targets, (0, -targets.shape[1] % self._label_multiple))
        target_lengths = torch.tensor([len(row) for row in labels])
        return SpeechBatch(*pad_audio(clips, self._pad_multiple), targets, target_lengths, torch.tensor(plan.indices))

    def _read(self, index: int) -> np.ndarray:
        if (clip := self._cache.get(index)) is None:
            try:
                clip = _read_whole(self.utterances[index], self.sample_rate)
            except InputError as error:
                raise UnreadableItem(str(error), index) from error
            self._cache.put(index, clip)
        return clip

    def _perturb(self, clip: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        clip = resample(clip, self._speed_percents[rng.integers(len(self._speed_percents))], 100)
        if self._gain_db:
            clip *= 10 ** (rng.uniform(-self._gain_db, self._gain_db) / 20)
        return clip


def _read_whole(utterance: Utterance, sample_rate: int) -> np.ndarray:
    """The transcript would have words that a file cut short lacks."""
    clip = utterance.read(sample_rate)
    if len(clip) / sample_rate < utterance.duration - _MOST_SECONDS_SHORT:
        length, end = audio_duration(utterance.path), utterance.offset + utterance.duration
        if length < end - _MOST_SECONDS_SHORT:  # or only an MP3's estimate of its own length was too high
            raise InputError(f"{utterance.path}: lasts {length:.2f} s, but the utterance is said to end at {end:.2f} s")
    return clip
