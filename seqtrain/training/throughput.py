"""Logs how fast a run goes, and what holds it back."""

import resource
import time
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from seqtrain.training.cluster import ranks
from seqtrain.training.epoch_loop import EpochLoop
from seqtrain.training.learner import is_logged
from seqtrain.training.task import Task


class Throughput(Callback):
    """Each figure covers all ranks, and the steps since the last logged one, without the time spent validating."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start = self._idle_since = time.perf_counter()
        self._real = self._padded = self._waited = 0.0

    def on_train_batch_start(self, trainer: Trainer, task: Any, *_: Any) -> None:
        arrival = task.data.last_arrival
        self._waited += arrival.time - self._idle_since
        self._real, self._padded = self._real + arrival.real, self._padded + arrival.padded

    def on_train_batch_end(self, trainer: Trainer, task: Any, *_: Any) -> None:
        if is_logged(trainer, trainer.global_step) and EpochLoop.of(trainer).is_between_steps:
            self._log(task)
        self._idle_since = time.perf_counter()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            now = time.perf_counter()
            self._start, self._idle_since = self._start + now - self._idle_since, now

    def _log(self, task: Task) -> None:
        seconds = time.perf_counter() - self._start  # logging the loss has just waited for the device
        own = self._real, self._padded, self._waited, _peak_bytes(task.device)
        real, padded, waited, peak = zip(*ranks.gather(own), strict=True)
        figures = {
            f"speed/{task.data.unit}_per_second": sum(real) / seconds,
            "speed/padding_share": 1 - sum(real) / sum(padded) if any(padded) else 0.0,
            "speed/data_wait_share": max(waited) / seconds,
            "speed/peak_memory_mib": max(peak) / 2**20,
        }
        task.log_dict(figures, batch_size=1)
        self.on_train_start(task.trainer, task)


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)  # a CUDA graph's memory does not count as allocated
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
