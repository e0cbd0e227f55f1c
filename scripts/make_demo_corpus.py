"""Synthesise the bundled demo corpus: connected digits spoken by espeak-ng's voices.

Usage: python scripts/make_demo_corpus.py seqtrain/data/demo
"""

import argparse
import io
import json
import random
import re
import subprocess
from pathlib import Path

import numpy as np
import soundfile

from seqtrain.data.resampling import resample

DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
ACCENTS = ("en-us", "en-gb", "en-gb-scotland", "en-gb-x-rp", "en-gb-x-gbclan", "en-gb-x-gbcwmd", "en-029")
SAMPLE_RATE = 8000
OPUS_COMPRESSION = 0.988  # 9 kbit/s, which keeps the corpus under 2 MB
HELD_OUT_FAMILIES = 9


def list_voices() -> list[str]:
    listing = subprocess.run(["espeak-ng", "--voices=variant"], capture_output=True, text=True, check=True).stdout
    # "fast" is made for 450 words a minute, and a name with a space cannot be told from the next column.
    return sorted(set(re.findall(r"!v/(\w+)(?= {2}|\s*$)", listing, flags=re.MULTILINE)) - {"fast"})


def family(voice: str) -> str:
    """Voices such as steph and steph2, or anika and anikaRobot, are near copies and must share a split."""
    return re.sub(r"(\d+|Robot|(?<=whisper)f|(?<=ed)ward\d*)$", "", voice)


def split_voices(voices: list[str], rng: random.Random) -> dict[str, list[str]]:
    families = [family(voice) for voice in voices]
    held_out = rng.sample([name for name in families if families.count(name) == 1], 2 * HELD_OUT_FAMILIES)
    val, test = held_out[:HELD_OUT_FAMILIES], held_out[HELD_OUT_FAMILIES:]
    return {
        "train": [voice for voice in voices if family(voice) not in held_out],
        "val": [voice for voice in voices if family(voice) in val],
        "test": [voice for voice in voices if family(voice) in test],
    }


def speak(text: str, voice: str, rng: random.Random) -> np.ndarray:
    """Say the text with a random accent, tempo, pitch and level, over faint noise."""
    options = ["-v", f"{rng.choice(ACCENTS)}+{voice}", "-s", str(rng.randint(150, 210)), "-p", str(rng.randint(30, 70))]
    wav = subprocess.run(["espeak-ng", *options, "-z", "--stdout", text], capture_output=True, check=True).stdout
    samples, rate = soundfile.read(io.BytesIO(wav), dtype="float32")
    speech = resample(samples, rate, SAMPLE_RATE)
    speech *= rng.uniform(0.2, 0.7) / np.abs(speech).max()
    lead = int(rng.uniform(0.05, 0.15) * SAMPLE_RATE)
    tail = SAMPLE_RATE // 10 + -(lead + len(speech)) % (SAMPLE_RATE // 100)  # whole centiseconds keep offsets exact
    speech = np.pad(speech, (lead, tail))
    return speech + np.random.default_rng(rng.getrandbits(32)).normal(0, rng.uniform(3e-4, 3e-3), len(speech))


def record_voice(folder: Path, voice: str, utterances: int, rng: random.Random) -> list[dict[str, object]]:
    """Write one voice's utterances to one file, since an Ogg header weighs as much as a second of speech."""
    path = f"audio/{voice.lower()}.opus"
    clips: list[np.ndarray] = []
    entries: list[dict[str, object]] = []
    for _ in range(utterances):
        text = " ".join(rng.choices(DIGITS, k=rng.randint(1, 7)))
        clip = speak(text, voice, rng)
        offset, duration = sum(map(len, clips)) / SAMPLE_RATE, len(clip) / SAMPLE_RATE
        entries.append({"audio_filepath": path, "offset": offset, "duration": duration, "text": text})
        clips.append(clip)
    audio = np.concatenate(clips)
    soundfile.write(folder / path, audio, SAMPLE_RATE, format="OGG", subtype="OPUS", compression_level=OPUS_COMPRESSION)
    return entries


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--train-utterances", type=int, default=9, help="per training voice")
    parser.add_argument("--held-out-utterances", type=int, default=12, help="per validation or test voice")
    arguments = parser.parse_args()

    rng = random.Random(0)
    (arguments.folder / "audio").mkdir(parents=True, exist_ok=True)
    for split, voices in split_voices(list_voices(), rng).items():
        count = arguments.train_utterances if split == "train" else arguments.held_out_utterances
        entries = [entry for voice in voices for entry in record_voice(arguments.folder, voice, count, rng)]
        (arguments.folder / f"{split}.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in entries))
        print(f"{split}: {len(entries)} utterances from {len(voices)} voices")


if __name__ == "__main__":
    main()
