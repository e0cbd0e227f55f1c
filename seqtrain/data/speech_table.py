"""A CSV or TSV of audio paths and transcripts, as Common Voice's are."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from seqtrain.data.audio import AUDIO_SUFFIXES
from seqtrain.data.errors import InputError
from seqtrain.data.files import format_suffix
from seqtrain.data.listing import AudioRoot, Entry, seconds, seconds_between
from seqtrain.data.tab_separated import is_quoted, split_fields, unquoted
from seqtrain.data.text import canonical_text, line_error, numbered_lines, read_lines

TABLE_SUFFIXES = (".csv", ".tsv")

# The first of a column's names that the heading has is used, without regard to case, spaces or underscores.
_NAMES = {
    "path": ("path", "audio_filepath", "audio_path", "file_path", "file_name", "wav_filename", "audio", "wav", "file"),
    "text": ("text", "sentence", "transcript", "transcription"),
    "offset": ("offset", "start", "start_time"),
    "duration": ("duration",),
    "end": ("end", "end_time"),
}

_Rows = Iterator[tuple[int, list[str]]]


def read_speech_table(path: Path, need_text: bool) -> Iterator[Entry]:
    rows: _Rows = ((number, cells) for number, cells in _rows(path) if any(cells))
    if not (first := next(rows, None)):
        return
    number, heading = first
    advice = "put quotes around the text"
    if heading[0].lower().endswith(AUDIO_SUFFIXES):
        advice += ", or name the columns in a heading"
        heading, rows = ["path", "text"], itertools.chain([first], rows)
    columns = _columns(heading)
    for needed in ("path", "text") if need_text else ("path",):
        if needed not in columns:
            problem = f"expected a heading with one of the columns {', '.join(_NAMES[needed])}, not {heading}"
            raise line_error(path, number, problem)
    clips = path.parent / "clips"
    root = AudioRoot(*[clips] * ("sentence" in heading and clips.is_dir()), path.parent, Path())
    durations = _clip_durations(path.with_name("clip_durations.tsv"))
    for number, cells in rows:
        try:
            if any(cells[len(heading) :]):
                raise InputError(f"expected {len(heading)} columns, not {len(cells)}; {advice}")
            fields = {name: cells[column] for name, column in columns.items() if column < len(cells)}
            if not fields.get("path") or (need_text and "text" not in fields):
                raise InputError(f"the {'text' if fields.get('path') else 'path'} is missing")
            offset = seconds(fields.get("offset"), "offset")
            duration = seconds(fields.get("duration"), "duration") or None
            if fields.get("end"):
                duration = seconds_between(offset, seconds(fields["end"], "end"))
            elif not duration and not offset:
                duration = durations.get(fields["path"])
        except InputError as error:
            raise line_error(path, number, error) from error
        text = canonical_text(fields["text"]) if need_text else ""
        yield Entry(root.locate(fields["path"]), text, offset, duration, path, number)


def _columns(heading: list[str]) -> dict[str, int]:
    found = [re.sub("[ _]", "", cell.lower()) for cell in heading]
    columns: dict[str, int] = {}
    for field, names in _NAMES.items():
        for name in (name.replace("_", "") for name in names):
            if name in found:
                columns.setdefault(field, found.index(name))
    return columns


def _rows(path: Path) -> _Rows:
    return _tab_separated(path) if format_suffix(path) == ".tsv" else _comma_separated(path)


def _tab_separated(path: Path) -> _Rows:
    columns, all_quoted = None, False
    for number, line in numbered_lines(path):
        cells = split_fields(line, columns)
        if columns is None:  # neither a column's name nor a path has quotes of its own
            columns, all_quoted = len(cells), is_quoted(cells[0])
        yield number, [unquoted(cell, all_quoted) for cell in cells] if '"' in line else cells


def _comma_separated(path: Path) -> _Rows:
    """Where the decimal mark is a comma, a spreadsheet writes semicolons. The first line tells."""
    first = next(numbered_lines(path), (0, ""))[1]
    after_path = re.search(rf"(?i)(?:{'|'.join(map(re.escape, AUDIO_SUFFIXES))})\"?\s*?([,;\t|])", first)
    delimiter = after_path[1] if after_path else max(",;\t|", key=first.count)
    lines = (line.rstrip("\r\n").replace("\r", " ") + "\n" for line in read_lines(path))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = 1
    try:
        for cells in reader:
            yield number, [cell.strip() for cell in cells]
            number = reader.line_num + 1
    except csv.Error as error:
        problem = f"{error}; a field that starts with a quote must end with one, and double those within it"
        raise line_error(path, number, problem) from error


def _clip_durations(path: Path) -> dict[str, float]:
    """Common Voice's newer releases list them in milliseconds, which spares opening each clip."""
    if not path.is_file():
        return {}
    rows = (cells for _, cells in _tab_separated(path))
    return {cells[0]: int(cells[1]) / 1000 for cells in rows if len(cells) == 2 and cells[1].isdecimal()}
