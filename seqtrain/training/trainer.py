"""Builds Lightning's Trainer from the settings."""

import logging
import warnings
from collections.abc import Sequence

import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities import disable_possible_user_warnings
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from seqtrain.data.errors import InputError
from seqtrain.training.progress import StepProgress
from seqtrain.training.settings import Settings, applying


def build_trainer(settings: Settings, loggers: Settings | None = None, callbacks: Sequence[Callback] = ()) -> Trainer:
    """`precision: null` means bfloat16 on a GPU and float32 elsewhere. A value with a `_target_` is instantiated."""
    _silence_advice()
    with applying("logger", InstantiationException):
        logger = [instantiate(entry) for entry in (loggers or {}).values()]
    with applying("trainer", InstantiationException, MisconfigurationException):
        arguments = instantiate(settings, _convert_="all")
        if arguments.get("precision") is None:
            on_gpu = torch.cuda.is_available() and arguments.get("accelerator") != "cpu"
            arguments["precision"] = "bf16-mixed" if on_gpu else "32-true"
        if "enable_checkpointing" in arguments:
            raise InputError("a run always writes checkpoints; checkpoints.every_n_steps says how often")
        progress = [StepProgress()] if arguments.get("enable_progress_bar", True) else []
        trainer = Trainer(
            logger=logger or False,
            callbacks=[*(arguments.pop("callbacks", None) or ()), *progress, *callbacks],
            enable_checkpointing=bool(callbacks),  # or Lightning adds a writer of its own
            enable_model_summary=arguments.pop("enable_model_summary", False),
            **arguments,
        )
    if trainer.world_size > 1:
        raise InputError("a run uses one device: set trainer.devices=1 and trainer.num_nodes=1")
    if not trainer.precision.endswith(("-mixed", "32-true")):
        raise InputError(f"trainer.precision must be bf16-mixed, 16-mixed or 32-true, not {trainer.precision}")
    return trainer


def _silence_advice() -> None:
    """Lightning's tips concern choices that the recipes make on purpose."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    disable_possible_user_warnings()
    warnings.filterwarnings("ignore", message=".*LeafSpec.*is deprecated")  # Lightning's use of torch's pytrees
