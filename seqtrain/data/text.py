"""Text files and the one form that text takes inside the program."""

import unicodedata
from collections.abc import Iterator
from pathlib import Path

from seqtrain.data.errors import InputError


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines of a UTF-8 file that are not blank, numbered from 1."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield from ((number, line) for number, line in enumerate(file, start=1) if line.strip())
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from error


def canonical_text(text: str) -> str:
    """Composed accents and single spaces, with no NUL padding. Case and punctuation stay."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\0", " ").split())
