"""Writes a run's last and best checkpoints."""

import logging
import math
import time
from pathlib import Path
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint as CheckpointCallback
from lightning.pytorch.plugins import TorchCheckpointIO

from seqtrain.data.errors import Stopped
from seqtrain.training.atomic import replacing
from seqtrain.training.checkpoint import BEST, LAST, read_file
from seqtrain.training.cluster import ranks
from seqtrain.training.cluster.signals import StopSignals
from seqtrain.training.epoch_loop import EpochLoop
from seqtrain.training.task import Task

log = logging.getLogger(__name__)


class CheckpointFiles(TorchCheckpointIO):
    """Lightning's own copies a file from the temporary folder, which is not atomic, and never syncs it."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with replacing(Path(path)) as file:
            torch.save(checkpoint, file)

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return read_file(Path(path), mmap=False)  # or the optimizer's state would keep the replaced file on the disk


class LastCheckpoint(CheckpointCallback):
    """Rewrites `last.ckpt` by steps, by time, at the end, and before it lets a signal stop the run."""

    def __init__(self, folder: Path, signals: StopSignals, *, every_n_steps: int, every_minutes: float) -> None:
        if every_n_steps < 1 or not every_minutes > 0:
            raise ValueError(f"every_n_steps ({every_n_steps}) and every_minutes ({every_minutes}) must be positive")
        self._path, self._signals = folder / LAST, signals
        self._every_n_steps, self._every_seconds = every_n_steps, 60 * every_minutes
        self._saved_step, self._saved_time = 0, math.inf

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._signals.are_deferred, self._saved_time = True, time.monotonic()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        is_late = time.monotonic() > self._saved_time + self._every_seconds
        self._save_if_due(trainer, is_late or trainer.global_step % self._every_n_steps == 0)

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if _validates_training(trainer):
            self._save_if_due(trainer, False)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)
        self._signals.are_deferred = False
        self._save_if_due(trainer, False)

    def _save_if_due(self, trainer: Trainer, is_due: bool) -> None:
        if not EpochLoop.of(trainer).is_between_steps:
            return
        signal, due_anywhere = ranks.highest(self._signals.received, is_due)
        if signal or due_anywhere:
            self._save(trainer)
        if signal:
            raise Stopped(signal, f" and saved step {trainer.global_step}; the same command resumes the run")

    def _save(self, trainer: Trainer) -> None:
        if trainer.global_step != self._saved_step:
            cast(Task, trainer.lightning_module).restore_live_weights()
            trainer.save_checkpoint(self._path, weights_only=False)
            self._saved_step, self._saved_time = trainer.global_step, time.monotonic()


class BestCheckpoints(CheckpointCallback):
    """Keeps the `keep_best` best validated models as `best.ckpt`, `best-2.ckpt` and so on.

    Of two equal scores the later wins: a small validation set stops telling models apart before they stop improving.
    Each file holds its score, so the ranking survives a kill at any moment.
    """

    def __init__(self, folder: Path, *, keep_best: int) -> None:
        if keep_best < 1:
            raise ValueError(f"keep_best must be at least 1, not {keep_best}")
        best = folder / BEST
        self._paths = [best, *(best.with_stem(f"{best.stem}-{rank}") for rank in range(2, keep_best + 1))]
        self._newcomer = best.with_name(".new")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, Task)
        if _validates_training(trainer) and all(adaptation.is_complete for adaptation in pl_module.adaptations):
            ranks.once(lambda: self.offer(pl_module, pl_module.rank(trainer.callback_metrics)))

    def offer(self, task: Task, score: float) -> None:
        keys = self._closed_up()
        if math.isnan(score) or any(-negative_step == task.global_step for _, negative_step in keys):
            return  # a resumed run may validate a step again
        rank = sum(key < (score, -task.global_step) for key in keys)
        if rank < len(self._paths):
            CheckpointFiles().save_checkpoint(task.snapshot().entries() | {"score": score}, self._newcomer)
            for lower in range(min(len(keys), len(self._paths) - 1), rank, -1):
                self._paths[lower - 1].replace(self._paths[lower])
            self._newcomer.replace(self._paths[rank])

    def _closed_up(self) -> list[tuple[float, int]]:
        """The files' sort keys, once the gap that a kill among the renames left is closed."""
        files = [path for path in self._paths if path.exists()]
        entries = (read_file(path.replace(place)) for path, place in zip(files, self._paths, strict=False))
        return [(entry["score"], -entry["step"]) for entry in entries]


def _validates_training(trainer: Trainer) -> bool:
    return trainer.state.fn == "fit" and not trainer.sanity_checking
