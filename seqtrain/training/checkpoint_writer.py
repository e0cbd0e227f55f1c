"""Writes a run's last and best checkpoints."""

import bisect
import math
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint as CheckpointCallback

from seqtrain.training.checkpoint import BEST, LAST
from seqtrain.training.task import Task


class CheckpointWriter(CheckpointCallback):
    """Keeps `last.ckpt`, and the `keep_best` best validated models as `best.ckpt`, `best-2.ckpt` and so on.

    Of two equal scores the later wins: a small validation set stops telling models apart before they stop improving.
    """

    def __init__(self, task: Task, folder: Path, *, every_n_steps: int, keep_best: int) -> None:
        if every_n_steps < 1 or keep_best < 1:
            raise ValueError(f"every_n_steps ({every_n_steps}) and keep_best ({keep_best}) must be at least 1")
        self.task, self.folder, self.every_n_steps = task, folder, every_n_steps
        best = folder / BEST
        self._ranked_paths = [best, *(best.with_stem(f"{best.stem}-{rank}") for rank in range(2, keep_best + 1))]
        self._scores: list[float] = []
        self._saved_step = 0

    def state_dict(self) -> dict[str, Any]:
        return {"scores": self._scores}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._scores = state_dict["scores"]

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step >= self._saved_step + self.every_n_steps:
            self._save_last(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_last(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        if not all(adaptation.is_complete for adaptation in self.task.adaptations):
            return
        score = self.task.rank(trainer.callback_metrics)
        rank = bisect.bisect_left(self._scores, score)
        if math.isnan(score) or rank == len(self._ranked_paths):
            return
        self._scores = sorted([*self._scores, score])[: len(self._ranked_paths)]
        for lower in range(len(self._scores) - 1, rank, -1):
            self._ranked_paths[lower - 1].replace(self._ranked_paths[lower])
        trainer.strategy.save_checkpoint(self.task.snapshot().entries(), self._ranked_paths[rank])

    def _save_last(self, trainer: Trainer) -> None:
        self._saved_step = trainer.global_step
        trainer.save_checkpoint(self.folder / LAST, weights_only=False)
