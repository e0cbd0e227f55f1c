"""NeMo-style manifests: one JSON object a line."""

import json
import math
from pathlib import Path
from typing import Any

from seqtrain.data.audio import audio_duration
from seqtrain.data.errors import InputError
from seqtrain.data.json_lines import parse_object, string_field
from seqtrain.data.text import canonical_text, numbered_lines
from seqtrain.data.utterance import Utterance


def read_manifest(path: Path, *, need_text: bool = True) -> list[Utterance]:
    """Read `audio_filepath` (relative to the manifest's folder), `text`, and the optional `duration` and `offset`."""
    utterances = []
    for number, line in numbered_lines(path):
        try:
            utterances.append(_parse_entry(line, path.parent, need_text))
        except InputError as error:
            raise InputError(f"{path}, line {number}: {error}") from error
    return utterances


def _parse_entry(line: str, folder: Path, need_text: bool) -> Utterance:
    entry = parse_object(line)
    audio = folder / string_field(entry, "audio_filepath")
    if not audio.is_file():
        raise InputError(f"no audio file at {audio}")
    text = canonical_text(string_field(entry, "text")) if need_text else ""
    offset = _seconds(entry, "offset")
    duration = _seconds(entry, "duration") or audio_duration(audio) - offset
    if duration < 0:
        raise InputError(f"offset {offset} s lies past the end of {audio}")
    return Utterance(audio, duration, text, offset)


def _seconds(entry: dict[str, Any], field: str) -> float:
    """The field's value, or 0 if it has none."""
    try:
        seconds = float(entry.get(field) or 0)
    except (TypeError, ValueError):
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise InputError(f'"{field}" must be a number of seconds, such as 1.5, not {json.dumps(entry[field])}')
    return seconds
