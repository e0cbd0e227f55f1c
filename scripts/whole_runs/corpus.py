"""FLAC files of real speech, cut to given lengths, with transcripts of the given numbers of words."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import soundfile

from seqtrain.data.corpus import read_corpus

_RATE, _FRAME_SAMPLES, _WORDS = 16000, 640, 499  # with the unknown one, 500 pieces


def write_speech_corpus(manifest: Path, audio: str, lengths: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    speech = np.concatenate([utterance.read(_RATE) for utterance in read_corpus(audio)])
    entries, clips = [], []
    for number, (frames, labels) in enumerate(rng.choice(np.loadtxt(lengths, int, skiprows=1), count, replace=False)):
        start = rng.integers(len(speech) - frames * _FRAME_SAMPLES)
        clips.append(speech[start : start + frames * _FRAME_SAMPLES])
        text = " ".join(f"w{word}" for word in rng.integers(_WORDS, size=labels))
        path = str(manifest.with_name(f"{number}.flac"))
        entries.append({"audio_filepath": path, "duration": len(clips[-1]) / _RATE, "text": text})
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda entry, clip: soundfile.write(entry["audio_filepath"], clip, _RATE), entries, clips))
    manifest.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
