"""Builds the task that a run's settings describe."""

from lightning.pytorch import seed_everything

from seqtrain.data.errors import InputError
from seqtrain.data.lossless_tokenizer import AnyTokenizer
from seqtrain.data.module import DataModule
from seqtrain.training.checkpoint import Checkpoint
from seqtrain.training.cluster import ranks
from seqtrain.training.finetuning.start import finetuning_task, finetuning_tokenizer
from seqtrain.training.language_task import LanguageTask
from seqtrain.training.loading import build_model, model_class_of
from seqtrain.training.settings import Settings, applying, construct, own_class
from seqtrain.training.speech_task import SpeechTask
from seqtrain.training.task import Task
from seqtrain.training.translation_task import TranslationTask

_TASKS: dict[str, type[Task]] = {"speech": SpeechTask, "translation": TranslationTask, "language": LanguageTask}


def task_class_of(config: Settings) -> type[Task]:
    if config["task"] not in _TASKS:
        raise InputError(f"task must be one of {', '.join(_TASKS)}, not {config['task']!r}")
    if config["task"] != "speech" and config.get("normalization", "none") != "none":
        raise InputError(f"normalization is for scoring speech, not {config['task']}")
    for name, other in _TASKS.items():
        if name != config["task"] and other.architecture == config["model"]["architecture"]:
            raise InputError(f"model= names a {other.architecture}, but the experiment's task is {config['task']}")
    return _TASKS[config["task"]]


def read_data(task_class: type[Task], command: Settings, settings: Settings, needed: str) -> DataModule:
    data_class = own_class(command, "data_class", task_class.data_class) or task_class.data_class
    data = ranks.once(lambda: construct("data", data_class, settings))
    if needed not in data.splits:
        raise InputError(f"data.{needed} is empty: name the data with data.{needed}=...")
    return data


def new_task(config: Settings, source: Checkpoint | None = None, tokenizer: AnyTokenizer | None = None) -> Task:
    """Read the data, and go on from `source` or else from random weights. A resumed run brings its `tokenizer`."""
    task_class, model_class = task_class_of(config), model_class_of(config)
    with applying("seed"):
        seed_everything(int(config["seed"]), verbose=False)
    data = read_data(task_class, config, config["data"], needed="train")
    if source:
        tokenizer = tokenizer or ranks.once(lambda: finetuning_tokenizer(task_class, source, data, config))
        return finetuning_task(task_class, source, tokenizer, data, config)
    tokenizer = tokenizer or ranks.once(lambda: task_class.learn_tokenizer(data, config["tokenizer"]))
    return task_class(build_model(config["model"], len(tokenizer), model_class), tokenizer, data, config)
