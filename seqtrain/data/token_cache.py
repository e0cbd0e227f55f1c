"""Tokenises a corpus once, to a file that later runs map into memory."""

import hashlib
import logging
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from filelock import FileLock

from seqtrain.data.documents import read_documents
from seqtrain.data.errors import InputError
from seqtrain.data.lossless_tokenizer import LosslessTokenizer
from seqtrain.data.spans import Span, total_size

log = logging.getLogger(__name__)

_FORMAT = 2  # raise it whenever the same files and tokenizer come to give other labels


def cached_labels(spans: Sequence[Span], field: str, tokenizer: LosslessTokenizer, folder: Path) -> np.ndarray:
    """The labels of all the documents, with the boundary label before each."""
    dtype = np.min_scalar_type(tokenizer.boundary)
    path = folder / f"{_digest(spans, field, tokenizer)}.{dtype}"
    if not path.exists():
        with FileLock(path.with_suffix(".lock")):  # which makes the folder
            if not path.exists():
                _write(path, dtype, spans, field, tokenizer)
    return np.memmap(path, dtype, mode="r")


def _digest(spans: Sequence[Span], field: str, tokenizer: LosslessTokenizer) -> str:
    """Of the contents, so that moving or touching a file changes nothing, and any edit does."""
    shapes = [(span.size, span.is_jsonl and field) for span in spans]
    digest = hashlib.sha256(repr((_FORMAT, tokenizer.state(), shapes)).encode())
    for span in spans:
        for chunk in span.chunks():
            digest.update(chunk)
    return digest.hexdigest()[:32]


def _write(path: Path, dtype: np.dtype, spans: Sequence[Span], field: str, tokenizer: LosslessTokenizer) -> None:
    log.info(f"Tokenising {total_size(spans):,} bytes to {path}")
    unfinished = path.with_suffix(".part")
    try:
        with unfinished.open("wb") as file:
            for document in read_documents(spans, field):
                file.write(np.array(tokenizer.boundary, dtype).tobytes())
                file.writelines(tokenizer.encode(chunk).astype(dtype).tobytes() for chunk in document)
            if not file.tell():
                raise InputError(
                    f'{spans[0].path}: from byte {spans[0].start} on, no line has any text in its "{field}" field'
                )
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
