"""One progress bar for the whole run, on standard error."""

import math
import sys
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from seqtrain.training.learner import is_logged


class StepProgress(ProgressBar):
    """Counts optimizer steps, and leaves a line for each validation."""

    def __init__(self) -> None:
        super().__init__()
        self._bar, self._is_shown = tqdm(disable=True), True

    def disable(self) -> None:
        """Lightning calls this on all ranks but the first."""
        self._is_shown = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar = tqdm(
            disable=not self._is_shown,
            desc="training",
            unit="step",
            initial=trainer.global_step,
            total=trainer.estimated_stepping_batches,
            mininterval=0.2 if sys.stderr.isatty() else 10,  # a log file keeps every redraw
            dynamic_ncols=True,
            delay=1e-3,  # not drawn before the first step, which may announce a build
        )

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if is_logged(trainer, trainer.global_step):
            self._bar.set_postfix_str(_describe(trainer, "train/loss"), refresh=False)
        self._bar.update(trainer.global_step - self._bar.n)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_partial = trainer.sanity_checking and trainer.num_sanity_val_steps != math.inf
        if self._is_shown and trainer.state.fn == "fit" and not is_partial:
            tqdm.write(f"step {trainer.global_step}: {_describe(trainer, 'train/loss', 'val/')}", file=sys.stderr)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._bar.close()


def _describe(trainer: Trainer, *prefixes: str) -> str:
    metrics = trainer.callback_metrics
    return ", ".join(f"{name} {value.item():.4f}" for name, value in metrics.items() if name.startswith(prefixes))
