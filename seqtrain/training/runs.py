"""The `train` and `evaluate` commands."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from tqdm.contrib.logging import logging_redirect_tqdm

from seqtrain.data.errors import InputError
from seqtrain.data.lossless_tokenizer import AnyTokenizer
from seqtrain.training import checkpoint
from seqtrain.training.checkpoint import Checkpoint
from seqtrain.training.checkpoint_writer import BestCheckpoints, LastCheckpoint
from seqtrain.training.cluster import ranks
from seqtrain.training.cluster.launch import all_ranks
from seqtrain.training.cluster.signals import StopSignals
from seqtrain.training.finetuning.inheritance import inherit
from seqtrain.training.loading import model_class_of, restore, tokenizer_of
from seqtrain.training.run_directory import RunDirectory, first_unused
from seqtrain.training.settings import Settings, applying, construct, given
from seqtrain.training.skipped_steps import SkippedSteps
from seqtrain.training.task import Task
from seqtrain.training.tasks import new_task, read_data, task_class_of
from seqtrain.training.throughput import Throughput
from seqtrain.training.trainer import build_trainer, check_schedule, check_validation_interval

log = logging.getLogger(__name__)


def train(config: Settings) -> None:
    """Train, fine-tune or resume, then score the best checkpoint on the held-out splits."""
    _check_demo_is_whole(config["data"])
    source = _source(config)
    if source:
        config = inherit(config, source.config, task_class_of(source.config).inherited_data)
    if config["model_class"]:  # or a subclass's weights would open as the built-in model, and mean something else
        config = config | {"model": config["model"] | {"architecture": config["model_class"]}}
    run, signals = RunDirectory(Path(config["run_dir"])), StopSignals()
    callbacks = _callbacks(config, run, signals)
    trainer = build_trainer(config["trainer"], config.get("logger"), callbacks, config["distributed_backend"])
    check_schedule(trainer)

    with run, all_ranks(trainer, config["run_dir"]), signals.handled():
        ranks.once(lambda: run.check(config))
        if ranks.once(lambda: run.is_finished(config)):
            ranks.once(lambda: _report_finished(run))
            return
        if config["threads"] is not None:
            with applying("threads", RuntimeError):
                torch.set_num_threads(config["threads"])
        tokenizer = ranks.once(lambda: _tokenizer_to_resume(run, trainer))
        task = new_task(config, source, tokenizer)
        del source  # the model has its own copy of the weights
        if not tokenizer and not config.get("finetune"):
            ranks.once(task.initialize_from_data)
        _check_every_rank_has_work(task)
        check_validation_interval(trainer, len(task.data.samplers["train"]))
        ranks.once(lambda: run.begin(config))
        with _explaining_failures(task):
            _fit(task, trainer, run, resume=bool(tokenizer))
            best = Checkpoint.read(run.folder)
            task.load_snapshot(best)
            log.info("Scoring the weights of step %d", best.step)
            splits = _score(task, trainer, run)
        if splits and trainer.is_global_zero:
            print(f"\n{task.describe_results(splits[-1], run.folder)}")


def evaluate(config: Settings) -> None:
    """Score a checkpoint on `data.test`."""
    saved = Checkpoint.read(config["checkpoint"])
    settings = saved.config | given({"normalization": config["normalization"]})
    task_class = task_class_of(settings)
    trainer = build_trainer(config["trainer"], backend=config["distributed_backend"])
    with all_ranks(trainer, config["run_dir"]):
        model, tokenizer = restore(saved, model_class_of(config))
        inherited = given({name: saved.config["data"].get(name) for name in task_class.inherited_data})
        data = read_data(task_class, config, inherited | given(config["data"]), needed="test")
        decoding = saved.config.get("decoding", {}) | given(config["decoding"])
        task = task_class(model, tokenizer, data, settings | {"decoding": decoding})
        plot = None if config["plot"] is None else task.plotter("test", config["plot"])

        with RunDirectory(ranks.once(lambda: first_unused(Path(config["run_dir"]), "evaluate"))) as run:
            ranks.once(lambda: run.begin(config))
            log.info("Writing to %s", run.folder)
            with _explaining_failures(task):
                _score(task, trainer, run)
            if plot and trainer.is_global_zero:
                log.info("Drew %s", plot(run.folder))


def _callbacks(config: Settings, run: RunDirectory, signals: StopSignals) -> list[Callback]:
    folder, timing = run.folder / checkpoint.FOLDER, dict(config["checkpoints"])
    keeping = {"keep_best": timing.pop("keep_best")}
    with applying("max_skipped_steps"):
        skipped_steps = SkippedSteps(run.folder, config["max_skipped_steps"])
    return [
        skipped_steps,
        Throughput(),
        construct("checkpoints", BestCheckpoints, keeping, folder),
        construct("checkpoints", LastCheckpoint, timing, folder, signals),
    ]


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


def _report_finished(run: RunDirectory) -> None:
    log.info("The run in %s is finished. To train on, raise trainer.max_steps", run.folder)
    _print_metrics(run.read_metrics())


def _tokenizer_to_resume(run: RunDirectory, trainer: Trainer) -> AnyTokenizer | None:
    if not run.last.exists():
        return None
    last, position = Checkpoint.read(run.last), checkpoint.read_file(run.last)["training"]["position"]
    if 0 <= trainer.max_steps < last.step or 0 < (trainer.max_epochs or 0) <= position["epoch"]:
        raise InputError(f"{run.folder} is at step {last.step}, in epoch {position['epoch'] + 1}: past the new limit")
    log.info("Resuming after step %d", last.step)
    return tokenizer_of(last)


def _check_every_rank_has_work(task: Task) -> None:
    if ranks.count() > 1:
        items, setting = int(task.data.samplers["train"].batch_sizes.max()), task.data.batch_setting
        log.info("%d ranks share each batch, of up to %d items; %s is for all together", ranks.count(), items, setting)
        if items < ranks.count() and ranks.rank() == 0:
            log.warning("So %d of the ranks never have work: raise %s", ranks.count() - items, setting)


def _fit(task: Task, trainer: Trainer, run: RunDirectory, resume: bool) -> None:
    if "val" not in task.data.splits:
        trainer.limit_val_batches = 0
    parameters = sum(parameter.numel() for parameter in task.model.parameters())
    log.info(
        f"{parameters / 1e6:.1f}M parameters, {len(task.tokenizer)} pieces, on {trainer.strategy.root_device} "
        f"in {trainer.precision}; writing to {run.folder}"
    )
    with logging_redirect_tqdm([logging.getLogger("seqtrain")]):  # or a message lands on the progress bar's line
        trainer.fit(task, datamodule=task.data, ckpt_path=run.last.absolute() if resume else None, weights_only=True)


@contextmanager
def _explaining_failures(task: Task) -> Iterator[None]:
    try:
        yield
    except MisconfigurationException as error:  # some settings fit only some data
        raise InputError(f"in the trainer settings: {error}") from error
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        advice = f"out of memory: lower {task.data.batch_setting}"
        if task.trainer.state.fn == "fit":
            advice += ", and raise trainer.accumulate_grad_batches by the same factor to keep the size of a step"
            advice += ". cuda_graphs=false also saves memory" if task.config.get("cuda_graphs") else ""
        raise InputError(f"{advice}.\n({str(error).partition(' If reserved')[0]})") from error


def _score(task: Task, trainer: Trainer, run: RunDirectory) -> list[str]:
    """Write and print the metrics of the held-out splits that there are, and return their names."""
    metrics: dict[str, float] = {}
    splits = []
    for split, run_loop in (("val", trainer.validate), ("test", trainer.test)):
        if split in task.data.splits and (results := run_loop(task, datamodule=task.data, verbose=False)):
            metrics.update(results[0])
            splits.append(split)
    if trainer.is_global_zero:
        for split in splits:
            task.write_results(split, run.folder)
        run.write_metrics(metrics)
        _print_metrics(metrics)
    return splits


def _print_metrics(metrics: dict[str, float]) -> None:
    for name, value in metrics.items():
        print(f"{name} {value:.4f}")
