"""`predict` for raw audio on standard input."""

import io
import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

from seqtrain.data.errors import InputError
from seqtrain.data.samples import arriving_samples
from seqtrain.decoding.recognition_stream import RecognitionStream, WordEnding
from seqtrain.decoding.recognizer import Recognizer
from seqtrain.decoding.words import Word
from seqtrain.training.settings import Settings

log = logging.getLogger(__name__)

_NO_INPUT = "a setting is missing: add input=... to the command"


def transcribe_standard_input(recognizer: Recognizer, config: Settings) -> None:
    """Print the transcript on one line, each word as soon as it is final."""
    if sys.stdin is None or sys.stdin.isatty():
        raise InputError(f"{_NO_INPUT}, or pipe raw audio to it")
    try:
        stream = recognizer.stream(sample_rate=config["sample_rate"])
    except InputError as error:
        if config["input"] is None and recognizer.model.chunks is None:
            raise InputError(f"{_NO_INPUT}. Standard input is streamed, and {error}") from error
        raise
    log.info("Reading 16-bit mono samples at %d Hz, in chunks of %d ms", stream.sample_rate, stream.chunk_ms)
    with _interrupt_ending_input():
        for count, word in enumerate(_final_words(stream)):
            print(" " if count and not isinstance(word, WordEnding) else "", word.text, sep="", end="", flush=True)
        print(flush=True)


@contextmanager
def _interrupt_ending_input() -> Iterator[None]:
    """Ctrl-C is how a microphone's stream ends, so it waits until the last words are out."""
    received = []

    def end_input(number: int, frame: object) -> None:
        received.append(number)
        os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())

    before = signal.signal(signal.SIGINT, end_input)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
    if received:
        raise KeyboardInterrupt


def _final_words(stream: RecognitionStream) -> Iterator[Word]:
    for samples in arriving_samples(cast(io.BufferedIOBase, sys.stdin.buffer), stream.sample_rate):
        yield from stream.feed(samples)
    yield from stream.finish()
