"""The lines of a JSONL file. A reader adds the file and the line to these errors."""

import json
import textwrap
from typing import Any

from seqtrain.data.errors import InputError

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")


def parse_object(line: str) -> dict[str, Any]:
    try:
        entry = json.loads(line)
    except json.JSONDecodeError as error:
        raise InputError(f"expected one JSON object a line ({error.msg}, column {error.pos + 1})") from error
    if not isinstance(entry, dict):
        raise InputError(f"expected one JSON object a line, not a {type(entry).__name__}")
    return entry


def string_field(entry: dict[str, Any], field: str) -> str:
    if field not in entry:
        raise InputError(f'no "{field}" field among {textwrap.shorten(json.dumps(list(entry)), 200)}')
    if not isinstance(entry[field], str):
        raise InputError(f'"{field}" must be a string, not {json.dumps(entry[field])}')
    return entry[field]
