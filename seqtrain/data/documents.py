"""Reads the documents of a language model's corpus: a plain file is one, and a JSONL file has one on each line."""

import io
from collections.abc import Iterable, Iterator, Sequence

from seqtrain.data.errors import InputError
from seqtrain.data.json_lines import parse_object, string_field
from seqtrain.data.spans import Span
from seqtrain.data.text import line_error


def read_documents(spans: Sequence[Span], field: str) -> Iterator[Iterable[bytes]]:
    """Each document in chunks. `field` names a JSONL line's text."""
    for span in spans:
        yield from documents_in(span, span.chunks(), field)


def documents_in(span: Span, chunks: Iterable[bytes], field: str) -> Iterator[Iterable[bytes]]:
    if span.is_jsonl:
        yield from ([text] for text in _texts(span, chunks, field) if text)
    else:
        yield chunks


def _texts(span: Span, chunks: Iterable[bytes], field: str) -> Iterator[bytes]:
    lines = (line.decode("utf-8-sig") for chunk in chunks for line in io.BytesIO(chunk))
    for number, line in enumerate(lines, start=1):
        try:
            if line.strip():
                text = string_field(parse_object(line), field)
                yield text.encode(errors="surrogatepass")  # JSON can spell half of a surrogate pair
        except InputError as error:
            earlier = sum(chunk.count(b"\n") for chunk in span._replace(start=0, stop=span.start).chunks())
            raise line_error(span.path, earlier + number, error) from error
