"""Kaldi's data directories: `wav.scp`, `text` and, if recordings hold several utterances, `segments`."""

from collections.abc import Iterator
from pathlib import Path

from seqtrain.data.errors import InputError
from seqtrain.data.files import find_file
from seqtrain.data.listing import AudioRoot, Entry, seconds, seconds_between
from seqtrain.data.text import canonical_text, line_error, numbered_lines


def find_recordings(folder: Path) -> Path | None:
    return find_file(folder / "wav", ".scp")


def read_kaldi(recordings: Path, need_text: bool) -> Iterator[Entry]:
    """The utterances of the directory whose `wav.scp` is `recordings`."""
    folder = recordings.parent
    listing, utterances = recordings, _recordings(recordings)
    if segments := find_file(folder / "segments", ""):
        listing, utterances = segments, _segments(segments, utterances, recordings)
    if not need_text:
        yield from (entry for _, entry in utterances.values())
        return
    if not (transcripts := find_file(folder / "text", "")):
        raise InputError(f"{folder / 'text'}: no such file; a Kaldi directory has its transcripts there")
    texts = _table(transcripts)
    for name, (number, _) in texts.items():
        if name not in utterances:
            raise line_error(transcripts, number, f"{name} is not in {listing}")
    for name, (number, entry) in utterances.items():
        if name not in texts:
            raise line_error(listing, number, f"{name} is not in {transcripts}")
        yield entry._replace(text=canonical_text(texts[name][1]))


def _table(path: Path) -> dict[str, tuple[int, str]]:
    """For each line's first word, the line's number and the rest of it."""
    table: dict[str, tuple[int, str]] = {}
    for number, line in numbered_lines(path):
        name, *rest = line.strip().split(maxsplit=1)
        if name in table:
            raise line_error(path, number, f"{name} is already on line {table[name][0]}")
        table[name] = number, "".join(rest)
    return table


def _recordings(path: Path) -> dict[str, tuple[int, Entry]]:
    root = AudioRoot(Path(), path.parent)
    recordings = {}
    for name, (number, audio) in _table(path).items():
        if audio.endswith("|") or audio.startswith("|"):
            problem = f"{name} is a command, `{audio}`, and commands are never run; name an audio file in its place"
            raise line_error(path, number, problem)
        if not audio:
            raise line_error(path, number, f"no audio file follows {name}")
        recordings[name] = number, Entry(root.locate(audio), "", 0.0, None, path, number)
    return recordings


def _segments(path: Path, recordings: dict[str, tuple[int, Entry]], listing: Path) -> dict[str, tuple[int, Entry]]:
    segments = {}
    for name, (number, rest) in _table(path).items():
        try:
            if len(fields := rest.split()) != 3:
                raise InputError("expected an utterance, a recording, a start and an end")
            recording, start, end = fields
            if recording not in recordings:
                raise InputError(f"{recording} is not in {listing}")
            offset = seconds(start, "start")
            to_the_end = end.rstrip("0").removesuffix(".") == "-1"
            duration = None if to_the_end else seconds_between(offset, seconds(end, "end"))
        except InputError as error:
            raise line_error(path, number, error) from error
        segments[name] = number, recordings[recording][1]._replace(offset=offset, duration=duration)
    return segments
