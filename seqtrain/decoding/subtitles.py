"""Timed words as SubRip (SRT) subtitles."""

import math
import textwrap
from collections.abc import Iterable

from seqtrain.decoding.words import Word

_LINE_WIDTH, _MOST_LINES = 42, 2
_LONGEST_CUE, _SHORTEST_CUE, _LONGEST_PAUSE = 7.0, 1.0, 0.8  # seconds
_SENTENCE_ENDS = tuple(".?!")


def as_srt(words: Iterable[Word]) -> str:
    """A cue ends with a sentence, at a pause, or when it is full. A short one stays for a second if there is room."""
    cues: list[list[Word]] = []
    for word in words:
        if not cues or not _fits(cues[-1], word):
            cues.append([])
        cues[-1].append(word)
    blocks, start = [], 0.0
    for number, cue in enumerate(cues, start=1):
        start = max(start, cue[0].start)
        following = cues[number][0].start if number < len(cues) else math.inf
        end = max(min(max(cue[-1].end, start + _SHORTEST_CUE), following), start + 0.001)
        blocks.append("\n".join([str(number), f"{_clock(start)} --> {_clock(end)}", *_lines(cue), "", ""]))
        start = end
    return "".join(blocks)


def _fits(cue: list[Word], word: Word) -> bool:
    return (
        not cue[-1].text.endswith(_SENTENCE_ENDS)
        and word.start - cue[-1].end <= _LONGEST_PAUSE
        and word.end - cue[0].start <= _LONGEST_CUE
        and len(_lines([*cue, word])) <= _MOST_LINES
    )


def _lines(cue: list[Word]) -> list[str]:
    text = " ".join(word.text for word in cue)
    return textwrap.wrap(text, _LINE_WIDTH, break_long_words=False, break_on_hyphens=False)


def _clock(seconds: float) -> str:
    whole, milliseconds = divmod(round(1000 * seconds), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02},{milliseconds:03}"
