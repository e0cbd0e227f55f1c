"""Text files and the one form that text takes inside the program."""

import itertools
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from seqtrain.data.errors import InputError
from seqtrain.data.files import open_unpacked

WORD_MARK = "▁"
"""SentencePiece's sign for a space."""

NOT_UTF8 = "not UTF-8 text; save it as UTF-8"


def line_error(path: Path, number: int, problem: object) -> InputError:
    return InputError(f"{path}, line {number}: {problem}")


def decoded_lines(path: Path) -> Iterator[str]:
    """Every line of a UTF-8 file, which may be gzipped. Only a line feed ends one."""
    with open_unpacked(path) as file:
        for number, raw in enumerate(file, start=1):
            try:
                line = raw.decode()
            except UnicodeDecodeError as error:
                raise line_error(path, number, NOT_UTF8) from error
            if line := line.removeprefix("\ufeff"):  # on any line, since files get concatenated
                yield line


def read_lines(path: Path) -> Iterator[str]:
    """`decoded_lines` for a file that is about its lines, so that a stray control character shifts none."""
    lines = decoded_lines(path)
    first = next(lines, "")
    if not first.endswith("\n") and "\r" in first.strip():
        raise InputError(f"{path}: its lines end in a carriage return alone; save it with line feeds")
    yield from itertools.chain([first] if first else [], lines)


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, numbered from 1."""
    return ((number, line) for number, line in enumerate(read_lines(path), start=1) if not line.isspace())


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
    if text.isascii() and text.isprintable() and "  " not in text:  # which saves seconds on a large corpus
        return text.strip()
    return " ".join(unicodedata.normalize("NFC", text).replace("\0", " ").replace(WORD_MARK, " ").split())


@contextmanager
def decoding(name: str) -> Iterator[None]:
    """Report a failure to decode as a mistake in `name`."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise InputError(f"{name}: {NOT_UTF8}") from error
