"""Download CMU's AN4 corpus (64 MB) and write the manifests that `experiment=asr_an4` reads.

`test` is the official test set. `dev` is seven speakers of the official training set, and `train` is the rest.
"""

import argparse
import json
import re
import shutil
import sys
import tarfile
import tempfile
import urllib.request
from pathlib import Path

from seqtrain.data.audio import audio_duration
from seqtrain.data.errors import InputError
from seqtrain.data.text import canonical_text, numbered_lines

URL = "https://dldata-public.s3.us-east-2.amazonaws.com/an4_sphere.tar.gz"  # the copy that NeMo's tutorials use
DEV_SPEAKERS = frozenset({"ffmm", "fnsv", "mcel", "meab", "mjgk", "mmsh", "msjm"})
AUDIO_FOLDERS = {"train": "an4_clstk", "test": "an4test_clstk"}
# As in "<s> YES </s> (an251-fash-b)"; the test set has no sentence markers.
TRANSCRIPTION = re.compile(r"(?:<s>)?(?P<text>.*?)(?:</s>)?\s*\((?P<name>\w+-(?P<speaker>\w+)-\w+)\)")


def fetch(url: str, folder: Path) -> None:
    """Unpack the archive to `folder`/an4, which appears only once it is whole."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch, tempfile.TemporaryFile(dir=folder) as download:
        with urllib.request.urlopen(url, timeout=60) as response:
            shutil.copyfileobj(response, download)
        download.seek(0)
        with tarfile.open(fileobj=download) as archive:
            archive.extractall(scratch, filter="data")
        (Path(scratch) / "an4").rename(folder / "an4")


def read_splits(folder: Path) -> dict[str, list[dict[str, object]]]:
    splits: dict[str, list[dict[str, object]]] = {"train": [], "dev": [], "test": []}
    for official_split, audio_folder in AUDIO_FOLDERS.items():
        transcription = folder / f"an4/etc/an4_{official_split}.transcription"
        for number, line in numbered_lines(transcription):
            if not (match := TRANSCRIPTION.fullmatch(line.strip())):
                raise InputError(
                    f"{transcription}, line {number}: expected words, then an utterance's name in brackets"
                )
            speaker = match["speaker"]
            path = f"an4/wav/{audio_folder}/{speaker}/{match['name']}.sph"
            split = "dev" if official_split == "train" and speaker in DEV_SPEAKERS else official_split
            duration, text = audio_duration(folder / path), canonical_text(match["text"]).lower()
            splits[split].append({"audio_filepath": path, "duration": duration, "text": text, "speaker": speaker})
    return splits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("data/an4"), help="default: %(default)s")
    parser.add_argument("--url", default=URL, help="of an4_sphere.tar.gz; file:// works too")
    arguments = parser.parse_args()

    try:
        arguments.folder.mkdir(parents=True, exist_ok=True)
        if not (arguments.folder / "an4").exists():
            print(f"Downloading {arguments.url}")
            fetch(arguments.url, arguments.folder)
        for split, entries in read_splits(arguments.folder).items():
            manifest = arguments.folder / f"{split}.jsonl"
            manifest.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
            print(f"{manifest}: {len(entries)} utterances")
    except (OSError, EOFError, ValueError, tarfile.TarError) as error:
        sys.exit(f"Could not prepare AN4 from {arguments.url}: {error}")


if __name__ == "__main__":
    main()
