"""The settings of a run that starts from a checkpoint."""

import copy
import logging
from typing import Any

from seqtrain.data.errors import InputError
from seqtrain.training.overrides import typed_settings
from seqtrain.training.settings import Settings, leaves

log = logging.getLogger(__name__)

_EXPERIMENTS = {"speech": "asr", "translation": "translate", "language": "lm"}
# With other values the checkpoint's tensors would still fit, and mean something else.
_UNSEEN_IN_SHAPES = (
    "architecture",
    "features",
    "encoder.scale_input",
    "joint.activation",
    "joint.durations",
    "heads",
    "query_key_norm",
    "ngrams.orders",
    "feed_forward.density",
    "feed_forward.block_size",
)


def inherit(config: Settings, saved: Settings, inherited_data: tuple[str, ...]) -> Settings:
    """`config` with the checkpoint's model, changed by `finetune.model` and then by the command line's `model.*`."""
    if saved["task"] != config["task"]:
        experiment = _EXPERIMENTS[saved["task"]]
        raise InputError(f"{config['checkpoint']} is a {saved['task']} model: use experiment={experiment} or its like")
    typed, recipe = typed_settings(), config["finetune"]  # the experiment's own `model.*` do not apply
    _check_recipe(recipe, config["task"], typed)
    if "model" in typed:
        raise InputError("the architecture comes from the checkpoint: leave out model=")
    changes = dict(leaves(recipe.get("model") or {}))
    resolved = dict(leaves(config["model"], "model."))
    for name in (name for name in typed if name.startswith("model.")):
        if name not in resolved:
            raise InputError(f"{name} cannot be changed in that way when fine-tuning: give a setting its whole value")
        changes[name.removeprefix("model.")] = resolved[name]
    config = config | {
        "model": _changed(saved["model"], changes),
        "normalization": (config if "normalization" in typed else config | saved).get("normalization", "none"),
        "decoding": saved.get("decoding", {}) | config.get("decoding", {}),
        "data": config["data"] | {name: saved["data"][name] for name in inherited_data if config["data"][name] is None},
    }
    if recipe["vocabulary"] != "keep":
        return config
    if any(name.startswith("tokenizer.") for name in typed):
        raise InputError("the tokenizer comes from the checkpoint, unless you add finetune.vocabulary=new or extend")
    return config | {"tokenizer": saved.get("tokenizer")}


def _check_recipe(recipe: Any, task: str, typed: list[str]) -> None:
    if not isinstance(recipe, dict) or "vocabulary" not in recipe:
        raise InputError("finetune.* settings change a recipe: name one too, such as finetune=full")
    if recipe.get("task") not in (None, task):
        raise InputError(f"this recipe is for a {recipe['task']} model, and the checkpoint is a {task} model")
    for section in ("model", "lora", "prune", "mwer"):
        if not isinstance(value := recipe.get(section), dict | None):
            raise InputError(f"finetune.{section} holds settings, as in finetune.{section}.NAME=VALUE, not {value!r}")
    if {"finetune.lora.rank", "finetune.lora.alpha"}.intersection(typed) and not recipe["lora"]["layers"]:
        raise InputError("LoRA needs its layers named, as in 'finetune.lora.layers=[*.attention]'")


def _changed(model: Settings, changes: Settings) -> Settings:
    model = copy.deepcopy(model)
    for path, value in changes.items():
        *parents, name = path.split(".")
        section = model
        for parent in parents:
            section[parent] = section.get(parent) or {}
            section = section[parent]
        if (before := section.get(name)) != value:
            if any(f"{path}.".startswith(f"{fixed}.") for fixed in _UNSEEN_IN_SHAPES):
                raise InputError(f"model.{path} is part of the checkpoint's architecture, where it is {before}")
            log.info("Changed model.%s from %s to %s", path, before, value)
        section[name] = value
    return model
