"""A UTF-8 file's bytes as if it had no byte-order mark and ended every line, the last too, in a line feed."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from seqtrain.data.files import open_unpacked
from seqtrain.data.text import NOT_UTF8, line_error

_CHUNK_BYTES = 1 << 16


def measure_cleaned(path: Path, advice: str = "") -> tuple[int, bool]:
    """The size, and whether cleaning changes anything. `advice` ends the message if the file is not UTF-8."""
    decoder, size, changed = codecs.getincrementaldecoder("utf-8")(), 0, False
    with open_unpacked(path) as file:
        try:
            for chunk in _cleaned_chunks(file):
                size += len(chunk)
                changed |= size != file.tell()
                decoder.decode(chunk)
        except UnicodeDecodeError as error:
            raise line_error(path, _line_at(path, size - len(error.object) + error.start), NOT_UTF8 + advice) from error
    return size, changed


@contextmanager
def open_cleaned(path: Path) -> Iterator[BinaryIO]:
    """It can seek only forwards."""
    with open_unpacked(path) as file:
        yield io.BufferedReader(_Stream(_cleaned_chunks(file)))


def _cleaned_chunks(file: BinaryIO) -> Iterator[bytes]:
    chunk = file.read(len(codecs.BOM_UTF8)).removeprefix(codecs.BOM_UTF8)
    last = b"\n"
    while chunk := chunk + file.read(_CHUNK_BYTES):
        while chunk.endswith(b"\r") and (following := file.read(1)):  # its line feed belongs in the same chunk
            chunk += following
        if cleaned := chunk.replace(b"\r\n", b"\n").removesuffix(b"\r") if b"\r" in chunk else chunk:
            yield cleaned
            last = cleaned[-1:]
        chunk = b""
    if last != b"\n":
        yield b"\n"


def _line_at(path: Path, offset: int) -> int:
    with open_cleaned(path) as file:
        return 1 + sum(
            chunk.count(b"\n") for chunk in iter(lambda: file.read(min(_CHUNK_BYTES, offset - file.tell())), b"")
        )


class _Stream(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest, self._position = chunks, memoryview(b""), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        taken = self._take(len(buffer))
        buffer[: len(taken)] = taken
        return len(taken)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence != io.SEEK_SET or offset < self._position:
            raise io.UnsupportedOperation("can seek only forwards")
        while self._position < offset and self._take(offset - self._position):
            pass
        return self._position

    def _take(self, count: int) -> memoryview:
        rest = self._rest or memoryview(next(self._chunks, b""))
        taken, self._rest = rest[:count], rest[count:]
        self._position += len(taken)
        return taken
