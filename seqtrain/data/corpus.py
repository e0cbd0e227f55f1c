"""Chooses the reader for whatever the user names as speech data."""

from pathlib import Path

from seqtrain.data.audio import AUDIO_SUFFIXES
from seqtrain.data.errors import InputError
from seqtrain.data.librispeech import read_librispeech
from seqtrain.data.manifest import read_manifest
from seqtrain.data.sources import Sources, source_names
from seqtrain.data.utterance import Utterance

_BUNDLED = {f"demo:{split}": Path(__file__).parent / "demo" / f"{split}.jsonl" for split in ("train", "val", "test")}
_MANIFEST_SUFFIXES = (".jsonl", ".json")


def read_corpus(sources: Sources, *, need_text: bool = True) -> list[Utterance]:
    """The utterances of manifests and LibriSpeech folders; without `need_text`, of audio files and folders too."""
    utterances = []
    for source in source_names(sources):
        found = _read_source(_BUNDLED.get(source) or Path(source).expanduser(), need_text)
        if not found:
            raise InputError(f"{source}: holds no utterances")
        utterances += found
    return utterances


def _read_source(path: Path, need_text: bool) -> list[Utterance]:
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if path.is_dir():
        if need_text:
            return read_librispeech(path)
        files = sorted(file for file in path.rglob("[!.]*") if file.suffix.lower() in AUDIO_SUFFIXES)
        return [Utterance.from_file(file) for file in files]
    if path.suffix.lower() in _MANIFEST_SUFFIXES:
        return read_manifest(path, need_text=need_text)
    if need_text:
        raise InputError(f"{path}: expected a .jsonl or .json manifest, or a LibriSpeech folder")
    return [Utterance.from_file(path)]
