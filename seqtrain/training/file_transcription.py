"""`predict` for speech in files: transcripts, word times, subtitles and forced alignment."""

import dataclasses
import json
import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from seqtrain.data.corpus import read_corpus
from seqtrain.data.errors import InputError
from seqtrain.data.sources import Sources
from seqtrain.data.text import read_lines
from seqtrain.data.utterance import Utterance
from seqtrain.decoding.recognizer import Recognition, Recognizer
from seqtrain.decoding.subtitles import as_srt
from seqtrain.decoding.words import Word
from seqtrain.training.settings import Settings, applying

log = logging.getLogger(__name__)

_FORMATS = ("text", "jsonl", "srt")
# Only so much is sorted into batches at a time, so that a long input gives its first results early.
_MOST_UTTERANCES, _MOST_SECONDS = 512, 3600


class FileOptions(NamedTuple):
    """See `conf/predict.yaml`."""

    format: str
    output: Path | None
    align: bool
    text: str | None
    batch_seconds: float

    @classmethod
    def of(cls, config: Settings) -> "FileOptions":
        text = config["text"]
        if not isinstance(config["align"], bool):
            raise InputError(f"align must be true or false, not {config['align']!r}; a transcript goes in text=...")
        if config["text_file"] is not None:
            if text is not None:
                raise InputError("give either text or text_file, not both")
            text = " ".join(read_lines(Path(str(config["text_file"])).expanduser()))
        align = config["align"] or text is not None
        kind = config["format"] or ("jsonl" if align else "text")
        if kind not in _FORMATS:
            raise InputError(f"format must be one of {', '.join(_FORMATS)}, not {kind!r}")
        if align and kind == "text":
            raise InputError("format=text has no times to show an alignment with: use format=jsonl or format=srt")
        if config["output"] is not None and kind != "srt":
            raise InputError("output is a folder for format=srt; the other formats go to standard output")
        output = None if config["output"] is None else Path(str(config["output"])).expanduser()
        with applying("batch_seconds"):
            return cls(kind, output, align, text, float(config["batch_seconds"]))

    @property
    def has_times(self) -> bool:
        return self.format != "text"


class _Failures:
    """Each is named as it comes up, and the command fails once the rest is done."""

    def __init__(self) -> None:
        self._problems: list[str] = []

    def add(self, problem: str) -> None:
        self._problems.append(problem)
        log.error("Skipped %s", problem)

    def check(self) -> None:
        if count := len(self._problems):
            raise InputError(
                f"{count} {'input was' if count == 1 else 'inputs were'} skipped, first {self._problems[0]}"
            )


def transcribe_files(recognizer: Recognizer, sources: Sources, options: FileOptions) -> None:
    if recognizer.n_best is not None and (options.align or options.format == "srt"):
        raise InputError("subtitles and alignments have no N-best list: leave out decoding.n_best")
    failures = _Failures()
    utterances = read_corpus(sources, need_text=options.align and options.text is None, skip=failures.add)
    if options.text is not None:
        if len(utterances) > 1:
            raise InputError(
                f"one transcript cannot serve {len(utterances)} recordings: list each with its own in a manifest, "
                "and give that with align=true"
            )
        utterances = [dataclasses.replace(utterance, text=options.text) for utterance in utterances]
    results = _results(recognizer, utterances, options, failures)
    if options.format == "srt":
        _write_subtitles(results, utterances, options.output)
    else:
        for utterance, heard in results:
            print(_as_json(utterance, heard) if options.format == "jsonl" else _as_text(utterance, heard), flush=True)
    failures.check()


def _results(
    recognizer: Recognizer, utterances: Sequence[Utterance], options: FileOptions, failures: _Failures
) -> Iterator[tuple[Utterance, Recognition]]:
    for group in ([utterance] for utterance in utterances) if options.align else _groups(utterances):
        if options.align:
            outcomes = [_aligned(recognizer, group[0], options.batch_seconds)]
        else:
            outcomes = recognizer.recognize(group, batch_seconds=options.batch_seconds)
        for utterance, outcome in zip(group, outcomes, strict=True):
            if isinstance(outcome, InputError):
                failures.add(f"{utterance.name}: {str(outcome).removeprefix(f'{utterance.path}: ')}")
            else:
                yield utterance, outcome


