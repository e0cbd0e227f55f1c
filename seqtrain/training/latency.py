"""How far a simultaneous translation trails its source, in source words, as SimulEval 1.1 measures it."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np


def latencies(delays: Sequence[int], source_length: int, reference_length: int) -> dict[str, float]:
    """`delays` holds, for each word written, the number of source words read by then."""

    def lags(target_length: int) -> list[float]:
        return [delay - written * source_length / target_length for written, delay in enumerate(delays)]

    # Average lagging ends with the first word that is written once the whole source has been read.
    counted = sum(delay < source_length for delay in delays) + 1
    return {
        "al": fmean(lags(reference_length)[:counted]),
        "laal": fmean(lags(max(reference_length, len(delays)))[:counted]),
        "dal": fmean(np.maximum.accumulate(lags(len(delays)))),
        "ap": sum(delays) / (source_length * reference_length),
    }
