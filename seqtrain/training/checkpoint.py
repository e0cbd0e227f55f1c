"""The one checkpoint format: plain data and tensors, so that reading a file runs none of it."""

import os
import pickle
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from seqtrain.data.errors import InputError
from seqtrain.training.pretrained import hub
from seqtrain.training.pretrained.files import CONFIG
from seqtrain.training.pretrained.folder import VERSION_KEY, read_folder
from seqtrain.training.settings import Settings

FORMAT_VERSION = 1
FOLDER, BEST, LAST = "checkpoints", "best.ckpt", "last.ckpt"


@dataclass(frozen=True)
class Checkpoint:
    """All that inference needs. `last.ckpt` keeps Lightning's training state beside these entries."""

    config: Settings
    tokenizer: dict[str, Any]
    weights: dict[str, Tensor]
    step: int

    def entries(self) -> dict[str, Any]:
        return {VERSION_KEY: FORMAT_VERSION, **vars(self)}

    @classmethod
    def read(cls, source: str | Path) -> "Checkpoint":
        """Read a checkpoint file, a run's best checkpoint or else its last, or a model's folder, here or on the hub."""
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"checkpoint must name a run directory, a file, a folder or a hub model, not {source!r}")
        is_remote = isinstance(source, str) and hub.is_hub_name(source)
        path = hub.download(str(source)) if is_remote else _locate(Path(source).expanduser())
        entries = read_folder(path) if path.is_dir() else read_file(path)
        if not isinstance(entries, dict) or not isinstance(entries.get(VERSION_KEY), int):
            raise InputError(f"{path}: not a seqtrain checkpoint")
        if (version := entries[VERSION_KEY]) > FORMAT_VERSION:
            raise InputError(
                f"{path}: has format {version}, and this seqtrain reads up to {FORMAT_VERSION}; upgrade it"
            )
        if missing := [field.name for field in fields(cls) if field.name not in entries]:
            raise InputError(f"{path}: lacks the entry {missing[0]!r}")
        return cls(**{field.name: entries[field.name] for field in fields(cls)})


def read_file(path: Path, mmap: bool = True) -> Any:
    path.open("rb").close()  # any OSError after this one is a seek that the file's contents have misled
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise InputError(f"{path}: cut short, damaged, or not a seqtrain checkpoint") from error


def _locate(source: Path) -> Path:
    for path in (source, *(folder / name for folder in (source / FOLDER, source) for name in (BEST, LAST))):
        if path.is_file():
            return path
    if (source / CONFIG).is_file():
        return source
    if source.exists():
        raise InputError(f"{source}: holds no {FOLDER}/{BEST} or {FOLDER}/{LAST}, and no model's {CONFIG}")
    raise InputError(f"{source}: no such checkpoint or run")
