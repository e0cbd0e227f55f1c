"""The `train` and `evaluate` commands."""

import logging
import signal
from pathlib import Path

import torch
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.utilities.exceptions import SIGTERMException
from tqdm.contrib.logging import logging_redirect_tqdm

from seqtrain.data.errors import InputError
from seqtrain.data.module import DataModule
from seqtrain.training import checkpoint, run_directory
from seqtrain.training.checkpoint import Checkpoint
from seqtrain.training.checkpoint_writer import CheckpointWriter
from seqtrain.training.finetuning.inheritance import inherit
from seqtrain.training.finetuning.start import finetuning_task
from seqtrain.training.language_task import LanguageTask
from seqtrain.training.loading import build_model, restore
from seqtrain.training.settings import Settings, applying, construct, given
from seqtrain.training.speech_task import SpeechTask
from seqtrain.training.task import Task
from seqtrain.training.trainer import build_trainer
from seqtrain.training.translation_task import TranslationTask

log = logging.getLogger(__name__)

_TASKS: dict[str, type[Task]] = {"speech": SpeechTask, "translation": TranslationTask, "language": LanguageTask}


def train(config: Settings) -> None:
    """Train a new model or fine-tune a checkpoint, then score its best checkpoint on the held-out splits."""
    run_dir = Path(config["run_dir"])
    _check_demo_is_whole(config["data"])
    saved = _source(config)
    if saved:
        config = inherit(config, saved.config, _task_class(saved.config).inherited_data)
    run_directory.check_unused(run_dir, config)
    if config["threads"] is not None:
        with applying("threads", RuntimeError):
            torch.set_num_threads(config["threads"])
    task = new_task(config, saved)
    del saved  # the model has its own copy of the weights
    writer = construct("checkpoints", CheckpointWriter, config["checkpoints"], task, run_dir / checkpoint.FOLDER)
    trainer = build_trainer(config["trainer"], config.get("logger"), [writer])
    if trainer.max_steps < 1 and (trainer.max_epochs or 0) < 1:
        raise InputError("the schedule needs an end: set a positive trainer.max_steps or trainer.max_epochs")
    if "val" not in task.data.splits:
        trainer.limit_val_batches = 0
    if not config.get("finetune"):
        task.initialize_from_data()

    run_directory.write_config(run_dir, config)
    parameters = sum(parameter.numel() for parameter in task.model.parameters())
    log.info(
        f"{parameters / 1e6:.1f}M parameters, {len(task.tokenizer)} pieces, on {trainer.strategy.root_device} "
        f"in {trainer.precision}; writing to {run_dir}"
    )
    try:
        with logging_redirect_tqdm([logging.getLogger("seqtrain")]):  # or a message lands on the progress bar's line
            trainer.fit(task, datamodule=task.data)
    except SIGTERMException:  # which would exit with status 0
        raise SystemExit(128 + signal.SIGTERM) from None

    best = Checkpoint.read(run_dir)
    task.load_snapshot(best)
    log.info("Scoring the weights of step %d", best.step)
    splits = _score(task, trainer, run_dir)
    if splits:
        print(f"\n{task.describe_results(splits[-1], run_dir)}")


def evaluate(config: Settings) -> None:
    """Score a checkpoint on `data.test`."""
    saved = Checkpoint.read(config["checkpoint"])
    settings = saved.config | given({"normalization": config["normalization"]})
    task_class = _task_class(settings)
    model, tokenizer = restore(saved)
    inherited = given({name: saved.config["data"].get(name) for name in task_class.inherited_data})
    data = _read_data(task_class, inherited | given(config["data"]), needed="test")
    decoding = saved.config.get("decoding", {}) | given(config["decoding"])
    task = task_class(model, tokenizer, data, settings | {"decoding": decoding})
    plot = None if config["plot"] is None else task.plotter("test", config["plot"])
    trainer = build_trainer(config["trainer"])

    run_dir = run_directory.first_unused(Path(config["run_dir"]), "evaluate")
    run_directory.write_config(run_dir, config)
    log.info("Writing to %s", run_dir)
    _score(task, trainer, run_dir)
    if plot:
        log.info("Drew %s", plot(run_dir))


def _check_demo_is_whole(data: Settings) -> None:
    """The demo is the default experiment, so leaving out `experiment=` would put a user's data in its toy model."""
    left_over = any(str(data.get(split)).startswith("demo:") for split in ("val", "test"))
    if left_over and "demo:" not in str(data["train"]):
        raise InputError(
            "data.train is yours, but the other settings are the demo's: add experiment=asr, translate or lm"
        )


def _source(config: Settings) -> Checkpoint | None:
    """The checkpoint to fine-tune, if any."""
    if bool(config.get("checkpoint")) != bool(config.get("finetune")):
        raise InputError("fine-tuning needs both checkpoint=SOURCE and finetune=RECIPE, such as finetune=full")
    return Checkpoint.read(config["checkpoint"]) if config.get("checkpoint") else None


def _task_class(config: Settings) -> type[Task]:
    if config["task"] not in _TASKS:
        raise InputError(f"task must be one of {', '.join(_TASKS)}, not {config['task']!r}")
    if config["task"] != "speech" and config.get("normalization", "none") != "none":
        raise InputError(f"normalization is for scoring speech, not {config['task']}")
    for name, other in _TASKS.items():
        if name != config["task"] and other.architecture == config["model"]["architecture"]:
            raise InputError(f"model= names a {other.architecture}, but the experiment's task is {config['task']}")
    return _TASKS[config["task"]]


def _read_data(task_class: type[Task], settings: Settings, needed: str) -> DataModule:
    data = construct("data", task_class.data_class, settings)
    if needed not in data.splits:
        raise InputError(f"data.{needed} is empty: name the data with data.{needed}=...")
    return data


def new_task(config: Settings, saved: Checkpoint | None = None) -> Task:
    """Read the data, and go on from `saved`, or else learn a tokenizer and build a model with random weights."""
    task_class = _task_class(config)
    with applying("seed"):
        seed_everything(int(config["seed"]), verbose=False)
    data = _read_data(task_class, config["data"], needed="train")
    if saved:
        return finetuning_task(task_class, saved, data, config)
    tokenizer = task_class.learn_tokenizer(data, config["tokenizer"])
    return task_class(build_model(config["model"], len(tokenizer)), tokenizer, data, config)


def _score(task: Task, trainer: Trainer, run_dir: Path) -> list[str]:
    """Write and print the metrics of the held-out splits that there are, and return their names."""
    metrics: dict[str, float] = {}
    splits = []
    for split, run_loop in (("val", trainer.validate), ("test", trainer.test)):
        if split in task.data.splits and (results := run_loop(task, datamodule=task.data, verbose=False)):
            metrics.update(results[0])
            task.write_results(split, run_dir)
            splits.append(split)
    run_directory.write_metrics(run_dir, metrics)
    for name, value in metrics.items():
        print(f"{name} {value:.4f}")
    return splits
