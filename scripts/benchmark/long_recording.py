"""Joins a corpus's utterances into one long file, and compares its transcript with theirs, taken one by one.

Run `python scripts/benchmark/long_recording.py CHECKPOINT DATA`. The utterances are shuffled, and repeated as needed.
"""

import argparse
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import soundfile
from harness import peak_resident, reset_peak_resident
from rapidfuzz.distance import Levenshtein

import seqtrain
from seqtrain.data.corpus import read_corpus
from seqtrain.decoding.pauses import find_pauses
from seqtrain.decoding.recognizer import Recognizer
from seqtrain.decoding.recording import Recording
from seqtrain.decoding.windows import SEGMENT_SECONDS, WINDOW_SECONDS, Span, Windows
from seqtrain.decoding.words import Word
from seqtrain.training.error_counts import ErrorCounts
from seqtrain.training.normalization import named_normalization

_NEAR_SECONDS = 1.0
_normalize = named_normalization("lower_no_punctuation")


def _write_joined(path: Path, clips: Sequence[np.ndarray], rate: int, minutes: float) -> list[int]:
    """Gives the order in which the clips were written."""
    generator, order = np.random.default_rng(0), []
    with soundfile.SoundFile(path, "w", rate, channels=1) as file:
        while file.frames < 60 * minutes * rate:
            order.append(int(generator.integers(len(clips))))
            file.write(clips[order[-1]])
    return order


def _with_noise(clip: np.ndarray, decibels: float, seed: int) -> np.ndarray:
    noise = np.random.default_rng(seed).normal(0, clip.std() * 10 ** (-decibels / 20), len(clip))
    return np.clip(clip + noise, -1, 1).astype(np.float32)


def _joins(recognizer: Recognizer, path: Path) -> np.ndarray:
    """(joins, 2) in seconds: where a part begins, and where the one before it ends."""
    frame_seconds = recognizer.model.frame_seconds
    recording = Recording.of(path, recognizer.model.sample_rate)
    windows = Windows(recognizer.window_seconds, recognizer.segment_seconds, frame_seconds)
    spans: list[Span] = windows.cover(int(np.ceil(recording.end / frame_seconds)), find_pauses(recording))
    return np.array(spans).flatten()[1:-1].reshape(-1, 2)[:, ::-1] * frame_seconds


def _lost_or_added_near(joins: np.ndarray, said: list[str], words: list[Word]) -> int:
    heard = [(text, word.start) for word in words for text in _normalize(word.text).split()]
    edits = Levenshtein.editops(said, [text for text, _ in heard])
    # A lost word lies between the two that were heard around it.
    places = (
        (heard[max(0, edit.dest_pos - (edit.tag == "delete"))][1], heard[min(edit.dest_pos, len(heard) - 1)][1])
        for edit in edits
        if edit.tag != "replace"
    )
    starts, stops = joins[:, 0] - _NEAR_SECONDS, joins[:, 1] + _NEAR_SECONDS
    return sum(bool(((starts <= last) & (first <= stops)).any()) for first, last in places)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("data")
    parser.add_argument("--minutes", type=float, nargs="+", default=[5, 60])
    parser.add_argument("--noise-db", type=float, help="add white noise this far below the speech, to fill the pauses")
    parser.add_argument("--window-seconds", type=float, default=WINDOW_SECONDS)
    parser.add_argument("--segment-seconds", type=float, default=SEGMENT_SECONDS)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()

    settings = {name: getattr(arguments, name) for name in ("device", "window_seconds", "segment_seconds")}
    recognizer = seqtrain.load(arguments.checkpoint, **settings)
    rate, utterances = recognizer.model.sample_rate, read_corpus(arguments.data)
    clips = [utterance.read(rate) for utterance in utterances]
    if arguments.noise_db is not None:
        clips = [_with_noise(clip, arguments.noise_db, seed) for seed, clip in enumerate(clips)]
    references = [_normalize(utterance.text).split() for utterance in utterances]
    transcripts = [_normalize(text).split() for text in recognizer.transcribe(clips)]

    headings = (
        "Minutes | One by one | As one file | Joins | Overlapping | D and I near a join | Processor time | Peak memory"
    )
    print(f"| {headings} |\n{'|---' * 8}|")
    for minutes in arguments.minutes:
        with tempfile.TemporaryDirectory() as folder:
            order = _write_joined(path := Path(folder, "long.flac"), clips, rate, minutes)
            reset_peak_resident()
            start = time.process_time()
            words = recognizer.transcribe_words(path)
            costs = [f"{time.process_time() - start:.0f} s", f"{int(peak_resident()):,} MiB"]
            joins = _joins(recognizer, path)
        said = [word for index in order for word in references[index]]
        apart = ErrorCounts.total(ErrorCounts.between(references[index], transcripts[index]) for index in order)
        whole = ErrorCounts.between(said, _normalize(" ".join(word.text for word in words)).split())
        at_joins = [len(joins), (joins[:, 0] < joins[:, 1]).sum(), _lost_or_added_near(joins, said, words)]
        print(f"| {' | '.join(map(str, [f'{minutes:g}', apart, whole, *at_joins, *costs]))} |", flush=True)


if __name__ == "__main__":
    main()
