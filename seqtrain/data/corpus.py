"""Chooses the reader for whatever the user names as speech data, and checks the audio that it lists."""

import gc
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from seqtrain.data.audio import AUDIO_SUFFIXES, audio_duration
from seqtrain.data.errors import InputError
from seqtrain.data.files import files_under, format_suffix, missing_files
from seqtrain.data.json_lines import JSON_SUFFIXES
from seqtrain.data.kaldi import find_recordings, read_kaldi
from seqtrain.data.librispeech import SUBSETS, read_librispeech
from seqtrain.data.listing import Entry
from seqtrain.data.manifest import read_manifest
from seqtrain.data.sources import Sources, source_names
from seqtrain.data.speech_table import TABLE_SUFFIXES, read_speech_table
from seqtrain.data.utterance import Utterance, Utterances

log = logging.getLogger(__name__)

_BUNDLED = {f"demo:{split}": Path(__file__).parent / "demo" / f"{split}.jsonl" for split in ("train", "val", "test")}
_HEADERS_AT_ONCE = 2000


@contextmanager
def _without_collection() -> Iterator[None]:
    """Entries form no cycles, and searching a million of them for some, again and again, takes seconds."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _refuse(problem: str) -> None:
    raise InputError(problem)


def read_corpus(sources: Sources, *, need_text: bool = True, skip: Callable[[str], None] = _refuse) -> list[Utterance]:
    """The utterances of any kind of corpus; without `need_text`, of audio files and folders too.

    `skip` is told of each one that is left out for a corrupt header.
    """
    entries = read_entries(sources, lambda name: read_source(name, need_text))
    for entry in entries:
        if entry.problem:
            skip(entry.problem)
    return list(Utterances([entry for entry in entries if not entry.problem]))


@_without_collection()
def read_entries(sources: Sources, read: Callable[[str], Iterable[Entry]], workers: int = 0) -> list[Entry]:
    """Each has its audio file, and its duration or a problem. So many `workers` read headers for missing durations."""
    entries: list[Entry] = []
    for name in source_names(sources):
        count = len(entries)
        entries += read(name)
        if len(entries) == count:
            raise InputError(f"{name}: holds no utterances")
    if missing := missing_files(entry.audio for entry in entries):
        first = next(entry for entry in entries if entry.audio in missing)
        others = f"; {len(missing) - 1:,} more are missing" if len(missing) > 1 else ""
        raise InputError(f"{_place(first)}no audio file at {first.audio}{others}")
    lengths = _read_headers(list({entry.audio: None for entry in entries if entry.duration is None}), workers)
    return [_with_length(entry, lengths[entry.audio]) if entry.audio in lengths else entry for entry in entries]


def read_source(name: str, need_text: bool = True) -> Iterable[Entry]:
    path = _BUNDLED.get(name) or Path(name).expanduser()
    if not path.exists():
        advice = "; add data.download=true to fetch this part of LibriSpeech" if path.name in SUBSETS else ""
        raise InputError(f"{path}: no such file or folder{advice}")
    if path.is_dir():
        if recordings := find_recordings(path):
            return read_kaldi(recordings, need_text)
        if need_text:
            return read_librispeech(path)
        return (_whole(file) for file in files_under(path) if file.suffix.lower() in AUDIO_SUFFIXES)
    suffix = format_suffix(path)
    if suffix in JSON_SUFFIXES:
        return read_manifest(path, need_text)
    if suffix in TABLE_SUFFIXES:
        return read_speech_table(path, need_text)
    if suffix == ".scp":
        return read_kaldi(path, need_text)
    if need_text:
        raise InputError(
            f"{path}: expected a .jsonl or .json manifest, a .tsv or .csv, or a Kaldi or LibriSpeech folder"
        )
    return [_whole(path)]


def _whole(audio: Path) -> Entry:
    return Entry(str(audio), "")


def _place(entry: Entry) -> str:
    return f"{entry.listing}, line {entry.line}: " if entry.listing else ""


def _with_length(entry: Entry, length: float | str) -> Entry:
    if isinstance(length, str):
        return entry._replace(duration=0.0, problem=_place(entry) + length)
    if entry.duration is not None:
        return entry
    if entry.offset > length:
        raise InputError(f"{_place(entry)}offset {entry.offset} s lies past the end of {entry.audio}")
    return entry._replace(duration=length - entry.offset)


def _read_headers(paths: list[str], workers: int) -> dict[str, float | str]:
    """Each file's duration, or what is wrong with it."""
    parts = [paths[start : start + _HEADERS_AT_ONCE] for start in range(0, len(paths), _HEADERS_AT_ONCE)]
    if len(parts) > 10:
        log.info(f"Reading the durations of {len(paths):,} audio files, since the corpus does not give them")
    loader: DataLoader[list[str]] = DataLoader(  # whose workers, unlike a pool's, end when this process is killed
        parts,  # type: ignore[arg-type]
        batch_size=None,
        collate_fn=_durations,
        num_workers=min(workers, len(parts)) if len(parts) > 1 else 0,
        generator=torch.Generator(),
    )
    return dict(zip(paths, (length for part in loader for length in part), strict=True))


def _durations(paths: list[str]) -> list[float | str]:
    lengths: list[float | str] = []
    for path in paths:
        try:
            lengths.append(audio_duration(Path(path)))
        except InputError as error:
            lengths.append(str(error))
    return lengths
