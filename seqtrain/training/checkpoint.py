"""The one checkpoint format: plain data and tensors, so that reading a file runs none of it."""

import pickle
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from seqtrain.data.errors import InputError
from seqtrain.training.settings import Settings

FORMAT_VERSION = 1
FOLDER, BEST, LAST = "checkpoints", "best.ckpt", "last.ckpt"
_VERSION_KEY = "seqtrain_format"


@dataclass(frozen=True)
class Checkpoint:
    """All that inference needs. `last.ckpt` keeps Lightning's training state beside these entries."""

    config: Settings
    tokenizer: dict[str, Any]
    weights: dict[str, Tensor]
    step: int

    def entries(self) -> dict[str, Any]:
        return {_VERSION_KEY: FORMAT_VERSION, **vars(self)}

    @classmethod
    def read(cls, source: str | Path) -> "Checkpoint":
        """Read a checkpoint file, or a run directory's best checkpoint, or failing that its last."""
        path = _locate(Path(source).expanduser())
        try:
            entries = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except (pickle.UnpicklingError, RuntimeError) as error:
            raise InputError(f"{path}: cut short, damaged, or not a seqtrain checkpoint") from error
        if not isinstance(entries, dict) or _VERSION_KEY not in entries:
            raise InputError(f"{path}: not a seqtrain checkpoint")
        if (version := entries[_VERSION_KEY]) > FORMAT_VERSION:
            raise InputError(
                f"{path}: has format {version}, and this seqtrain reads up to {FORMAT_VERSION}; upgrade it"
            )
        return cls(**{field.name: entries[field.name] for field in fields(cls)})


def _locate(source: Path) -> Path:
    for path in (source, *(folder / name for folder in (source / FOLDER, source) for name in (BEST, LAST))):
        if path.is_file():
            return path
    problem = f"holds no {FOLDER}/{BEST} or {FOLDER}/{LAST}" if source.exists() else "no such checkpoint or run"
    raise InputError(f"{source}: {problem}")
