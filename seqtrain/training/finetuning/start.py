"""Sets a task up to go on from a checkpoint, as the `finetune` settings say. See `conf/finetune/full.yaml`."""

import logging
from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from seqtrain.data.errors import InputError
from seqtrain.data.lossless_tokenizer import AnyTokenizer
from seqtrain.data.module import DataModule
from seqtrain.data.vocabulary_extension import extended
from seqtrain.training.checkpoint import Checkpoint
from seqtrain.training.finetuning.adaptation import Adaptation
from seqtrain.training.finetuning.causal_kernels import causal_kernels
from seqtrain.training.finetuning.encoder_cache import cache_encoder
from seqtrain.training.finetuning.freezing import Freezing
from seqtrain.training.finetuning.lora import Lora
from seqtrain.training.finetuning.patterns import outline, select
from seqtrain.training.finetuning.pruning import Pruning
from seqtrain.training.finetuning.transfer import load_weights
from seqtrain.training.finetuning.vocabulary import carry_rows, check_spelling
from seqtrain.training.loading import build_model, is_built_in, model_class_of, restore, tokenizer_of
from seqtrain.training.settings import Settings, construct, given
from seqtrain.training.task import Task

log = logging.getLogger(__name__)


def finetuning_task(
    task_class: type[Task], saved: Checkpoint, tokenizer: AnyTokenizer, data: DataModule, config: Settings
) -> Task:
    """`config` has been through `inherit`, and `tokenizer` is from `finetuning_tokenizer`."""
    recipe, model_class = config["finetune"], model_class_of(config)
    source, old_tokenizer = restore(saved, None if is_built_in(saved.config["model"]) else model_class)
    model = source
    is_kept = recipe["vocabulary"] == "keep"
    if not is_kept or config["model"] != saved.config["model"] or recipe["replace"]:
        model = build_model(config["model"], len(tokenizer), model_class)
    weights = source.state_dict() | causal_kernels(source, model)
    resized = {} if is_kept else carry_rows(weights, model.state_dict(), old_tokenizer, tokenizer)
    new, left_out = load_weights(model.train(), weights | resized, recipe["replace"])
    parameters = dict(model.named_parameters())
    _report(f"Loaded from {config['checkpoint']}", (name for name in parameters if name not in new), parameters)
    _report("Left out", left_out, weights)
    _report("Given the new vocabulary", resized, parameters)

    adaptations: list[Adaptation] = []
    if recipe.get("prune"):
        pruning = {"block_size": config["model"].get("feed_forward", {}).get("block_size", 0)} | given(recipe["prune"])
        adaptations.append(construct("finetune.prune", Pruning, pruning, model))
        sizes = {name: pruning[name] for name in ("density", "block_size")}
        config = config | {"model": config["model"] | {"feed_forward": config["model"]["feed_forward"] | sizes}}
    adaptations += _restrict(model, recipe, new, list(resized))
    if recipe.get("cache_dir"):
        cache_encoder(model, config)

    task = task_class(model, tokenizer, data, config)
    task.adaptations, task.learning_rates = adaptations, _learning_rates(model, recipe["learning_rates"])
    return task


def finetuning_tokenizer(task_class: type[Task], saved: Checkpoint, data: DataModule, config: Settings) -> AnyTokenizer:
    old, choice = tokenizer_of(saved), config["finetune"]["vocabulary"]
    if choice not in ("keep", "extend", "new"):
        raise InputError(f"finetune.vocabulary must be keep, extend or new, not {choice!r}")
    if choice == "keep":
        check_spelling(old, data)
        return old
    learned = task_class.learn_tokenizer(data, config["tokenizer"])
    return learned if choice == "new" else extended(old, learned)


def _restrict(model: nn.Module, recipe: Settings, new: list[str], resized: list[str]) -> list[Adaptation]:
    """Freeze, and add adapters. What is new, or has new rows, always trains."""
    steps = recipe["unfreeze_after"]
    if steps is not None and (type(steps) is not int or steps < 1 or not recipe["freeze"]):
        raise InputError(
            f"finetune.unfreeze_after ({steps}) must be a positive number of steps, beside finetune.freeze"
        )
    before = _trainable(model)
    untrained = {before[name] for name in (*new, *resized) if name in before}
    frozen = {before[name] for name in select("freeze", recipe["freeze"], before)} - untrained
    adaptations: list[Adaptation] = []
    if recipe["lora"] and recipe["lora"]["layers"]:
        adaptations.append(construct("finetune.lora", Lora, recipe["lora"], model))
    if frozen:
        adaptations.append(Freezing(model, frozen, steps))
    for parameter in untrained:
        parameter.requires_grad_(True)

    after, known = _trainable(model), set(before.values())
    if not after:
        raise InputError("finetune.freeze leaves nothing to train")
    _report("New", new, before)
    _report("New adapters", (name for name in after if after[name] not in known), dict(model.named_parameters()))
    _report(
        "Frozen" if steps is None else f"Frozen at first, with finetune.freeze ending after step {steps}",
        (name for name in before if not before[name].requires_grad),
        before,
    )
    return adaptations


def _trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def _learning_rates(model: nn.Module, rates: Mapping[str, float] | None) -> dict[nn.Parameter, float]:
    """Of the patterns that cover a parameter, the last decides."""
    rates = rates or {}
    if not isinstance(rates, Mapping) or not all(type(lr) in (int, float) and 0 <= lr <= 1 for lr in rates.values()):
        raise InputError(f"finetune.learning_rates must map patterns to rates, as in {{encoder:1e-5}}, not {rates}")
    parameters = {name.replace(".base.", "."): parameter for name, parameter in model.named_parameters()}  # of LoRA
    return {parameters[name]: lr for key, lr in rates.items() for name in select("learning_rates", key, parameters)}


def _report(heading: str, names: Iterable[str], among: Mapping[str, Tensor]) -> None:
    if names := [name for name in names if name in among]:
        log.info(f"{heading}: {sum(among[name].numel() for name in names):,} parameters in {outline(names, among)}")
