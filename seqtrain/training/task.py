"""The training loop that every task shares."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import Precision
from lightning.pytorch.utilities import GradClipAlgorithmType
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer

from seqtrain.data.module import DataModule
from seqtrain.data.tokenizer import Tokenizer
from seqtrain.training.averaging import WeightAverage
from seqtrain.training.checkpoint import Checkpoint
from seqtrain.training.optimization import Optimization
from seqtrain.training.settings import Settings, construct


def is_logged(trainer: Trainer, step: int) -> bool:
    interval = trainer.log_every_n_steps  # type: ignore[attr-defined]  # set by a connector
    return interval > 0 and step % interval == 0


class Task(LightningModule, ABC):
    """Optimises, averages, validates and snapshots a model. A subclass says what a batch costs and how it scores."""

    data_class: ClassVar[type[DataModule]]
    monitor: ClassVar[str]
    """The validation metric that ranks checkpoints; lower is better."""

    def __init__(self, model: nn.Module, tokenizer: Tokenizer, data: DataModule, config: Settings) -> None:
        super().__init__()
        self.model, self.tokenizer, self.data, self.config = model, tokenizer, data, config
        self.optimization = construct("optim", Optimization, config["optim"])
        self._average: WeightAverage | None = None
        self._total_steps = 0

    @abstractmethod
    def initialize_from_data(self) -> None:
        """Set whatever a new model takes from its training data."""

    @abstractmethod
    def costs(self, batch: Any) -> tuple[dict[str, Tensor], Tensor]:
        """Named costs summed over the batch, of which `loss` is minimised, and the number of tokens they cover."""

    @abstractmethod
    def score(self, batch: Any, split: str) -> None:
        """Record the model's results on one held-out batch."""

    @abstractmethod
    def metrics(self, split: str) -> dict[str, float]:
        """Sum up what was recorded since `clear_results`."""

    @abstractmethod
    def clear_results(self, split: str) -> None: ...

    @abstractmethod
    def write_results(self, split: str, folder: Path) -> None:
        """Write what was recorded, item by item."""

    @abstractmethod
    def describe_results(self, split: str, run_dir: Path) -> str:
        """A few examples for the user, and the command to try next."""

    def configure_optimizers(self) -> OptimizerLRScheduler:
        self._total_steps = int(self.trainer.estimated_stepping_batches)
        # A fused step unscales float16 gradients itself, which is too late for clipping them.
        fused = getattr(self.trainer.precision_plugin, "scaler", None) is None
        optimizer = self.optimization.optimizer(self.model, fused=fused)
        schedule = self.optimization.schedule(optimizer, self._total_steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        # Lightning's mixed-precision plugin refuses to clip for a fused optimizer even when nothing is scaled.
        algorithm = GradClipAlgorithmType(gradient_clip_algorithm or "norm")
        Precision.clip_gradients(self.trainer.precision_plugin, optimizer, gradient_clip_val or 0.0, algorithm)

    def on_train_start(self) -> None:
        if self.optimization.average_decay:
            self._average = WeightAverage(self.model, self.optimization.average_decay)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        costs, tokens = self.costs(batch)
        # Logging reads values back from the device, so it happens only on the steps that are written.
        if is_logged(self.trainer, self.global_step + 1):
            self.log_dict({f"train/{name}": cost.detach() / tokens for name, cost in costs.items()}, batch_size=1)
            self.log("train/lr", self.trainer.optimizers[0].param_groups[0]["lr"], batch_size=1)
        return costs["loss"] / tokens

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        finished_steps = self.global_step + 1  # Lightning counts the step once this returns
        if self._average:
            self._average.update(finished_steps)
        if finished_steps >= self._total_steps:
            self.trainer.should_stop = True  # makes Lightning validate the final weights, whatever the interval

    def on_train_end(self) -> None:
        self._average = None

    def on_validation_epoch_start(self) -> None:
        self._swap_average()
        self.clear_results("val")

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self._score_in_float32(batch, "val")

    def on_validation_epoch_end(self) -> None:
        self._swap_average()
        self._log_metrics("val")

    def on_test_epoch_start(self) -> None:
        self.clear_results("test")

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self._score_in_float32(batch, "test")

    def on_test_epoch_end(self) -> None:
        self._log_metrics("test")

    def snapshot(self) -> Checkpoint:
        """The model as validation sees it: with the averaged weights, if there are any."""
        weights = {**self.model.state_dict(), **(self._average.weights if self._average else {})}
        return Checkpoint(self.config, self.tokenizer.state(), weights, self.global_step)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(self.snapshot().entries())

    def _swap_average(self) -> None:
        if self._average:
            self._average.swap()

    def _score_in_float32(self, batch: Any, split: str) -> None:
        """As `predict` runs, so that the scores describe what users get."""
        with torch.autocast(self.device.type, enabled=False):
            self.score(batch, split)

    def _log_metrics(self, split: str) -> None:
        self.log_dict({f"{split}/{name}": value for name, value in self.metrics(split).items()})
