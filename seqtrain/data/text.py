"""Text files and the one form that text takes inside the program."""

import itertools
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from seqtrain.data.errors import InputError

WORD_MARK = "▁"
"""SentencePiece's sign for a space."""


def read_lines(path: Path) -> Iterator[str]:
    """Every line of a UTF-8 file. Only a line feed ends one, so that a stray control character shifts none."""
    with decoding(path), path.open(encoding="utf-8-sig", newline="\n") as file:
        first = file.readline()
        if not first.endswith("\n") and "\r" in first.strip():
            raise InputError(f"{path}: its lines end in a carriage return alone; save it with line feeds")
        yield from itertools.chain([first] if first else [], file)


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines of a UTF-8 file that are not blank, numbered from 1."""
    with decoding(path), path.open(encoding="utf-8-sig") as file:
        yield from ((number, line) for number, line in enumerate(file, start=1) if line.strip())


def arriving_words(stream: TextIO) -> Iterator[str]:
    """Each word as soon as white space follows it, and an empty string at the end of each line."""
    word, in_line = "", False
    with decoding("the input"):
        while character := stream.read(1) or "\n" * in_line:
            in_line = character != "\n"
            if not character.isspace():
                word += character
                continue
            if word:
                yield word
            if not in_line:
                yield ""
            word = ""


def canonical_text(text: str) -> str:
    """Composed accents and single spaces, with no NUL padding. Case and punctuation stay."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\0", " ").replace(WORD_MARK, " ").split())


@contextmanager
def decoding(name: Path | str) -> Iterator[None]:
    """Report a failure to decode as a mistake in `name`."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise InputError(f"{name}: not UTF-8 text; save it as UTF-8") from error
