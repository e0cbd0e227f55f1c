"""The training loop that every task shares."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import Precision
from lightning.pytorch.utilities import GradClipAlgorithmType
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer

from seqtrain.data.errors import InputError
from seqtrain.data.lossless_tokenizer import AnyTokenizer
from seqtrain.data.module import DataModule
from seqtrain.data.sets import UNNAMED
from seqtrain.data.tokenizer import Tokenizer
from seqtrain.ops import clip_grad_norm_, clip_grad_value_, sparse_tables
from seqtrain.training.averaging import WeightAverage
from seqtrain.training.captured_steps import CapturedSteps, Costs
from seqtrain.training.checkpoint import Checkpoint
from seqtrain.training.finetuning.adaptation import Adaptation
from seqtrain.training.optimization import Optimization
from seqtrain.training.settings import Settings, construct

T = TypeVar("T")


def spread_examples(results: Sequence[T], count: int = 4) -> Sequence[T]:
    return results[:: max(1, len(results) // count)][:count]


def is_logged(trainer: Trainer, step: int) -> bool:
    interval = trainer.log_every_n_steps  # type: ignore[attr-defined]  # set by a connector
    return interval > 0 and step % interval == 0


class Task(LightningModule, ABC):
    """Optimises, averages, validates and snapshots a model. A subclass says what a batch costs and how it scores."""

    data_class: ClassVar[type[DataModule]]
    architecture: ClassVar[str]
    """The built-in model for this task."""
    marks_word_ends: ClassVar[bool] = False
    """Passed to `Tokenizer.train`."""
    can_capture = False
    """Whether `forward` never waits for the device, so that CUDA graphs can replay it."""
    inherited_data: ClassVar[tuple[str, ...]] = ()
    """The `data` settings that `evaluate` takes from the checkpoint unless it is given others."""

    def __init__(self, model: nn.Module, tokenizer: AnyTokenizer, data: DataModule, config: Settings) -> None:
        super().__init__()
        self.model, self.tokenizer, self.data, self.config = model, tokenizer, data, config
        self.optimization = construct("optim", Optimization, config["optim"])
        self.results: dict[str, dict[int, Any]] = {}  # of `infer`, by split and by position in the corpus
        self.adaptations: list[Adaptation] = []
        self.learning_rates: dict[nn.Parameter, float] = {}  # the peaks that are not `optim.lr`
        self._average: WeightAverage | None = None
        self._captured: CapturedSteps | None = None
        self._total_steps = 0
        self._has_sparse_table = False

    @classmethod
    def learn_tokenizer(cls, data: DataModule, settings: Settings) -> AnyTokenizer:
        settings = settings | {"mark_word_ends": cls.marks_word_ends}
        return construct("tokenizer", Tokenizer.train, settings, data.training_texts())

    @abstractmethod
    def initialize_from_data(self) -> None:
        """Set whatever a new model takes from its training data."""

    @abstractmethod
    def forward(self, batch: Any) -> Costs:
        """Named costs summed over the batch, of which `loss` is minimised, and the number of tokens they cover."""

    @abstractmethod
    def infer(self, batch: Any) -> Sequence[Any]:
        """The model's result for each of a held-out batch's `indices`."""

    @abstractmethod
    def metrics(self, split: str) -> dict[str, float]:
        """Sum up a split's `results`."""

    @abstractmethod
    def rank(self, metrics: Mapping[str, Tensor]) -> float:
        """Of a checkpoint with these `val/` metrics; lower is better."""

    @abstractmethod
    def write_results(self, split: str, folder: Path) -> None:
        """Write a split's `results`, item by item."""

    @abstractmethod
    def describe_results(self, split: str, run_dir: Path) -> str:
        """A few examples for the user, and the command to try next."""

    def plotter(self, split: str, number: int) -> Callable[[Path], Path]:
        """A function that, once the split is scored, draws one item's result in a folder and returns the file."""
        raise InputError(f"a {self.config['task']} model has nothing to plot")

    def configure_optimizers(self) -> OptimizerLRScheduler:
        self._total_steps = int(self.trainer.estimated_stepping_batches)
        self._has_sparse_table = bool(sparse_tables(self.model))
        # A fused step unscales float16 gradients itself, which is too late for clipping them.
        optimizer = self.optimization.optimizer(self.model, self.learning_rates, fused=not self._scales_loss)
        schedule = self.optimization.schedule(optimizer, self._total_steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        algorithm, limit = GradClipAlgorithmType(gradient_clip_algorithm or "norm"), gradient_clip_val or 0.0
        if not self._has_sparse_table:
            # Lightning's mixed-precision plugin refuses to clip for a fused optimizer even when nothing is scaled.
            Precision.clip_gradients(self.trainer.precision_plugin, optimizer, limit, algorithm)
        elif limit > 0:
            clip = clip_grad_norm_ if algorithm == GradClipAlgorithmType.NORM else clip_grad_value_
            clip(self.model.parameters(), limit)

    def on_train_start(self) -> None:
        if self.optimization.average_decay:
            self._average = WeightAverage(self.model, self.optimization.average_decay)
        self._capture_steps()

    def _capture_steps(self) -> None:
        # A graph computes the gradient before the scale that keeps float16 from underflowing is known,
        # and cannot hold a sparse one, whose size depends on the batch.
        capturable = self.can_capture and not self._scales_loss and not self._has_sparse_table
        if capturable and self.config["cuda_graphs"] and self.on_gpu:
            self._captured = CapturedSteps(self)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        costs, tokens = (self._captured or self)(batch)
        # Logging reads values back from the device, so it happens only on the steps that are written.
        if is_logged(self.trainer, self.global_step + 1):
            self.log_dict({f"train/{name}": cost.detach() / tokens for name, cost in costs.items()}, batch_size=1)
            self.log("train/lr", self.trainer.optimizers[0].param_groups[0]["lr"], batch_size=1)
        return costs["loss"] / tokens

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        if self._average:
            self._average.before_step()

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        finished_steps = self.global_step + 1  # Lightning counts the step once this returns
        if self._average:
            self._average.update(finished_steps)
        if self.adaptations:
            self._adapt(finished_steps)
        if finished_steps >= self._total_steps:
            self.trainer.should_stop = True  # makes Lightning validate the final weights, whatever the interval

    def on_train_end(self) -> None:
        self._average = self._captured = None

    def on_validation_epoch_start(self) -> None:
        self._swap_average()
        self.results["val"] = {}

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self._score_in_float32(batch, "val")

    def on_validation_epoch_end(self) -> None:
        self._swap_average()
        self._log_metrics("val")

    def on_test_epoch_start(self) -> None:
        self.results["test"] = {}

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self._score_in_float32(batch, "test")

    def on_test_epoch_end(self) -> None:
        self._log_metrics("test")

    def snapshot(self) -> Checkpoint:
        """The model as validation sees it: with the averaged weights, if there are any."""
        weights = {**self.model.state_dict(), **(self._average.weights if self._average else {})}
        for adaptation in self.adaptations:
            weights = adaptation.ordinary_weights(weights)
        return Checkpoint(self.config, self.tokenizer.state(), weights, self.global_step)

    def load_snapshot(self, snapshot: Checkpoint) -> None:
        """Once training is over, become the model that a checkpoint of it opens as."""
        while self.adaptations:
            self.adaptations.pop().remove()
        self.model.load_state_dict(snapshot.weights)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(self.snapshot().entries())

    @property
    def training_progress(self) -> float:
        """The share of the run's steps that has been taken."""
        return self.global_step / self._total_steps

    @property
    def _scales_loss(self) -> bool:
        return getattr(self.trainer.precision_plugin, "scaler", None) is not None

    def _adapt(self, step: int) -> None:
        thawed = [adaptation.after_step(step, self._total_steps) for adaptation in self.adaptations]
        if any(thawed):
            if self._average:
                self._average.cover(self.model)
            self._capture_steps()  # a graph holds the gradients of what trained when it was captured

    def _swap_average(self) -> None:
        if self._average:
            self._average.swap()

    def _score_in_float32(self, batch: Any, split: str) -> None:
        """As `predict` runs, so that the scores describe what users get."""
        with torch.autocast(self.device.type, enabled=False):
            self.results[split].update(zip(batch.indices.tolist(), self.infer(batch), strict=True))

    def _log_metrics(self, split: str) -> None:
        """Of the whole split, and of each named set in it."""
        results = self.results[split]
        scores = {f"{split}/{name}": value for name, value in self.metrics(split).items()}
        for part, items in self.data.sets[split].items():
            if part != UNNAMED and (own := {index: results[index] for index in items if index in results}):
                self.results[split] = own
                scores |= {f"{split}/{part}/{name}": value for name, value in self.metrics(split).items()}
        self.results[split] = results
        self.log_dict(scores)
