"""The folder of a run: its settings, logs, checkpoints and results."""

import fcntl
import fnmatch
import itertools
import json
import logging
from contextlib import ExitStack
from pathlib import Path

import yaml
from omegaconf import OmegaConf

from seqtrain.data.errors import InputError
from seqtrain.training import checkpoint
from seqtrain.training.atomic import replacing
from seqtrain.training.overrides import typed_settings
from seqtrain.training.settings import Settings, leaves

log = logging.getLogger(__name__)

_CONFIG, _METRICS, _LOCK = "config.yaml", "metrics.json", ".lock"
_LIMITS = ("trainer.max_steps", "trainer.max_epochs", "trainer.max_time", "trainer.min_steps", "trainer.min_epochs")
_MAY_CHANGE = (
    *(*_LIMITS, "max_skipped_steps", "data.unreadable_share"),
    *("run_dir", "logger*", "checkpoints.every_*"),
    *("trainer.log_every_n_steps", "trainer.enable_*", "trainer.profiler*"),
    *("threads", "data.workers", "data.cache_*", "data.download"),
    *("trainer.accelerator", "trainer.devices", "trainer.num_nodes", "trainer.strategy"),
    *("distributed_backend", "cuda_graphs", "compile"),
)
_ABSENT = "not set"
_START_AFRESH = "To start afresh, choose another run_dir=, or delete this one"


class RunDirectory(ExitStack):
    """Held by one run until this is closed. A new one is created, and locked, only once the run can begin."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder, self.last = folder, folder / checkpoint.FOLDER / checkpoint.LAST
        self._earlier: Settings | None = None

    def check(self, config: Settings) -> None:
        """Refuse to go on with a run that had other settings. An attempt that saved nothing does not count."""
        if (self.folder / _CONFIG).exists():
            self._lock()
            self._earlier = self._read_config()
        if not (self.folder / _METRICS).exists() and not any(self.last.parent.glob("*.ckpt")):
            return
        if self._earlier is None:
            raise InputError(f"{self.folder} holds a run's results, but not its {_CONFIG}. {_START_AFRESH}")
        changes = [change for name, change in self._changes(config).items() if not _is_among(name, _MAY_CHANGE)]
        if changes:
            raise InputError(
                "\n  ".join([f"{self.folder} holds a run with other settings:", *changes])
                + f"\nOnly stopping limits, logging, workers and devices may change. {_START_AFRESH}"
            )
        # With the same limits, a run that was killed before its first last.ckpt merely repeats itself.
        if not self.last.exists() and self._limits_change(config):
            raise InputError(
                f"{self.last} is missing, so the run cannot go on. finetune=full checkpoint={self.folder} trains its "
                f"best weights in a new run_dir. {_START_AFRESH}"
            )

    def is_finished(self, config: Settings) -> bool:
        return (self.folder / _METRICS).exists() and not self._limits_change(config)

    def begin(self, config: Settings) -> None:
        """Record the settings, and set aside the records that they outdate."""
        if self._earlier is None:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock()
            if (self.folder / _CONFIG).exists():
                raise InputError(f"another run has just taken {self.folder}; choose another run_dir=")
        self._set_aside(_METRICS, keep=False)
        if self._earlier != config:
            self._set_aside(_CONFIG, keep=True)
            _write(self.folder / _CONFIG, OmegaConf.to_yaml(config))

    def read_metrics(self) -> dict[str, float]:
        return json.loads((self.folder / _METRICS).read_bytes())

    def write_metrics(self, metrics: dict[str, float]) -> None:
        """They mark the run as finished."""
        _write(self.folder / _METRICS, json.dumps(metrics, indent=2) + "\n")

    def _lock(self) -> None:
        # Unlike `flock`, this lock is not inherited by a loader's workers, which can outlive a killed run.
        try:
            fcntl.lockf(self.enter_context((self.folder / _LOCK).open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another run is using {self.folder}; wait for it, or choose another run_dir=") from None

    def _read_config(self) -> Settings:
        try:
            config = OmegaConf.to_container(OmegaConf.load(self.folder / _CONFIG))
        except (yaml.YAMLError, ValueError):
            config = None
        if not isinstance(config, dict) or not {"task", "run_dir"} <= config.keys():
            raise InputError(f"{self.folder / _CONFIG} is not that of a training run; choose another run_dir=")
        return {str(name): value for name, value in config.items()}

    def _changes(self, config: Settings) -> dict[str, str]:
        before, now = dict(leaves(self._earlier or {})), dict(leaves(config))
        # A setting that is new and that nobody asked for came with a later seqtrain, and its default changes nothing.
        typed = typed_settings()
        names = [*before, *(name for name in now if name in typed or name.startswith("trainer."))]
        pairs = {name: (before.get(name, _ABSENT), now.get(name, _ABSENT)) for name in names}
        return {name: f"{name} was {old}, and is {new}" for name, (old, new) in pairs.items() if old != new}

    def _limits_change(self, config: Settings) -> bool:
        return any(name in _LIMITS for name in self._changes(config))

    def _set_aside(self, name: str, keep: bool) -> None:
        """With `keep`, the file also stays until it is replaced, so that no kill finds the run without it."""
        if (path := self.folder / name).exists():
            numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(1))
            copy = next(candidate for candidate in numbered if not candidate.exists())
            _write(copy, path.read_text("utf-8")) if keep else path.rename(copy)
            log.info("Kept the earlier %s as %s", name, copy)


def first_unused(folder: Path, subfolder: str) -> Path:
    """The folder itself, or else its first free `subfolder-N`."""
    numbered = (folder / f"{subfolder}-{number}" for number in itertools.count(1))
    names = _CONFIG, _METRICS, checkpoint.FOLDER
    candidates = itertools.chain([folder], numbered)
    return next(candidate for candidate in candidates if not any((candidate / name).exists() for name in names))


def _is_among(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _write(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())
