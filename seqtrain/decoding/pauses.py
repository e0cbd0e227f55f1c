"""Finds the pauses of a recording by their level."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from seqtrain.decoding.recording import Recording

_STEP_SECONDS = 0.01  # the lengths below are in these steps
_BLOCK = 3000
_SHORTEST_PAUSE = 15  # longer than the closure of a stop consonant
_LEVEL_SPAN, _LEVEL_REACH = 50, 4  # speech is as loud as the loudest span within so many on either side
_QUIET = 10 ** (-25 / 10)


def find_pauses(recording: Recording) -> list[float]:
    """The place to cut in each pause, in seconds, the longest pause first."""
    step = round(_STEP_SECONDS * recording.rate)
    power = np.concatenate([_spans(block, step).var(axis=1) for block in recording.blocks(_BLOCK * step)])
    levels = np.pad(_spans(power, _LEVEL_SPAN).mean(axis=1), _LEVEL_REACH)
    speech = sliding_window_view(levels, 2 * _LEVEL_REACH + 1).max(axis=1).repeat(_LEVEL_SPAN)[: len(power)]
    runs = np.flatnonzero(np.diff(power <= _QUIET * speech, prepend=False, append=False)).reshape(-1, 2).tolist()
    pauses = [
        (start, stop) for start, stop in runs if stop - start >= _SHORTEST_PAUSE and 0 < start < stop < len(power)
    ]
    pauses.sort(key=lambda pause: pause[0] - pause[1])
    return [_quietest(power, start, stop) * step / recording.rate for start, stop in pauses]


def _spans(values: np.ndarray, size: int) -> np.ndarray:
    return np.pad(values, (0, -len(values) % size)).reshape(-1, size)


def _quietest(power: np.ndarray, start: int, stop: int) -> float:
    """A long pause may hold soft speech. Of the places in it that are nearly the quietest, the most central."""
    sums = sliding_window_view(power[start:stop], _SHORTEST_PAUSE).sum(axis=1)
    places = np.flatnonzero(sums <= 2 * sums.min())
    return start + int(places[np.abs(places - (len(sums) - 1) / 2).argmin()]) + _SHORTEST_PAUSE / 2
