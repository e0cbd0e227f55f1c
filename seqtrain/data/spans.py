"""A corpus as ranges of its files' bytes, which can be cut without reading it."""

import functools
import io
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from seqtrain.data.errors import InputError
from seqtrain.data.json_lines import JSON_SUFFIXES
from seqtrain.data.sources import Sources, source_names

log = logging.getLogger(__name__)

_DEMO = Path("demo:python")
_PACKED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip", ".tar", ".tgz", ".7z", ".parquet", ".arrow", ".pdf", ".docx")
_WEIGHT_SUFFIXES = (".ckpt", ".pt", ".safetensors")  # as when a run directory lies in the corpus
_CHUNK_BYTES = 1 << 20


class Span(NamedTuple):
    path: Path
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def is_jsonl(self) -> bool:
        return self.path.suffix.lower() in JSON_SUFFIXES

    def chunks(self) -> Iterator[bytes]:
        """The bytes, cut after line feeds. Only a huge line of plain text is cut elsewhere."""
        with _open(self.path) as file:
            file.seek(self.start)
            while chunk := file.read(min(_CHUNK_BYTES, self.stop - file.tell())):
                left = self.stop - file.tell()
                yield chunk + file.readline(left if self.is_jsonl else min(_CHUNK_BYTES, left))

    def cut(self, start: int, stop: int) -> "Span":
        """The part between two offsets into the span. Of JSONL, the lines that begin there."""
        return Span(self.path, self._cut_point(start), self._cut_point(stop))

    def _cut_point(self, offset: int) -> int:
        position = self.start + min(max(offset, 0), self.size)
        if not self.is_jsonl or position in (self.start, self.stop):
            return position
        with _open(self.path) as file:
            return file.seek(position - 1) + len(file.readline())


def find_spans(sources: Sources, held_out: Iterable[Span] = ()) -> list[Span]:
    """Each file that is named, and every file under each folder in order of path.

    A folder's hidden files are left out, and so are those of `held_out` unless it has no others.
    """
    spans, reserved = [], {span.path.resolve() for span in held_out}
    for name in source_names(sources):
        found = [span for span in map(_whole, _files(Path(name).expanduser())) if span.size]
        free = [span for span in found if span.path.resolve() not in reserved] if reserved else found
        if 0 < len(free) < len(found):
            log.info(f"{name}: not training on {len(found) - len(free):,} file(s) that are held out")
            found = free
        if not found:
            raise InputError(f"{name}: holds no text")
        spans += found
    return spans


def total_size(spans: Sequence[Span]) -> int:
    return sum(span.size for span in spans)


def portion(spans: Sequence[Span], start: int, stop: int) -> list[Span]:
    """The part between two offsets into the spans laid end to end."""
    parts = []
    for span in spans:
        if start < span.size and stop > 0 and (part := span.cut(start, stop)).size:
            parts.append(part)
        start, stop = start - span.size, stop - span.size
    return parts


def _files(source: Path) -> list[Path]:
    if source == _DEMO or source.is_file():
        return [source]
    if not source.is_dir():
        raise InputError(f"{source}: {'not a regular file' if source.exists() else 'no such file or folder'}")
    return list(_files_under(source, set()))


def _files_under(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Follows links, but enters no folder twice."""
    visited.add(folder.resolve())
    for path in sorted(path for path in folder.iterdir() if not path.name.startswith(".")):
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in visited:
            yield from _files_under(path, visited)


def _whole(path: Path) -> Span:
    if path.suffix.lower() in _PACKED_SUFFIXES:
        raise InputError(f"{path}: is not plain text; unpack it, or convert it to text or JSONL")
    if path.suffix.lower() in _WEIGHT_SUFFIXES:
        raise InputError(f"{path}: is not plain text; keep runs and models outside the corpus's folder")
    with _open(path) as file:
        return Span(path, 0, file.seek(0, io.SEEK_END))


def _open(path: Path) -> BinaryIO:
    return io.BytesIO(_python_manual()) if path == _DEMO else path.open("rb")


@functools.cache
def _python_manual() -> bytes:
    """Each paragraph once: the topics overlap, which would put training text in the held-out part."""
    from pydoc_data.topics import topics

    paragraphs = (paragraph for topic in topics.values() for paragraph in re.split(r"\n\n+", topic.strip("\n")))
    return "\n\n".join(dict.fromkeys(paragraphs)).encode()
