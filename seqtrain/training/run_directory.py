"""The folder of a run: its settings, logs, checkpoints and results."""

import itertools
import json
from pathlib import Path

from omegaconf import OmegaConf

from seqtrain.data.errors import InputError
from seqtrain.training import checkpoint
from seqtrain.training.settings import Settings

_CONFIG, _METRICS = "config.yaml", "metrics.json"


def check_unused(folder: Path, config: Settings) -> None:
    """Refuse to train over another run's files. An attempt that saved nothing may be repeated as it was."""
    used = _used_names(folder)
    if used and not (used == [_CONFIG] and (folder / _CONFIG).read_bytes() == _render(config)):
        raise InputError(f"{folder} already holds a run ({', '.join(used)}); choose another run_dir=, or delete it")


def first_unused(folder: Path, subfolder: str) -> Path:
    """The folder itself, or else its first free `subfolder-N`."""
    numbered = (folder / f"{subfolder}-{number}" for number in itertools.count(1))
    return next(candidate for candidate in itertools.chain([folder], numbered) if not _used_names(candidate))


def write_config(folder: Path, config: Settings) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _CONFIG).write_bytes(_render(config))


def write_metrics(folder: Path, metrics: dict[str, float]) -> None:
    (folder / _METRICS).write_text(json.dumps(metrics, indent=2) + "\n")


def _used_names(folder: Path) -> list[str]:
    return [name for name in (_CONFIG, _METRICS, checkpoint.FOLDER) if (folder / name).exists()]


def _render(config: Settings) -> bytes:
    return OmegaConf.to_yaml(config).encode()
