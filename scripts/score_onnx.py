"""Transcribe a test set with an export, in sherpa-onnx and in seqtrain, and print both word error rates.

Both search greedily on the CPU, and are given the same recordings. Needs `pip install sherpa-onnx`.
"""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import sherpa_onnx

import seqtrain
from seqtrain.data.corpus import read_corpus
from seqtrain.data.errors import InputError
from seqtrain.data.text import canonical_text
from seqtrain.training.error_counts import ErrorCounts
from seqtrain.training.normalization import named_normalization
from seqtrain.training.pretrained.files import read_json
from seqtrain.training.sherpa.folder import ARGUMENTS, STREAMING_ENCODER, TOKENS
from seqtrain.training.transcript_scores import TranscriptScores

_HOP_MS = 10


def open_export(folder: Path, **options: Any) -> sherpa_onnx.OfflineRecognizer:
    arguments = read_json(folder / ARGUMENTS) | options
    networks = (str(folder / f"{name}.onnx") for name in ("encoder", "decoder", "joiner"))
    return sherpa_onnx.OfflineRecognizer.from_transducer(*networks, str(folder / TOKENS), **arguments)


def open_streaming_export(folder: Path, **options: Any) -> sherpa_onnx.OnlineRecognizer:
    arguments = read_json(folder / ARGUMENTS) | {"model_type": "conformer", "num_threads": 1} | options
    files = (str(folder / name) for name in (TOKENS, STREAMING_ENCODER, "decoder.onnx", "joiner.onnx"))
    return sherpa_onnx.OnlineRecognizer.from_transducer(*files, **arguments)


def recognize(recognizer: sherpa_onnx.OfflineRecognizer, clips: Sequence[np.ndarray]) -> list[Any]:
    """The results of one batch of clips at the model's rate."""
    streams = [recognizer.create_stream() for _ in clips]
    for stream, clip in zip(streams, clips, strict=True):
        stream.accept_waveform(recognizer.config.feat_config.sampling_rate, clip)
    recognizer.decode_streams(streams)
    return [stream.result for stream in streams]


def _exported_chunk_ms(folder: Path) -> int:
    if not (path := folder / STREAMING_ENCODER).is_file():
        raise InputError(f"{folder} has no {STREAMING_ENCODER}, which only the export of a streaming RNN-T has")
    metadata = {entry.key: entry.value for entry in onnx.load(path, load_external_data=False).metadata_props}
    return int(metadata["decode_chunk_len"]) * _HOP_MS


def _their_transcriber(folder: Path, chunk_ms: int | None) -> Callable[[np.ndarray], str]:
    if chunk_ms is None:
        offline = open_export(folder)
        return lambda samples: recognize(offline, [samples])[0].text
    online = open_streaming_export(folder)
    rate = online.config.feat_config.sampling_rate

    def transcribe(samples: np.ndarray) -> str:
        stream = online.create_stream()
        stream.accept_waveform(rate, samples)
        stream.input_finished()
        while online.is_ready(stream):
            online.decode_stream(stream)
        return online.get_result(stream)

    return transcribe


def compare(folder: Path, test_set: str, normalization_name: str, streaming: bool) -> dict[str, float]:
    normalization, utterances = named_normalization(normalization_name), read_corpus(test_set)
    chunk_ms = _exported_chunk_ms(folder) if streaming else None
    theirs = _their_transcriber(folder, chunk_ms)
    ours = seqtrain.load(folder, device="cpu", beam_size=1, n_best=None, chunk_ms=chunk_ms)
    texts: dict[str, list[str]] = {"seqtrain": [], "sherpa_onnx": []}
    for utterance in utterances:
        samples, rate = utterance.read(ours.model.sample_rate), ours.model.sample_rate
        if chunk_ms:  # sherpa-onnx decodes only whole chunks, so both get silence to the end of one more
            chunk = rate * chunk_ms // 1000
            samples = np.pad(samples, (0, -len(samples) % chunk + chunk + ours.model.look_ahead))
        texts["seqtrain"].append(ours.transcribe(samples))
        texts["sherpa_onnx"].append(canonical_text(theirs(samples)))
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
    parser.add_argument("--streaming", action="store_true", help=f"in the chunks of {STREAMING_ENCODER}")
    arguments = parser.parse_args()
    try:
        figures = compare(arguments.export, arguments.test_set, arguments.normalization, arguments.streaming)
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
