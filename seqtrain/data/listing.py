"""What the readers of speech corpora have in common: each lists utterances, and opens no audio."""

import json
import math
import os
from pathlib import Path
from typing import NamedTuple

from seqtrain.data.errors import InputError


class Entry(NamedTuple):
    audio: str
    text: str
    offset: float = 0.0
    duration: float | None = None
    """None is the rest of the file."""
    listing: Path | None = None
    """The file that names the audio, on `line`."""
    line: int = 0
    problem: str = ""
    """Why its audio cannot be read, if the header shows that."""


class AudioRoot:
    """Of the `folders` that a listing's paths may be relative to, the first that holds its first such path."""

    def __init__(self, *folders: Path) -> None:
        self._folders = folders
        self._prefix: str | None = None

    def locate(self, audio: str) -> str:
        if audio.startswith(("/", "~/")):
            return os.path.expanduser(audio)  # noqa: PTH111  # pathlib takes seconds over a million paths
        if self._prefix is None:
            holders = (folder for folder in self._folders if os.path.isfile(folder / audio))  # noqa: PTH113
            self._prefix = f"{next(holders, self._folders[0])}/".removeprefix("./")
        return self._prefix + audio


def seconds(value: object, field: str) -> float:
    """0 if there is no value."""
    try:
        number = float(value or 0)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise InputError(f'"{field}" must be a number of seconds, such as 1.5, not {json.dumps(value)}')
    return number


def seconds_between(start: float, end: float) -> float:
    if end <= start:
        raise InputError(f"the end, {end} s, does not lie after the start, {start} s")
    return round(end - start, 9)
