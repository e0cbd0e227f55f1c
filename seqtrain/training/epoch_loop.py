"""Lightning's loop over an epoch, able to start after any step. Only this file relies on its private counters.

Lightning's own restart drops a validation that was due, and its signal handling waits for the GPU at every step.
"""

from typing import NamedTuple

from lightning.pytorch import Trainer
from lightning.pytorch.loops import _TrainingEpochLoop
from lightning.pytorch.loops.fetchers import _DataFetcher


class Position(NamedTuple):
    """A run's state just after a batch, and before any validation that is then due."""

    step: int
    epoch: int
    batches_in_epoch: int
    batches: int


class EpochLoop(_TrainingEpochLoop):
    _epoch = 0
    _resumed: Position | None = None

    @classmethod
    def install(cls, trainer: Trainer) -> None:
        trainer.fit_loop.epoch_loop = cls(trainer, trainer.min_steps, trainer.max_steps)
        trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]

    @classmethod
    def of(cls, trainer: Trainer) -> "EpochLoop":
        loop = trainer.fit_loop.epoch_loop
        assert isinstance(loop, cls)
        return loop

    @property
    def position(self) -> Position:
        return Position(self.global_step, self._epoch, self.batch_idx + 1, self.total_batch_idx + 1)

    @property
    def is_between_steps(self) -> bool:
        """Whether no gradient is partly accumulated."""
        return not self._should_accumulate()

    def resume_after(self, position: Position) -> None:
        """The loop starts one step short of `position`, and reaches it without work in its first turn."""
        self._resumed = position
        self.trainer.fit_loop.epoch_progress.increment_by(position.epoch)
        self.automatic_optimization.optim_progress.optimizer.step.increment_by(position.step - 1)
        self._batches_that_stepped = position.step - 1

    def reset(self) -> None:
        super().reset()
        self._epoch = self.trainer.current_epoch

    def advance(self, data_fetcher: _DataFetcher) -> None:
        if (position := self._resumed) is None:
            super().advance(data_fetcher)
        else:
            self._resumed = None
            self.automatic_optimization.optim_progress.optimizer.step.increment_by(1)
            self.batch_progress.total.increment_by(position.batches)
            self.batch_progress.current.increment_by(position.batches_in_epoch)
            data_fetcher.fetched = position.batches_in_epoch
            self.batch_progress.is_last_batch = position.batches_in_epoch >= self.trainer.num_training_batches
        if self.global_step >= self.trainer.estimated_stepping_batches:
            self.trainer.should_stop = True  # makes Lightning validate the final weights, whatever the interval
            self.min_steps = self.trainer.fit_loop.min_epochs = None  # which it skips if one of these is unmet

    def _broadcast_sigterm_tensor(self) -> None:
        """`LastCheckpoint` has the ranks agree on when to stop."""
