"""Resampling of audio that arrives bit by bit."""

import math

import numpy as np

from seqtrain.data.resampling import resample

_FILTER_REACH = 7  # periods of the lower rate, on either side: `resample` keeps 6 zero crossings of its sinc


class ResamplingStream:
    """Gives what `resample` makes of the whole recording, each sample as soon as nothing later can change it."""

    def __init__(self, source_rate: int, target_rate: int) -> None:
        common = math.gcd(source_rate, target_rate)
        self._source_period, self._target_period = source_rate // common, target_rate // common
        self._reach = 0 if source_rate == target_rate else math.ceil(_FILTER_REACH * max(1, source_rate / target_rate))
        self._samples = np.empty(0, np.float32)  # from an instant at which both rates have a sample
        self._given = 0  # of the output from that instant on

    def feed(self, samples: np.ndarray) -> np.ndarray:
        self._samples = np.concatenate([self._samples, samples])
        settled = max(0, len(self._samples) - self._reach) * self._target_period // self._source_period
        if settled <= self._given:
            return self._samples[:0]
        output = self._resampled()[self._given : settled]
        spent_periods = max(0, settled // self._target_period - math.ceil(self._reach / self._source_period))
        self._samples = self._samples[spent_periods * self._source_period :].copy()
        self._given = settled - spent_periods * self._target_period
        return output

    def finish(self) -> np.ndarray:
        """The samples that are left once the recording has ended."""
        return self._resampled()[self._given :]

    def _resampled(self) -> np.ndarray:
        return resample(self._samples, self._source_period, self._target_period)
