"""NeMo-style manifests: one JSON object a line."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from seqtrain.data.errors import InputError
from seqtrain.data.json_lines import parse_object, string_field
from seqtrain.data.listing import AudioRoot, Entry, seconds
from seqtrain.data.text import canonical_text, line_error, numbered_lines


def read_manifest(path: Path, need_text: bool) -> Iterator[Entry]:
    """Read `audio_filepath`, `text`, and the optional `duration` and `offset`."""
    root = AudioRoot(path.parent, Path())
    for number, line in numbered_lines(path):
        try:
            fields = parse_object(line)
            audio = root.locate(string_field(fields, "audio_filepath"))
            text = _transcript(fields) if need_text else ""
            offset, duration = seconds(fields.get("offset"), "offset"), seconds(fields.get("duration"), "duration")
        except InputError as error:
            raise line_error(path, number, error) from error
        yield Entry(audio, text, offset, duration or None, path, number)


def _transcript(fields: dict[str, Any]) -> str:
    text = string_field(fields, "text")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f'"text" is not UTF-8 text: {text[error.start]!r} is half of a character') from error
    return canonical_text(text)
