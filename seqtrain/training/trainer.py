"""Builds Lightning's Trainer from the settings."""

import logging
import warnings
from collections.abc import Sequence

import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import disable_possible_user_warnings
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from seqtrain.data.errors import InputError
from seqtrain.training.checkpoint_writer import CheckpointFiles
from seqtrain.training.cluster.launch import DataParallel
from seqtrain.training.epoch_loop import EpochLoop
from seqtrain.training.progress import StepProgress
from seqtrain.training.setting_types import check_types
from seqtrain.training.settings import Settings, applying

_NOT_SETTABLE = {
    "logger": "choose loggers with logger=",
    "enable_checkpointing": "a run always writes checkpoints; checkpoints.every_n_steps says how often",
    "use_distributed_sampler": "every batch is shared among the devices",
    "overfit_batches": "name a small set as both data.train and data.val",
    "sync_batchnorm": "a rank may have no items of a batch; model.encoder.conv_norm=layer needs no batch statistics",
}
_LEAST = {"accumulate_grad_batches": 1, "check_val_every_n_epoch": 1, "gradient_clip_val": 0}


def build_trainer(
    settings: Settings, loggers: Settings | None = None, callbacks: Sequence[Callback] = (), backend: str | None = None
) -> Trainer:
    """`precision: null` means bfloat16 on a GPU and float32 elsewhere. A value with a `_target_` is instantiated."""
    _silence_advice()
    if backend not in (None, "gloo", "nccl"):
        raise InputError(f"distributed_backend must be gloo or nccl, not {backend!r}")
    with applying("logger", InstantiationException):
        logger = [instantiate(entry) for entry in (loggers or {}).values()]
    with applying("trainer", InstantiationException, MisconfigurationException, RuntimeError):
        arguments = instantiate(settings, _convert_="all")
        _check_arguments(arguments)
        if arguments.get("precision") is None:
            on_gpu = torch.cuda.is_available() and arguments.get("accelerator") != "cpu"
            arguments["precision"] = "bf16-mixed" if on_gpu else "32-true"
        progress = [StepProgress()] if arguments.get("enable_progress_bar", True) else []
        plugins = arguments.get("plugins") or []
        arguments = {"enable_model_summary": False, **arguments} | {
            "logger": logger or False,
            "callbacks": [*(arguments.get("callbacks") or ()), *progress, *callbacks],
            "enable_checkpointing": bool(callbacks),  # or Lightning adds a writer of its own
            "plugins": [*(plugins if isinstance(plugins, list) else [plugins]), CheckpointFiles()],
            "use_distributed_sampler": False,
        }
        trainer = Trainer(**arguments)
        if isinstance(trainer.strategy, DDPStrategy):  # only Lightning knows what `devices: auto` comes to
            arguments["strategy"] = DataParallel(process_group_backend=backend)
            trainer = Trainer(**arguments)
    if not trainer.precision.endswith(("-mixed", "32-true")):
        raise InputError(f"trainer.precision must be bf16-mixed, 16-mixed or 32-true, not {trainer.precision}")
    EpochLoop.install(trainer)
    return trainer


def check_schedule(trainer: Trainer) -> None:
    if trainer.max_steps < 1 and (trainer.max_epochs or 0) < 1:
        raise InputError("the schedule needs an end: set a positive trainer.max_steps or trainer.max_epochs")
    for name in ("max_steps", "max_epochs", "limit_train_batches"):
        if getattr(trainer, name) == 0:
            raise InputError(f"trainer.{name}=0 leaves nothing to train")


def check_validation_interval(trainer: Trainer, epoch_batches: int) -> None:
    """With `check_val_every_n_epoch`, Lightning counts the interval within an epoch."""
    limit, interval = trainer.limit_train_batches, getattr(trainer, "val_check_interval", None)  # unset for a duration
    batches = min(epoch_batches, limit) if isinstance(limit, int) else int(epoch_batches * limit)
    if trainer.check_val_every_n_epoch and isinstance(interval, int) and interval > batches:
        raise InputError(
            f"trainer.val_check_interval ({interval}) exceeds an epoch's {batches} batches: "
            "to validate at the ends of epochs, add trainer.val_check_interval=null"
        )


def _check_arguments(arguments: Settings) -> None:
    check_types("trainer", Trainer, arguments)
    for name, least in _LEAST.items():
        if arguments.get(name) is not None and arguments[name] < least:
            raise InputError(f"trainer.{name} must be at least {least}, not {arguments[name]}")
    if isinstance(arguments.get("max_time"), int | float):
        raise InputError("trainer.max_time must be written as DD:HH:MM:SS, such as 00:12:00:00 for 12 hours")
    if arguments.get("strategy", "auto") not in ("auto", "ddp"):
        raise InputError(f"trainer.strategy must be auto or ddp, not {arguments['strategy']}")
    for name, reason in _NOT_SETTABLE.items():
        if name in arguments:
            raise InputError(f"trainer.{name} cannot be set: {reason}")


def _silence_advice() -> None:
    """Lightning's tips concern choices that the recipes make on purpose."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    disable_possible_user_warnings()
    warnings.filterwarnings("ignore", message=".*LeafSpec.*is deprecated")  # Lightning's use of torch's pytrees
