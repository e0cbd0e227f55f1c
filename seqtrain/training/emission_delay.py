"""How long after the speaker stops a streaming recogniser has the last word.

The end of speech is read from the signal's level. Unlike a forced alignment, it is the same for every model.
"""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from seqtrain.data.tokenizer import Tokenizer
from seqtrain.decoding.words import Emission
from seqtrain.models.transducer import Transducer

_STEP_SECONDS = 0.01
_SMOOTHING_STEPS = 9  # a median over so many ignores a click and keeps an edge in place
_SILENCE_DB = -100.0
_SPEECH_RANGE_DB = 30.0  # below the loudest moment
_NOISE_PERCENTILE, _SHARE_ABOVE_NOISE = 5, 0.3  # of the way from the noise to the loudest moment, in decibels


def end_of_speech(samples: np.ndarray, sample_rate: int) -> float | None:
    """The second at which the level last drops from that of speech; None if it never varies."""
    step = round(_STEP_SECONDS * sample_rate)
    if not (steps := len(samples) // step):
        return None
    power = samples[: steps * step].reshape(steps, step).var(axis=1)
    levels = np.pad(10 * np.log10(power + 10 ** (_SILENCE_DB / 10)), _SMOOTHING_STEPS // 2, mode="minimum")
    levels = np.median(sliding_window_view(levels, _SMOOTHING_STEPS), axis=1)
    peak, noise = levels.max(), np.percentile(levels, _NOISE_PERCENTILE)
    loud = np.flatnonzero(levels > max(peak - _SPEECH_RANGE_DB, noise + _SHARE_ABOVE_NOISE * (peak - noise)))
    return int(loud[-1] + 1) * step / sample_rate if len(loud) else None


def last_emission_time(
    path: Sequence[Emission], model: Transducer, tokenizer: Tokenizer, chunk_ms: int
) -> float | None:
    """The seconds of audio that a stream needs before it emits the path's last piece that has a sound.

    The last chunk counts as a whole one, since a live speaker's silence goes on where a recording ends.
    """
    pieces = tokenizer.pieces([emission.label for emission in path])
    frames = [emission.frame for emission, piece in zip(path, pieces, strict=True) if any(map(str.isalnum, piece))]
    if not frames:
        return None
    chunk = model.streaming_chunks().frames(chunk_ms)
    return (frames[-1] // chunk + 1) * chunk * model.frame_seconds + model.look_ahead / model.sample_rate
