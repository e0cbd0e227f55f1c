"""The scoring side of the training loop that every task shares."""

import shlex
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from seqtrain.data.errors import InputError
from seqtrain.data.lossless_tokenizer import AnyTokenizer
from seqtrain.data.module import DataModule
from seqtrain.data.sets import UNNAMED
from seqtrain.data.tokenizer import Tokenizer
from seqtrain.training.checkpoint import Checkpoint
from seqtrain.training.cluster import ranks
from seqtrain.training.learner import Learner
from seqtrain.training.settings import Settings, construct

T = TypeVar("T")


def spread_examples(results: Sequence[T], count: int = 4) -> Sequence[T]:
    return results[:: max(1, len(results) // count)][:count]


class Task(Learner):
    """Trains, validates and snapshots a model. A subclass says what a batch costs and how it scores."""

    data_class: ClassVar[type[DataModule]]
    architecture: ClassVar[str]
    """The built-in model for this task."""
    marks_word_ends: ClassVar[bool] = False
    """Passed to `Tokenizer.train`."""
    inherited_data: ClassVar[tuple[str, ...]] = ()
    """The `data` settings that `evaluate` takes from the checkpoint unless it is given others."""

    def __init__(self, model: nn.Module, tokenizer: AnyTokenizer, data: DataModule, config: Settings) -> None:
        super().__init__(model, data, config)
        self.tokenizer = tokenizer
        self.results: dict[str, dict[int, Any]] = {}  # of `infer`, by split and by position in the corpus

    @classmethod
    def learn_tokenizer(cls, data: DataModule, settings: Settings) -> AnyTokenizer:
        settings = settings | {"mark_word_ends": cls.marks_word_ends}
        return construct("tokenizer", Tokenizer.train, settings, data.training_texts())

    @abstractmethod
    def initialize_from_data(self) -> None:
        """Set whatever a new model takes from its training data."""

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

    def predict_command(self, run_dir: Path, *settings: str) -> str:
        own = [f"model_class={self.config['model_class']}"] if self.config["model_class"] else []
        return shlex.join(["seqtrain", "predict", f"checkpoint={run_dir}", *own, *settings])

    def plotter(self, split: str, number: int) -> Callable[[Path], Path]:
        """A function that, once the split is scored, draws one item's result in a folder and returns the file."""
        raise InputError(f"a {self.config['task']} model has nothing to plot")

    def on_validation_epoch_start(self) -> None:
        if self.average:
            self.average.swap()
        self.results["val"] = {}

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self._score_in_float32(batch, "val")

    def on_validation_epoch_end(self) -> None:
        self.restore_live_weights()
        self._log_metrics("val")

    def on_test_epoch_start(self) -> None:
        self.results["test"] = {}

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self._score_in_float32(batch, "test")

    def on_test_epoch_end(self) -> None:
        self._log_metrics("test")

    def restore_live_weights(self) -> None:
        """Undo what validation does to the model."""
        if self.average and self.average.is_swapped:
            self.average.swap()

    def snapshot(self) -> Checkpoint:
        """The model as validation sees it: with the averaged weights, if there are any."""
        weights = {**self.model.state_dict(), **(self.average.weights if self.average else {})}
        for adaptation in self.adaptations:
            weights = adaptation.ordinary_weights(weights)
        return Checkpoint(self.config, self.tokenizer.state(), weights, self.global_step)

    def load_snapshot(self, snapshot: Checkpoint) -> None:
        """Once training is over, become the model that a checkpoint of it opens as."""
        while self.adaptations:
            self.adaptations.pop().remove()
        self.model.load_state_dict(snapshot.weights)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint.update(self.snapshot().entries())

    def _score_in_float32(self, batch: Any, split: str) -> None:
        """As `predict` runs, so that the scores describe what users get."""
        if batch:
            with torch.autocast(self.device.type, enabled=False):
                self.results[split].update(zip(batch.indices.tolist(), self.infer(batch), strict=True))

    def _log_metrics(self, split: str) -> None:
        """Of the whole split, and of each named set in it. Every rank gets every result."""
        parts = ranks.gather((self.results[split], set(self.data.skipped(split))))
        results = self.results[split] = {index: result for own, _ in parts for index, result in own.items()}
        scores = {f"{split}/{name}": value for name, value in self.metrics(split).items()}
        for part, items in self.data.sets[split].items():
            if part != UNNAMED and (own := {index: results[index] for index in items if index in results}):
                self.results[split] = own
                scores |= {f"{split}/{part}/{name}": value for name, value in self.metrics(split).items()}
        self.results[split] = results
        if skipped := set().union(*(unreadable for _, unreadable in parts)):
            scores[f"{split}/skipped"] = float(len(skipped))
        self.log_dict(scores)
