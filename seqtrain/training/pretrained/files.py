"""The two kinds of file in a model's folder. Neither can hold code."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from seqtrain.data.errors import InputError

Json = dict[str, Any]

CONFIG, WEIGHTS = "config.json", "model.safetensors"


def read_file(path: Path) -> bytes:
    return _existing(path).read_bytes()


def read_json(path: Path) -> Json:
    content = read_file(path)
    try:
        value = json.loads(content)
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise InputError(f"{path}: holds no JSON object")
    return value


def write_json(path: Path, value: Json) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def read_weights(folder: Path) -> dict[str, Tensor]:
    try:
        return load_file(_existing(folder / WEIGHTS))
    except SafetensorError as error:
        raise InputError(f"{folder / WEIGHTS}: cut short, damaged, or not a safetensors file") from error


def write_weights(folder: Path, weights: Mapping[str, Tensor]) -> None:
    # The format has no tied tensors and no views.
    copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in weights.items()}
    try:
        save_file(copies, folder / WEIGHTS, metadata={"format": "pt"})
    except SafetensorError as error:  # as on a full disk
        raise OSError(f"cannot write {WEIGHTS}: {error}") from error
    (folder / WEIGHTS).chmod(folder.stat().st_mode & 0o666)  # it is made private, whatever the umask


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise InputError(f"{path.parent}: the model's folder lacks {path.name}")
    return path