def _aligned(recognizer: Recognizer, utterance: Utterance, batch_seconds: float) -> Recognition | InputError:
    try:
        return Recognition(recognizer.align(utterance, utterance.text, batch_seconds=batch_seconds), [])
    except InputError as error:
        return error


def _groups(utterances: Sequence[Utterance]) -> Iterator[list[Utterance]]:
    group: list[Utterance] = []
    seconds = 0.0
    for utterance in utterances:
        group.append(utterance)
        seconds += utterance.duration
        if len(group) == _MOST_UTTERANCES or seconds >= _MOST_SECONDS:
            yield group
            group, seconds = [], 0.0
    yield group


def _as_text(utterance: Utterance, heard: Recognition) -> str:
    """The name, a tab and the transcript; or the N-best list, a line each."""
    lines = [f"{rank}\t{score:.4f}\t{text}" for rank, (text, score) in enumerate(heard.n_best, start=1)]
    return "\n".join(f"{utterance.name}\t{line}" for line in lines or [heard.text])


def _as_json(utterance: Utterance, heard: Recognition) -> str:
    """A line of a manifest."""
    entry: dict[str, Any] = {
        "audio_filepath": str(utterance.path.absolute()),
        "offset": utterance.offset,
        "duration": utterance.duration,
        "text": heard.text,
        "words": [
            {"word": text, "start": start, "end": end, "confidence": round(confidence, 4)}
            for text, start, end, confidence in heard.words
        ],
    }
    if heard.n_best:
        entry["n_best"] = [transcript._asdict() for transcript in heard.n_best]
    return json.dumps(entry, ensure_ascii=False)


def _write_subtitles(
    results: Iterator[tuple[Utterance, Recognition]], utterances: Sequence[Utterance], folder: Path | None
) -> None:
    """The segments of one file share its subtitles, which are written as soon as the last is done."""
    remaining = Counter(utterance.path for utterance in utterances)
    if folder is None and len(remaining) > 1:
        raise InputError(f"the subtitles of {len(remaining)} files need a file each: name a folder with output=...")
    targets = _subtitle_files(list(remaining), folder) if folder and remaining else {}
    segments: dict[Path, list[Word]] = {}

    def write(audio: Path) -> None:
        subtitles = as_srt(sorted(segments.pop(audio), key=lambda word: word.start))
        if folder is None:
            print(subtitles, end="", flush=True)
        else:
            targets[audio].parent.mkdir(parents=True, exist_ok=True)
            targets[audio].write_text(subtitles, encoding="utf-8")
            print(targets[audio], flush=True)

    for utterance, heard in results:
        segments.setdefault(utterance.path, []).extend(heard.words)
        remaining[utterance.path] -= 1
        if not remaining[utterance.path]:
            write(utterance.path)
    for audio in list(segments):  # of which a segment was skipped
        write(audio)


def _subtitle_files(recordings: list[Path], folder: Path) -> dict[Path, Path]:
    """`folder` mirrors the recordings' own folders."""
    absolute = [Path(os.path.abspath(audio)) for audio in recordings]  # noqa: PTH100  # resolve would follow links
    root = os.path.commonpath([audio.parent for audio in absolute])
    owners: dict[Path, Path] = {}
    for audio, path in zip(recordings, absolute, strict=True):
        target = folder / path.relative_to(root).with_suffix(".srt")
        if target.exists():
            raise InputError(f"{target}: exists already; remove it, or name another output folder")
        if owners.setdefault(target, audio) != audio:
            raise InputError(f"{owners[target]} and {audio} would both get {target}: transcribe them separately")
    folder.mkdir(parents=True, exist_ok=True)
    return {audio: target for target, audio in owners.items()}
