"""Folders in LibriSpeech's layout: each `*.trans.txt` lists `ID TEXT` for the `ID.flac` files beside it."""

import logging
import shutil
import tarfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from seqtrain.data.audio import AUDIO_SUFFIXES
from seqtrain.data.errors import InputError
from seqtrain.data.files import files_under
from seqtrain.data.listing import Entry
from seqtrain.data.text import canonical_text, numbered_lines

log = logging.getLogger(__name__)

SUBSETS = (
    "dev-clean",
    "dev-other",
    "test-clean",
    "test-other",
    "train-clean-100",
    "train-clean-360",
    "train-other-500",
)


def read_librispeech(folder: Path) -> Iterator[Entry]:
    transcripts = []
    audio: dict[str, str] = {}
    for path in files_under(folder):
        suffix = path.suffix
        if path.name.lower().endswith((".trans.txt", ".trans.txt.gz")):
            transcripts.append(path)
        elif suffix.lower() in AUDIO_SUFFIXES:
            audio.setdefault(str(path).removesuffix(suffix), str(path))
    if not transcripts:
        raise InputError(
            f"{folder}: has no wav.scp, as a Kaldi directory does, and no *.trans.txt below it, as LibriSpeech does; "
            "name a manifest, a .tsv or a .csv file"
        )
    for transcript in transcripts:
        for number, line in numbered_lines(transcript):
            name, _, text = canonical_text(line).partition(" ")
            stem = str(transcript.parent / name)
            yield Entry(audio.get(stem, f"{stem}.flac"), text, 0.0, None, transcript, number)


def download_subset(folder: Path) -> None:
    """If `folder` is missing and has a subset's name, fetch that. It appears only once it is whole."""
    if folder.name not in SUBSETS or folder.exists():
        return
    from torchaudio.datasets import LIBRISPEECH

    scratch = folder.with_name(f".{folder.name}.part")
    with FileLock(scratch.with_suffix(".lock")):  # which makes the parent folder
        if folder.exists():
            return
        log.info("Downloading LibriSpeech's %s to %s", folder.name, folder)
        unpacked = scratch / "LibriSpeech"
        shutil.rmtree(unpacked, ignore_errors=True)  # an interrupted run's; its archive is used again
        scratch.mkdir(exist_ok=True)
        try:
            LIBRISPEECH(scratch, folder.name, download=True)
        except (OSError, RuntimeError, EOFError, tarfile.TarError) as error:
            shutil.rmtree(scratch)
            raise InputError(f"{folder}: cannot download it: {error}") from error
        (unpacked / folder.name).rename(folder)
        shutil.rmtree(scratch)
