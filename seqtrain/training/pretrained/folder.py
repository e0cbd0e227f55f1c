"""A checkpoint's entries as a folder: ours for any model, or Parakeet's."""

from pathlib import Path
from typing import Any

from seqtrain.data.errors import InputError
from seqtrain.training.pretrained import parakeet
from seqtrain.training.pretrained.files import (
    CONFIG,
    WEIGHTS,
    Json,
    read_file,
    read_json,
    read_weights,
    write_json,
    write_weights,
)

VERSION_KEY = "seqtrain_format"
_TOKENIZER = "tokenizer.model"
FILES = (CONFIG, WEIGHTS, _TOKENIZER, parakeet.TOKENIZER, parakeet.PROCESSOR)
"""All that is ever read."""


def read_config(folder: Path, source: str | Path) -> Json:
    """Refuses a model of any other kind."""
    config = read_json(folder / CONFIG)
    if VERSION_KEY not in config and config.get("model_type") not in parakeet.MODEL_TYPES:
        raise InputError(
            f"{source}: its model_type is {config.get('model_type')!r}, and seqtrain reads its own exports, "
            + " and ".join(parakeet.MODEL_TYPES)
        )
    return config


def read_folder(folder: Path) -> dict[str, Any]:
    config = read_config(folder, folder)
    if VERSION_KEY not in config:
        return {VERSION_KEY: 1, **parakeet.read_parakeet(folder, config)}
    tokenizer = {str(config.get("tokenizer")): read_file(folder / _TOKENIZER) or None}
    return config | {"tokenizer": tokenizer, "weights": read_weights(folder)}


def write_folder(folder: Path, entries: dict[str, Any]) -> None:
    ((tokenizer_kind, tokenizer_model),) = entries["tokenizer"].items()
    plain = {name: value for name, value in entries.items() if name != "weights"}
    write_json(folder / CONFIG, plain | {"tokenizer": tokenizer_kind})
    (folder / _TOKENIZER).write_bytes(tokenizer_model or b"")
    write_weights(folder, entries["weights"])
