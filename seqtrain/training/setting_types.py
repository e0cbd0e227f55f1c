"""Checks settings against declared types. Unchecked, `cuda_graphs=no` would be a text, and so count as true."""

import inspect
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from seqtrain.data.errors import InputError

# A declared type, the values that it takes, and its name in a message.
_KINDS: dict[Any, tuple[type, str]] = {
    bool: (bool, "true or false"),
    int: (Integral, "a whole number"),
    float: (Real, "a number"),
    str: (str, "a text"),
    Mapping: (Mapping, "a group of settings"),
    NoneType: (NoneType, "null"),
}

_TOP_LEVEL = {
    **dict.fromkeys(("checkpoints", "data", "decoding", "model", "optim", "tokenizer", "trainer"), Mapping),
    "cuda_graphs": bool,
    "max_skipped_steps": int,
    "output": str | None,
    "task": str,
}


def check_top_level(settings: Mapping[str, Any]) -> None:
    """A command's own settings, which no constructor declares."""
    for name, value in settings.items():
        _check(name, value, _TOP_LEVEL.get(name))


def check_types(section: str, constructor: Callable[..., Any], settings: Mapping[str, Any]) -> None:
    """An argument declared as `Annotated[Mapping[str, Any], Part]` is checked in turn against `Part`."""
    for name, parameter in inspect.signature(constructor).parameters.items():
        if name in settings:
            _check(f"{section}.{name}", settings[name], parameter.annotation)


def _check(name: str, value: Any, declared: Any) -> None:
    """A type that is not among the `_KINDS` is left to whatever takes the value."""
    kinds = []
    for choice in get_args(declared) if get_origin(declared) in (Union, UnionType) else (declared,):
        if get_origin(choice) is Annotated:
            choice, part, *_ = get_args(choice)
            if isinstance(value, Mapping) and callable(part):
                check_types(name, part, value)
        if (kind := _KINDS.get(get_origin(choice) or choice)) is None:
            return
        kinds.append(kind)
    if not any(isinstance(value, taken) and isinstance(value, bool) == (taken is bool) for taken, _ in kinds):
        raise InputError(f"{name} must be {' or '.join(words for _, words in kinds)}, not {value!r}")
