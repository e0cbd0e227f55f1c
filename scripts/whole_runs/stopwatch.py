"""The clock that both sides of a comparison carry."""

import json
import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer


class Stopwatch(Callback):
    """Times `steps` steps after the `first`. The warm-up is what the steps before those took beyond the same pace."""

    def __init__(self, first: int, steps: int, file: str, amount: float = 0) -> None:
        self._first, self._steps, self._file, self._amount = first, steps, Path(file), amount
        self._times: list[float] = []

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._times.append(time.perf_counter())

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if trainer.global_step in (self._first, self._first + self._steps):
            if pl_module.on_gpu:
                torch.cuda.synchronize()
            self._times.append(time.perf_counter())

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        began, start, end = self._times
        figures = {
            "seconds": end - start,
            "warm_up": start - began - (end - start) * self._first / self._steps,
            "amount": self._amount,
            "parameters": sum(parameter.numel() for parameter in pl_module.parameters()),
            "bytes": torch.cuda.max_memory_reserved(),
        }
        self._file.write_text(json.dumps(figures))
