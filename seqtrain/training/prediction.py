"""The `predict` command."""

import codecs
import io
import itertools
import logging
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from seqtrain.data.errors import InputError
from seqtrain.data.lossless_tokenizer import as_bytes
from seqtrain.data.sources import source_names
from seqtrain.data.text import arriving_words, read_lines
from seqtrain.decoding.generator import Generator
from seqtrain.decoding.recognizer import Recognizer
from seqtrain.decoding.translator import Translator
from seqtrain.training.file_transcription import FileOptions, transcribe_files
from seqtrain.training.live_transcription import transcribe_standard_input
from seqtrain.training.loading import load, model_class_of
from seqtrain.training.settings import Settings, applying, given

log = logging.getLogger(__name__)

T = TypeVar("T")


def predict(config: Settings) -> None:
    options = FileOptions.of(config)  # before a large model is loaded
    decoding = given(config["decoding"])
    front_end = load(config["checkpoint"], device=config["device"], model_class=model_class_of(config), **decoding)
    if isinstance(front_end, Recognizer) and config["input"] not in (None, "-"):
        transcribe_files(front_end, config["input"], options)
    elif options.has_times:
        raise InputError("format=jsonl, format=srt and alignment need a speech model, and audio files as input=...")
    elif isinstance(front_end, Recognizer):
        transcribe_standard_input(front_end, config)
    elif isinstance(front_end, Generator):
        _continue_prompts(front_end, config)
    elif config["input"] in (None, "-"):
        _translate_as_it_arrives(front_end)
    else:
        _translate_files(front_end, config)


def _translate_files(translator: Translator, config: Settings) -> None:
    """Print a line for each line."""
    with applying("batch_tokens"):
        batch_tokens = int(config["batch_tokens"])
    lines = (line for name in source_names(config["input"]) for line in read_lines(Path(name).expanduser()))
    for window in _windows(lines, 4096):
        print(*translator.translate(window, batch_tokens=batch_tokens), sep="\n", flush=True)


def _translate_as_it_arrives(translator: Translator) -> None:
    if sys.stdin is None:
        raise InputError("standard input is closed: name a file with input=...")
    stream, separator = translator.stream(), ""
    for word in arriving_words(io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig", newline="\n")):
        for written in stream.feed(word) if word else stream.finish():
            print(separator + written, end="", flush=True)
            separator = " "
        if not word:
            print(flush=True)
            separator = ""


def _continue_prompts(generator: Generator, config: Settings) -> None:
    """Print each prompt, and then what the model writes."""
    for prompt in map(_read_prompt, source_names("-" if config["input"] is None else config["input"])):
        whole_characters = codecs.getincrementaldecoder("utf-8")(errors="replace").decode(prompt)
        for text in itertools.chain([whole_characters], generator.stream(prompt), ["\n"]):
            print(text, end="", flush=True)


def _read_prompt(name: str) -> bytes:
    """Standard input, a file's contents, or else the text itself."""
    if name == "-":
        return b"" if sys.stdin is None or sys.stdin.isatty() else sys.stdin.buffer.read()
    if os.path.isfile(path := os.path.expanduser(name)):  # noqa: PTH111, PTH113  # pathlib raises for many a text
        log.info("Reading the prompt from the file %s", path)
        return Path(path).read_bytes()
    return as_bytes(name)


def _windows(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Only so many are sorted into batches at a time, so that a long input gives its first results early."""
    remaining = iter(items)
    while window := list(itertools.islice(remaining, size)):
        yield window
