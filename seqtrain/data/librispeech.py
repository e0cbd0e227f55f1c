"""Folders in LibriSpeech's layout: each `*.trans.txt` lists `ID TEXT` for the `ID.flac` files beside it."""

from pathlib import Path

from seqtrain.data.errors import InputError
from seqtrain.data.text import canonical_text, numbered_lines
from seqtrain.data.utterance import Utterance


def read_librispeech(folder: Path) -> list[Utterance]:
    transcripts = sorted(folder.rglob("[!.]*.trans.txt"))
    if not transcripts:
        raise InputError(f"{folder}: no *.trans.txt files below it; give a LibriSpeech folder or a .jsonl manifest")
    utterances = []
    for transcript in transcripts:
        for number, line in numbered_lines(transcript):
            name, _, text = canonical_text(line).partition(" ")
            try:
                utterances.append(Utterance.from_file(transcript.parent / f"{name}.flac", text))
            except InputError as error:
                raise InputError(f"{transcript}, line {number}: {error}") from error
    return utterances
