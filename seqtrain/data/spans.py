"""A corpus as ranges of its files' bytes, which can be cut without holding it in memory."""

import functools
import io
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from seqtrain.data.clean_text import measure_cleaned, open_cleaned
from seqtrain.data.errors import InputError
from seqtrain.data.files import files_under, format_suffix, open_unpacked
from seqtrain.data.json_lines import JSON_SUFFIXES
from seqtrain.data.sources import Sources, source_names

log = logging.getLogger(__name__)

_DEMO = Path("demo:python")
_PACKED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip", ".tar", ".tgz", ".7z", ".parquet", ".arrow", ".pdf", ".docx")
_WEIGHT_SUFFIXES = (".ckpt", ".pt", ".safetensors")  # as when a run directory lies in the corpus
_CHUNK_BYTES = 1 << 20


class Span(NamedTuple):
    """Offsets count the bytes that the file has once it is unpacked and, if it `needs_cleaning`, cleaned."""

    path: Path
    start: int
    stop: int
    needs_cleaning: bool = False

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def is_jsonl(self) -> bool:
        return format_suffix(self.path) in JSON_SUFFIXES

    def chunks(self) -> Iterator[bytes]:
        """The bytes, cut after line feeds. Only a huge line of plain text is cut elsewhere."""
        with self._open() as file:
            file.seek(self.start)
            while chunk := file.read(min(_CHUNK_BYTES, self.stop - file.tell())):
                left = self.stop - file.tell()
                yield chunk + file.readline(left if self.is_jsonl else min(_CHUNK_BYTES, left))

    def cut(self, start: int, stop: int) -> "Span":
        """The part between two offsets into the span. Of JSONL, the lines that begin there."""
        with self._open() as file:
            return self._replace(start=self._cut_point(file, start), stop=self._cut_point(file, stop))

    def excerpts(self, starts: Iterable[int], size: int) -> Iterator[tuple["Span", bytes]]:
        """The cut of `size` from each of the rising `starts`, and its bytes, in one pass over the file."""
        with self._open() as file:
            for offset in starts:
                file.seek(start := self._cut_point(file, offset))
                content = file.read(max(0, min(self.start + offset + size, self.stop) - start))
                if content and self.is_jsonl and not content.endswith(b"\n"):
                    content += file.readline()
                if content:
                    yield self._replace(start=start, stop=start + len(content)), content

    def _cut_point(self, file: BinaryIO, offset: int) -> int:
        """`file` is at the start of a line, and never goes back."""
        position = self.start + min(max(offset, 0), self.size)
        if not self.is_jsonl or position in (self.start, self.stop):
            return position
        return file.tell() if position <= file.tell() else file.seek(position - 1) + len(file.readline())

    def _open(self) -> AbstractContextManager[BinaryIO]:
        if self.path == _DEMO:
            return io.BytesIO(_python_manual())
        return open_cleaned(self.path) if self.needs_cleaning else open_unpacked(self.path)


def find_spans(sources: Sources, held_out: Iterable[Span] = (), *, raw: bool = False) -> list[Span]:
    """Each file that is named, and every file under each folder in order of path.

    A folder's hidden files are left out, and so are those of `held_out` unless it has no others. Plain text is
    cleaned unless it is `raw`.
    """
    spans, reserved = [], {span.path.resolve() for span in held_out}
    for name in source_names(sources):
        found = [span for path in _files(Path(name).expanduser()) if (span := _whole(path, raw)).size]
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


def spread_excerpts(spans: Sequence[Span], count: int, size: int) -> Iterator[tuple[Span, bytes]]:
    """About `count` parts of `size`, evenly spaced over the spans laid end to end, or all if that is less."""
    step, passed = max(size, total_size(spans) // count), 0
    for span in spans:
        yield from span.excerpts(range(-(passed % step), span.size, step), size)
        passed += span.size


def _files(source: Path) -> list[Path]:
    if source == _DEMO or source.is_file():
        return [source]
    if not source.is_dir():
        raise InputError(f"{source}: {'not a regular file' if source.exists() else 'no such file or folder'}")
    return list(files_under(source))


def _whole(path: Path, raw: bool) -> Span:
    if path == _DEMO:
        return Span(path, 0, len(_python_manual()))
    suffix = format_suffix(path)
    if suffix in _PACKED_SUFFIXES:
        raise InputError(f"{path}: is not plain text; unpack it, or convert it to text or JSONL")
    if suffix in _WEIGHT_SUFFIXES:
        raise InputError(f"{path}: is not plain text; keep runs and models outside the corpus's folder")
    if suffix in JSON_SUFFIXES:
        return Span(path, 0, *measure_cleaned(path))
    if raw:
        with open_unpacked(path) as file:
            return Span(path, 0, file.seek(0, io.SEEK_END))
    return Span(path, 0, *measure_cleaned(path, ", or add data.raw=true to model its bytes as they are"))


@functools.cache
def _python_manual() -> bytes:
    """Each paragraph once: the topics overlap, which would put training text in the held-out part."""
    from pydoc_data.topics import topics

    paragraphs = (paragraph for topic in topics.values() for paragraph in re.split(r"\n\n+", topic.strip("\n")))
    return "\n\n".join(dict.fromkeys(paragraphs)).encode()
