"""A long recording is searched in windows.

They meet in pauses, so that each is like the utterances that the model learned from. Where speech goes on for too long
they overlap, and their paths are joined where they agree.
"""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from seqtrain.decoding.words import Emission

WINDOW_SECONDS, SEGMENT_SECONDS = 30.0, 20.0
SHORTEST_WINDOW_SECONDS = 2

# The overlap is half of a window, up to this.
_MOST_OVERLAP_SECONDS = 5.0
# Two windows may emit the label for one sound this far apart.
_MOST_DRIFT_SECONDS = 0.4
# A place to join is charged its distance from the middle of the overlap, and this many times the drift.
_DRIFT_WEIGHT = 4
_NEIGHBOURS = (-3, -2, -1, 1, 2, 3)

_frame = attrgetter("frame")


class Span(NamedTuple):
    """Encoder frames."""

    start: int
    stop: int


class Candidate(NamedTuple):
    path: list[Emission]
    score: float


class Windows:
    """Lays windows of at most `size` frames over a recording, and joins what was found in them."""

    def __init__(self, seconds: float, segment_seconds: float, frame_seconds: float) -> None:
        self._frame_seconds, self._segment = frame_seconds, min(seconds, segment_seconds) / frame_seconds
        self.size = math.ceil(round(seconds / frame_seconds, 6))
        self.overlap = min(self.size // 2, round(_MOST_OVERLAP_SECONDS / frame_seconds))
        self._most_drift = round(_MOST_DRIFT_SECONDS / frame_seconds)

    def cover(self, frames: int, pauses: Iterable[float]) -> list[Span]:
        """Cut whatever is longer than a segment at `pauses`, which are in seconds and have the best first."""
        cuts = [0, frames]
        for frame in (round(pause / self._frame_seconds) for pause in pauses):
            index = bisect.bisect_left(cuts, frame, 1, len(cuts) - 1)
            if cuts[index - 1] < frame < cuts[index] and cuts[index] - cuts[index - 1] > self._segment:
                cuts.insert(index, frame)
        return [span for start, stop in itertools.pairwise(cuts) for span in self._overlapping(start, stop)]

    def _overlapping(self, start: int, stop: int) -> list[Span]:
        """As few as will do, of equal length."""
        if stop - start <= self.size:
            return [Span(start, stop)]
        reach = stop - start - self.overlap
        count = math.ceil(reach / (self.size - self.overlap))
        edges = [start + index * reach // count for index in range(count + 1)]
        return [Span(first, last + self.overlap) for first, last in itertools.pairwise(edges)]

    def join(self, spans: Sequence[Span], lists: Sequence[Sequence[Candidate]], keep: int) -> list[Candidate]:
        """The best `keep` ways to take a candidate from each window. Frames count from the recording's start."""
        joined = list(lists[0])
        for (before, span), candidates in zip(itertools.pairwise(spans), lists[1:], strict=True):
            pairs = sorted(itertools.product(joined, candidates), key=lambda pair: -pair[0].score - pair[1].score)
            joined = []
            for left, right in pairs:
                stop, start = self._seam(left.path, right.path, Span(span.start, before.stop))
                path = left.path[:stop] + right.path[start:]
                if not any(_same_labels(path, other.path) for other in joined):  # they differed in what was cut off
                    joined.append(Candidate(path, left.score + right.score))
                if len(joined) == keep:
                    break
        return joined

    def _seam(self, left: list[Emission], right: list[Emission], overlap: Span) -> tuple[int, int]:
        """Where to leave `left` and to take up `right`.

        A cut by time alone would lose or double a label that the two emit on either side of it. So the seam is a label
        that both have: near the middle, where both hear the most around it, and among others that they share.
        """
        middle, seams = sum(overlap) / 2, []
        for ours, theirs in self._shared(left, right, overlap):
            drift = abs(left[ours].frame - right[theirs].frame)
            differing = sum(_label(left, ours + step) != _label(right, theirs + step) for step in _NEIGHBOURS)
            cost = abs(left[ours].frame - middle) + _DRIFT_WEIGHT * drift + self._most_drift * differing
            seams.append((cost, ours, theirs))
        if not seams:
            frame = _widest_pause(left, right, overlap)
            return _index(left, frame), _index(right, frame)
        _, ours, theirs = min(seams)
        # The earlier of the two emissions keeps the frames in order.
        return (ours + 1, theirs + 1) if left[ours].frame < right[theirs].frame else (ours, theirs)

    def _shared(self, left: list[Emission], right: list[Emission], overlap: Span) -> Iterator[tuple[int, int]]:
        for ours in range(_index(left, overlap.start), len(left)):
            label, frame = left[ours][:2]
            for theirs in range(_index(right, frame - self._most_drift), _index(right, frame + self._most_drift + 1)):
                if right[theirs].label == label:
                    yield ours, theirs


def _widest_pause(left: list[Emission], right: list[Emission], overlap: Span) -> float:
    """In the middle half of the overlap; or, if only one window hears anything there, so as to keep that."""
    quarters = [overlap.start + (overlap.stop - overlap.start) * quarter / 4 for quarter in range(5)]
    left_hears, right_hears = (_index(path, quarters[1]) < _index(path, quarters[3]) for path in (left, right))
    low, high = quarters[1::2] if left_hears == right_hears else quarters[3:] if left_hears else quarters[:2]
    frames = [emission.frame for path in (left, right) for emission in path[_index(path, low) : _index(path, high)]]
    return sum(max(itertools.pairwise([low, *sorted(frames), high]), key=lambda gap: gap[1] - gap[0])) / 2


def _index(path: list[Emission], frame: float) -> int:
    return bisect.bisect_left(path, frame, key=_frame)


def _label(path: list[Emission], index: int) -> int | None:
    return path[index].label if 0 <= index < len(path) else None


def _same_labels(one: list[Emission], other: list[Emission]) -> bool:
    pairs = zip(reversed(one), reversed(other), strict=True)
    return len(one) == len(other) and all(first.label == second.label for first, second in pairs)
