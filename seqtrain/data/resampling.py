"""Resampling by a Hann-windowed sinc, the filter that torchaudio uses by default.

As a few matrix products it needs no plan for each length of clip, and little memory for any pair of rates.
"""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_ZERO_CROSSINGS, _ROLLOFF = 6, 0.99
_BAND_OUTPUTS, _FEWEST_OUTPUTS = 32, 96


class _Band(NamedTuple):
    inputs: slice
    outputs: slice
    weights: Tensor


class _Filter(NamedTuple):
    """Turns each period of `inputs` samples, with `margin` more on either side, into `outputs` samples."""

    inputs: int
    outputs: int
    margin: int
    bands: list[_Band]
    """The parts of that matrix that are not zero."""


def resample(samples: np.ndarray, source_rate: int, target_rate: int) -> np.ndarray:
    """Mono samples, which come back as they are if the rates are equal."""
    if source_rate == target_rate or samples.size == 0:
        return samples
    inputs, outputs, margin, bands = _filter(source_rate, target_rate)
    periods = math.ceil(len(samples) / inputs)
    with _one_thread(), torch.autocast("cpu", enabled=False):
        padded = torch.empty(periods * inputs + 2 * margin, dtype=torch.float32)
        view, end = padded.numpy(), margin + len(samples)
        view[:margin], view[margin:end], view[end:] = 0, samples, 0
        windows = padded.unfold(0, inputs + 2 * margin, inputs)
        result = padded.new_empty(periods, outputs)
        for band in bands:
            torch.mm(windows[:, band.inputs], band.weights, out=result[:, band.outputs])
    return result.numpy().ravel()[: -(-len(samples) * outputs // inputs)]


@functools.lru_cache(maxsize=64)
def _filter(source_rate: int, target_rate: int) -> _Filter:
    common = math.gcd(source_rate, target_rate)
    repeats = math.ceil(_FEWEST_OUTPUTS / (target_rate // common))
    inputs, outputs = source_rate // common * repeats, target_rate // common * repeats
    cutoff = _ROLLOFF * min(1, outputs / inputs)
    margin = math.ceil(_ZERO_CROSSINGS / cutoff)
    bands = []
    for members in np.array_split(np.arange(outputs), math.ceil(outputs / _BAND_OUTPUTS)):
        centres = margin + members * inputs / outputs
        first, stop = int(centres[0]) - margin, int(centres[-1]) + margin + 1
        phase = ((np.arange(first, stop)[:, None] - centres) * cutoff).clip(-_ZERO_CROSSINGS, _ZERO_CROSSINGS)
        weights = cutoff * np.sinc(phase) * np.cos(phase * np.pi / (2 * _ZERO_CROSSINGS)) ** 2
        weights[np.abs(phase) == _ZERO_CROSSINGS] = 0  # or rounding leaves denormals, which are slow
        bands.append(_Band(slice(first, stop), slice(members[0], members[-1] + 1), torch.from_numpy(weights).float()))
    return _Filter(inputs, outputs, margin, bands)


@contextmanager
def _one_thread() -> Iterator[None]:
    """A product's rounding depends on the number of threads, and a loader's worker has one."""
    threads = torch.get_num_threads()
    if threads > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)
