"""Reads the documents of a language model's corpus: a plain file is one, and a JSONL file has one on each line."""

import io
from collections.abc import Iterable, Iterator, Sequence

from seqtrain.data.errors import InputError
from seqtrain.data.json_lines import parse_object, string_field
from seqtrain.data.spans import Span
from seqtrain.data.text import decoding


def read_documents(spans: Sequence[Span], field: str) -> Iterator[Iterable[bytes]]:
    """Each document in chunks. `field` names a JSONL line's text."""
    for span in spans:
        if span.is_jsonl:
            yield from ([text] for text in _texts(span, field) if text)
        else:
            yield span.chunks()


def _texts(span: Span, field: str) -> Iterator[bytes]:
    lines = (line for chunk in span.chunks() for line in io.BytesIO(chunk))
    for number, raw in enumerate(lines, start=1):
        try:
            with decoding("the line"):
                line = raw.decode("utf-8-sig")
            if line.strip():
                text = string_field(parse_object(line), field)
                yield text.encode(errors="surrogatepass")  # JSON can spell half of a surrogate pair
        except InputError as error:
            earlier = sum(chunk.count(b"\n") for chunk in Span(span.path, 0, span.start).chunks())
            raise InputError(f"{span.path}, line {earlier + number}: {error}") from error
