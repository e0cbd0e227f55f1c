"""Text files and the one form that text takes inside the program."""

import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from seqtrain.data.errors import InputError
from seqtrain.data.files import open_unpacked

WORD_MARK = "▁"
"""SentencePiece's sign for a space."""

NOT_UTF8 = "not UTF-8 text; save it as UTF-8"


def line_error(path: Path, number: int, problem: object) -> InputError:
    return InputError(f"{path}, line {number}: {problem}")


def read_lines(path: Path) -> Iterator[str]:
    """Every line of a UTF-8 file, which may be gzipped. Only a line feed ends one, so a stray CR shifts none."""
    with open_unpacked(path) as file:
        for number, raw in enumerate(file, start=1):
            try:
                line = raw.decode().removeprefix("\ufeff")  # on any line, since files get concatenated
            except UnicodeDecodeError as error:
                raise line_error(path, number, NOT_UTF8) from error
            if number == 1 and not line.endswith("\n") and "\r" in line.strip():
                raise InputError(f"{path}: its lines end in a carriage return alone; save it with line feeds")
            if line:
                yield line


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, numbered from 1."""
    return ((number, line) for number, line in enumerate(read_lines(path), start=1) if not line.isspace())


def arriving_words(stream: TextIO) -> Iterator[str]:
    """Each word as soon as white space follows it, and an empty string at the end of each line."""
    word, in_line = "", False
    try:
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
    except UnicodeDecodeError as error:
        raise InputError(f"the input: {NOT_UTF8}") from error


def canonical_text(text: str) -> str:
    """Composed accents and single spaces, with no NUL padding. Case and punctuation stay."""
    if text.isascii() and text.isprintable() and "  " not in text:  # which saves seconds on a large corpus
        return text.strip()
    return " ".join(unicodedata.normalize("NFC", text).replace("\0", " ").replace(WORD_MARK, " ").split())
