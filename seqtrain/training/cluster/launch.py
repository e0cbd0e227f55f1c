"""Starts the other ranks before anything is read or built, so that the first can do that for all."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from lightning.pytorch import Trainer
from lightning.pytorch.overrides.distributed import _sync_module_states
from lightning.pytorch.strategies import DDPStrategy
from torch import distributed

from seqtrain.data.errors import InputError
from seqtrain.training.cluster import ranks
from seqtrain.training.cluster.lifeline import Lifeline
from seqtrain.training.overrides import sweep_job_command
from seqtrain.training.settings import applying


class DataParallel(DDPStrategy):
    """Leaves the model unwrapped, since `StepGradient` sums the ranks' gradients.

    `DistributedDataParallel` would miss what a CUDA graph computes and what is unfrozen later, and wait for a rank that
    has no items.
    """

    def configure_ddp(self) -> None:
        assert self.model is not None
        _sync_module_states(self.model)


@contextmanager
def all_ranks(trainer: Trainer, run_dir: str) -> Iterator[None]:
    strategy = trainer.strategy
    if not isinstance(strategy, DataParallel):
        if distributed.is_torchelastic_launched() and int(os.environ["WORLD_SIZE"]) > 1:
            raise InputError("torchrun started several processes, but the run is set to one device: add trainer=ddp")
        yield
        return
    if command := sweep_job_command(run_dir):  # Lightning starts a rank by repeating the whole command line
        raise InputError(f"--multirun uses one device. On several, give each job its own command, like:\n{command}")
    assert strategy.launcher is not None
    with applying("trainer"):
        strategy.launcher.launch(strategy.setup_environment)
    if not trainer.is_global_zero:
        logging.getLogger("seqtrain").setLevel(logging.WARNING)
    with ranks.connected(), Lifeline(trainer.local_rank) if trainer.world_size > 1 else nullcontext():
        yield
    distributed.destroy_process_group()
