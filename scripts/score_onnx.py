"""Transcribe a test set with an export, in sherpa-onnx and in seqtrain, and print both word error rates.

Both search greedily on the CPU, and are given the same samples. Needs `pip install sherpa-onnx`.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import sherpa_onnx

import seqtrain
from seqtrain.data.corpus import read_corpus
from seqtrain.data.errors import InputError
from seqtrain.data.text import canonical_text
from seqtrain.training.error_counts import ErrorCounts
from seqtrain.training.normalization import named_normalization
from seqtrain.training.pretrained.files import read_json
from seqtrain.training.sherpa.folder import ARGUMENTS, TOKENS
from seqtrain.training.transcript_scores import TranscriptScores


def open_export(folder: Path, **options: Any) -> sherpa_onnx.OfflineRecognizer:
    arguments = read_json(folder / ARGUMENTS) | options
    networks = (str(folder / f"{name}.onnx") for name in ("encoder", "decoder", "joiner"))
    return sherpa_onnx.OfflineRecognizer.from_transducer(*networks, str(folder / TOKENS), **arguments)


def recognize(recognizer: sherpa_onnx.OfflineRecognizer, clips: Sequence[np.ndarray]) -> list[Any]:
    """The results of one batch of clips at the model's rate."""
    streams = [recognizer.create_stream() for _ in clips]
    for stream, clip in zip(streams, clips, strict=True):
        stream.accept_waveform(recognizer.config.feat_config.sampling_rate, clip)
    recognizer.decode_streams(streams)
    return [stream.result for stream in streams]


def compare(folder: Path, test_set: str, normalization_name: str) -> dict[str, float]:
    normalization, utterances = named_normalization(normalization_name), read_corpus(test_set)
    theirs, ours = open_export(folder), seqtrain.load(folder, device="cpu", beam_size=1, n_best=None)
    texts: dict[str, list[str]] = {"seqtrain": [], "sherpa_onnx": []}
    for utterance in utterances:
        samples = utterance.read(ours.model.sample_rate)
        texts["seqtrain"].append(ours.transcribe(samples))
        texts["sherpa_onnx"].append(canonical_text(recognize(theirs, [samples])[0].text))
    figures: dict[str, float] = {}
    for name, heard in texts.items():
        pairs = zip((utterance.text for utterance in utterances), heard, strict=True)
        words = ErrorCounts.total(TranscriptScores(pairs, normalization).words)
        if not words.length:
            raise InputError(f"{test_set}: its transcripts hold no words")
        figures[f"{name}/wer"] = words.errors / words.length
    different = sum(a != b for a, b in zip(*texts.values(), strict=True))
    return figures | {"utterances": len(utterances), "different_transcripts": different}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path, help="a folder that `seqtrain export` wrote")
    parser.add_argument("test_set", help="a manifest, a LibriSpeech folder, or demo:test")
    parser.add_argument("--normalization", default="none", help="none (the default), lower or lower_no_punctuation")
    arguments = parser.parse_args()
    try:
        print(json.dumps(compare(arguments.export, arguments.test_set, arguments.normalization), indent=2))
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
