"""Reports the steps whose loss or gradient was not finite, and ends a run of them."""

import json
import logging
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from seqtrain.data.errors import InputError
from seqtrain.training.epoch_loop import EpochLoop
from seqtrain.training.task import Task

log = logging.getLogger(__name__)


class _Step(NamedTuple):
    number: int
    epoch: int
    batches: range
    failed: Tensor
    arrived: torch.cuda.Event | None


class SkippedSteps(Callback):
    """The device skips a step by itself. A GPU's verdict is read a step later, so that the GPU never runs dry."""

    def __init__(self, run_dir: Path, max_skipped_steps: int) -> None:
        if max_skipped_steps < 1:
            raise ValueError(f"it must be at least 1, not {max_skipped_steps}")
        self._file, self._limit = run_dir / "skipped_steps.jsonl", max_skipped_steps
        self._in_a_row = self._batches = 0
        self._unread: _Step | None = None

    def on_train_batch_end(self, trainer: Trainer, task: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._batches += 1
        if not EpochLoop.of(trainer).is_between_steps:
            return
        batches, self._batches = range(batch_idx + 1 - self._batches, batch_idx + 1), 0
        failed = task.step_failed.to("cpu", non_blocking=True)
        arrived = torch.cuda.current_stream().record_event() if task.on_gpu else None
        self._read(task)
        self._unread = _Step(trainer.global_step, trainer.current_epoch, batches, failed, arrived)
        if not arrived:
            self._read(task)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, Task)
        self._read(pl_module)

    def _read(self, task: Task) -> None:
        step, self._unread = self._unread, None
        if step is None:
            return
        if step.arrived:
            step.arrived.synchronize()
        self._in_a_row = self._in_a_row + 1 if step.failed else 0
        if step.failed and task.trainer.is_global_zero:
            self._report(task, step)
        if self._in_a_row >= min(self._limit, task.total_steps):
            raise InputError(
                f"the loss or the gradient was not finite in {self._in_a_row} steps in a row, up to step "
                f"{step.number}. Look at their items in {self._file}, or start afresh with a lower optim.lr"
            )

    def _report(self, task: Task, step: _Step) -> None:
        items = [name for batch in step.batches for name in task.data.item_names(step.epoch, batch)]
        with self._file.open("a", encoding="utf-8") as file:
            print(json.dumps({"step": step.number, "epoch": step.epoch, "items": items}), file=file)
        log.warning(
            f"Skipped step {step.number}, whose loss or gradient is not finite. It ends with batch {step.batches.stop} "
            f"of epoch {step.epoch}, and has {len(items)} items from {items[0]} on, listed in {self._file}"
        )
